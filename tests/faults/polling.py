"""Waits for conditions that other processes bring about."""

import time


def wait_until(condition, description, timeout_seconds=180):
    """Call `condition` until it returns a true value, and return that. A timeout names `description`."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out after {timeout_seconds} s waiting for {description}"
        time.sleep(0.1)
    return result
