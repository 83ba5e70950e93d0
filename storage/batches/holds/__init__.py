"""Batches that have ended but may be incomplete: when one is held, and which messages repair it."""
