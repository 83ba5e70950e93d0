"""Image decoding, and labeled images from directories, manifests and Python objects."""
