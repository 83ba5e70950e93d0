"""A single-node Apache Kafka on loopback, and the downloading and supervision of the programs it needs."""
