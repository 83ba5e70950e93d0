"""Runs the FastAPI application on uvicorn in a background thread. Import it only if HTTP is enabled."""

import asyncio
import logging
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future

import uvicorn
from fastapi import FastAPI

from sprompts.daemon.http.access import TOKEN_NOT_CONFIGURED, AccessPolicy
from sprompts.daemon.http.app import create_app
from sprompts.daemon.http.connection import CLIENT_TIMEOUT_SECONDS, TimeoutProtocol
from sprompts.daemon.http.middleware import MAX_HEADER_COUNT, MAX_LINE_BYTES
from sprompts.daemon.http.registry_view import RegistryView
from sprompts.daemon.runtime.process_metrics import ProcessMetrics
from sprompts.daemon.settings import Settings, parse_address
from sprompts.errors import SpromptsError
from sprompts.storage.registry import Registry

logger = logging.getLogger(__name__)

LISTEN_BACKLOG = 64
"""A browser opens several connections at once."""
SHUTDOWN_TIMEOUT_SECONDS = 1
"""How long `close` lets running requests finish."""
RESPONSE_HEADERS = {
    "Server": "sprompts",
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


class _EventDrivenServer(uvicorn.Server):
    """Wakes once a second to renew the Date header, instead of ten times to check for an exit."""

    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self._exit_requested: Future[None] = Future()

    def request_exit(self) -> None:
        """Make `run` return. It may be called from any thread, even before `run`."""
        if not self.should_exit:
            self.should_exit = True
            self._exit_requested.set_result(None)

    async def main_loop(self) -> None:
        exit_requested = asyncio.wrap_future(self._exit_requested)
        while not await self.on_tick(0):
            await asyncio.wait([exit_requested], timeout=1)


class HttpServer:
    """Listens on `settings.http` and serves requests from its construction until `close`.

    Args:
        get_unready_reason: Returns why the daemon cannot perform its roles, or None. It must not block.

    Raises:
        SpromptsError: The address cannot be bound.
    """

    def __init__(
        self, settings: Settings, get_unready_reason: Callable[[], str | None], metrics: ProcessMetrics
    ) -> None:
        listener = _open_listener(settings.http)
        bound_ip, bound_port = _get_bound_address(listener)
        self.address = f"{settings.http.rpartition(':')[0]}:{bound_port}"
        """The configured host with the bound port, which differs from a configured port 0."""
        policy = AccessPolicy(
            bound_ip=bound_ip,
            token=settings.http_token.get_secret_value() if settings.http_token else None,
            configured_host=parse_address(settings.http)[0],
        )
        self._view = RegistryView(settings)
        app = create_app(
            settings=settings,
            policy=policy,
            view=self._view,
            metrics=metrics,
            get_unready_reason=get_unready_reason,
        )
        self._server = _EventDrivenServer(_build_config(app))
        # Outside the main thread, uvicorn installs no signal handlers.
        self._thread = threading.Thread(target=self._server.run, args=([listener],), name="http", daemon=True)
        self._thread.start()
        if policy.rejects_all:
            logger.warning("%s", TOKEN_NOT_CONFIGURED.message)
        else:
            logger.info("The status page is at http://%s/", self.address)

    def attach_registry(self, registry: Registry) -> None:
        """Start serving the registry's data. The probes work before this, since a migration may take long."""
        self._view.attach_registry(registry)

    def close(self) -> None:
        """Stop serving and release the address."""
        self._server.request_exit()
        self._thread.join()


def _open_listener(address: str) -> socket.socket:
    """Bind in the calling thread, because uvicorn would only log a failure and exit its own thread."""
    host, port = parse_address(address)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    # asyncio sets TCP_NODELAY on accepted sockets only if the protocol is given explicitly.
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
        listener.listen(LISTEN_BACKLOG)
    except OSError as error:
        listener.close()
        raise SpromptsError(
            f"Cannot listen on {address}: {error.strerror}; set SPROMPTS_HTTP to another address, or to off."
        ) from None
    return listener


def _get_bound_address(listener: socket.socket) -> tuple[str, int]:
    ip, port, *_ = listener.getsockname()
    return ip, port


def _build_config(app: FastAPI) -> uvicorn.Config:
    # The implementations are named explicitly, so that other installed packages do not change the behavior.
    return uvicorn.Config(
        app,
        loop="asyncio",
        http=TimeoutProtocol,
        ws="none",
        lifespan="off",
        workers=1,
        log_config=None,
        proxy_headers=False,
        server_header=False,
        headers=list(RESPONSE_HEADERS.items()),
        backlog=LISTEN_BACKLOG,
        h11_max_incomplete_event_size=MAX_HEADER_COUNT * MAX_LINE_BYTES,
        timeout_keep_alive=CLIENT_TIMEOUT_SECONDS,
        timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
    )
