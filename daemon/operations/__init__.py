"""One-shot operations that the CLI runs on the registry or on Kafka."""
