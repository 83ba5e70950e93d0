"""The daemon roles (ingest, learn, predict), their Kafka client and the operations behind the CLI."""
