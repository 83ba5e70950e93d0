"""The tables of the monitor: predictions joined with feedback, their counts, and detector state."""
