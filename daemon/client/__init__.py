"""The Kafka client that sends training batches and prediction requests to a daemon."""
