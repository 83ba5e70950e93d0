"""Value types and pure functions that the other packages share. Nothing here imports torch."""
