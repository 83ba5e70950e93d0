"""On-disk caches that let an evaluation resume and reuse backbone passes."""
