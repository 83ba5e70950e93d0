"""Loads the dataset of `sprompts evaluate` from any supported layout, without importing torch."""
