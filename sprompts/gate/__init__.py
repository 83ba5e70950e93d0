"""The quality gate, which decides whether a newly trained session may be activated."""
