"""Compares methods on labeled datasets, through the same `Model` that serves predictions."""
