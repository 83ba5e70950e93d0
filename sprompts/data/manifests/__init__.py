"""Reads manifests: tables of image paths and labels, as people and labeling tools write them."""
