"""The ingest role: validates training messages and stores them in the batch buffer."""
