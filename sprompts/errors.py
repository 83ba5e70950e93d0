"""Errors that a user can act on. Each message is one sentence that names the cause."""


class SpromptsError(Exception):
    """Base class of the errors that are shown to the user without a traceback."""


class InvalidImageError(SpromptsError):
    """The input cannot be decoded as an image, or exceeds a size limit."""


class InvalidMessageError(SpromptsError):
    """A Kafka message does not follow the message format."""


class InvalidNameError(SpromptsError):
    """A value is not a valid class, domain or batch name."""


class InvalidUriError(SpromptsError):
    """A message's `uri` is malformed, is not allowed, or does not refer to a readable file."""


class StoreUnavailableError(SpromptsError):
    """The file system or object store of a `uri` does not respond. The message itself may be valid."""


class TooManyClassesError(SpromptsError):
    """A batch exceeds the class limit. Unlike a batch that is too small, more samples cannot fix it."""


class NoSessionError(SpromptsError):
    """No active session can serve the request."""


class CorruptSessionError(SpromptsError):
    """A stored session cannot be loaded."""

    def __init__(self, session_id: int, cause: str) -> None:
        super().__init__(
            f"Session {session_id} is corrupt ({cause}); "
            f"`sprompts sessions rollback {session_id}` deactivates it."
        )
        self.session_id = session_id
