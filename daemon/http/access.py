"""Decides which HTTP requests may read the status page and the metrics."""

import base64
import hmac
from dataclasses import dataclass, field
from hashlib import sha256
from ipaddress import ip_address
from typing import NamedTuple

from sprompts.daemon.settings import parse_address


class Rejection(NamedTuple):
    """The error response to a request that is not served."""

    status_code: int
    message: str


TOKEN_NOT_CONFIGURED = Rejection(
    403,
    "The status page and /metrics are off, because this address is not loopback and no http_token is set.",
)
HOST_NOT_ALLOWED = Rejection(
    403, "Open this page as localhost or 127.0.0.1, or set http_token to use other host names."
)
INVALID_TOKEN = Rejection(
    401, "Send the http_token as the password, with any user name, or as a bearer token."
)


@dataclass(frozen=True)
class AccessPolicy:
    """Requires the token if one is set, and otherwise a loopback address and a local Host header."""

    bound_ip: str
    """The IP address on which the server listens."""
    token: str | None = field(repr=False)
    configured_host: str = "localhost"
    """The host as it is written in the `http` setting."""

    @property
    def rejects_all(self) -> bool:
        return not self.token and not _is_loopback(self.bound_ip)

    def check_request(self, host: str, authorization: str) -> Rejection | None:
        """Return the rejection for a request with these header values, or None if it is allowed."""
        if self.token:
            # Comparing digests keeps the duration independent of the token's length too.
            received_digest = sha256(_extract_token(authorization)).digest()
            expected_digest = sha256(self.token.encode()).digest()
            return None if hmac.compare_digest(received_digest, expected_digest) else INVALID_TOKEN
        if self.rejects_all:
            return TOKEN_NOT_CONFIGURED
        # Against DNS rebinding: any web site can resolve its own name to 127.0.0.1 and read the response.
        return None if self._is_allowed_host(host.lower()) else HOST_NOT_ALLOWED

    def _is_allowed_host(self, host: str) -> bool:
        # The port is ignored, because a tunnel changes it.
        address = f"{host}:80" if host.endswith("]") else host
        try:
            name, _ = parse_address(address, default_port=80)
            return name in ("localhost", self.configured_host.lower()) or _is_loopback(name)
        except ValueError:
            return False


def _is_loopback(address: str) -> bool:
    return ip_address(address).is_loopback


def _extract_token(authorization: str) -> bytes:
    """Return the bearer token or the Basic password of an Authorization header, or b"" if it has neither."""
    scheme, _, credentials = authorization.strip().partition(" ")
    match scheme.lower():
        case "bearer":
            return credentials.strip().encode(errors="replace")
        case "basic":
            try:
                return base64.b64decode(credentials).partition(b":")[2]
            except ValueError:
                return b""
        case _:
            return b""
