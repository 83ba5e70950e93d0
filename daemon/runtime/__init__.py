"""Infrastructure that the roles share: worker threads, periodic jobs, offsets, events and metrics."""
