"""Batched inference on parsed requests, independent of the transport that delivers them."""
