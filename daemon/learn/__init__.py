"""The learn role: trains a session from each complete batch and submits it to the gate."""
