"""Stored sessions, and the revisions that record which of them are active."""
