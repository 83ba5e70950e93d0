"""The formats of the Kafka messages in docs/messages.md: bytes in and out, with no Kafka client."""
