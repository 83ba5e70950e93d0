"""The status of a registry as typed data, and the findings that follow from it."""
