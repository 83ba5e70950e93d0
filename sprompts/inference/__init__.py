"""Session weights, revision snapshots and the classification of image batches."""
