"""Trains and tests one method with one seed, and returns its raw predictions."""
