"""Throughput and latency measurement, and the reference models that `sprompts bench` compares with."""
