"""Finds free TCP ports on the loopback interface."""

import socket

from sprompts.errors import SpromptsError

LOOPBACK_HOST = "127.0.0.1"


def find_free_port(port: int = 0) -> int:
    """Return `port` if it is free on loopback, or any free port if `port` is 0.

    Raises:
        SpromptsError: The port cannot be bound.
    """
    try:
        with socket.create_server((LOOPBACK_HOST, port)) as listener:
            return int(listener.getsockname()[1])
    except OSError as error:
        # create_server appends " (while attempting to bind on address ...)" to the system's message.
        reason = (error.strerror or "").partition(" (")[0].lower()
        raise SpromptsError(f"cannot listen on {LOOPBACK_HOST}:{port}: {reason}") from error
