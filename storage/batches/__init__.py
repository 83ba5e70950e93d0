"""The batch buffer: training samples from ingestion until they are erased."""
