"""The monitor: live accuracy, drift, novelty and consumer lag. It needs no model."""
