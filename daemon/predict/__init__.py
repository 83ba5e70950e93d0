"""The predict role: connects the Kafka request and prediction topics to the serving pipeline."""
