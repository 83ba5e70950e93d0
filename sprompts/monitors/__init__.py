"""Drift and novelty detectors and rolling metrics, which use plain data and no Kafka or SQL."""
