"""The HTTP server of the daemon: probes, Prometheus metrics and the status page."""
