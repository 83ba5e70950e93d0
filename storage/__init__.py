"""SQL storage: the session registry, the batch buffer and the monitoring tables."""
