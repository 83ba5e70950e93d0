"""The training components that all methods share: context, ridge regression, statistics and transforms."""
