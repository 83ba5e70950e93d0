"""The `one-pass` method, which routes an image halfway through a single backbone pass."""
