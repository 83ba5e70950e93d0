"""One module per dataset layout, each with a `detect_layout(root)` function."""
