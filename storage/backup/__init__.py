"""Backup of a whole registry to one file, and restore from it."""
