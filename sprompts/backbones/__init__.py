"""The frozen vision transformer and text encoder, and the loaders of their pretrained weights."""
