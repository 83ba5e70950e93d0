"""The heartbeat text that identifies a daemon which is still starting."""

LOADING_MESSAGE = "The daemon is loading its backbone, whose weights are downloaded on first use."
"""Stored as a heartbeat's `last_error` until the model is loaded. Other processes compare against it."""
