"""Loads the model of a registry and keeps it on the current revision."""
