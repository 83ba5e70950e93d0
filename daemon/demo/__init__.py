"""The demo and the benchmark, which run a daemon on a temporary broker and registry."""
