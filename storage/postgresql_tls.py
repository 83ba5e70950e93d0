"""The TLS defaults for PostgreSQL. With libpq's own, any host on the path can impersonate the server."""

import ipaddress
import os
import ssl
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from psycopg import pq

VERIFICATION_ADVICE = (
    "The certificate of a remote server is verified by default: add ?sslrootcert=FILE to the database URL "
    "to trust its CA, or ?sslmode=prefer to skip verification on a private network"
)


def build_tls_defaults(url_parameters: Mapping[str, Any]) -> dict[str, str]:
    """Return the libpq parameters that verify a remote server.

    The result is empty if every host is local, or if the URL, a libpq variable or a service chooses the mode.

    Args:
        url_parameters: The libpq parameters of the database URL, including `host`.
    """
    if "service" in url_parameters or "PGSSLMODE" in os.environ:
        return {}
    # The values from libpq's variables and from the service that PGSERVICE names.
    parameters = {
        option.keyword.decode(): os.fsdecode(option.val)
        for option in pq.Conninfo.get_defaults()
        if option.val and option.val != option.compiled
    }
    parameters.update(url_parameters)
    hosts = parameters.get("hostaddr") or parameters.get("host") or ""
    if "sslmode" in parameters or all(map(is_local_host, hosts.split(","))):
        return {}
    if "sslrootcert" in parameters or Path("~/.postgresql/root.crt").expanduser().exists():
        return {"sslmode": "verify-full"}
    # For "system", psycopg's bundled OpenSSL searches the directory of the machine that built it.
    return {"sslmode": "verify-full", "sslrootcert": ssl.get_default_verify_paths().cafile or "system"}


def is_local_host(host: str) -> bool:
    """Return whether libpq's `host` is a Unix socket (the default, if it is empty) or a loopback address.

    >>> [is_local_host(host) for host in ("/run/postgresql", "::1", "localhost", "db", "192.0.2.1")]
    [True, True, True, False, False]
    """
    if host.lower() in ("", "localhost") or host.startswith(("/", "@")):
        return True
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
