"""Renders an evaluation as one HTML file that needs no network and no JavaScript."""
