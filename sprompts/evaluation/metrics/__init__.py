"""Computes metrics from raw predictions. No module here runs a model."""
