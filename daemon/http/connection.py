"""uvicorn's HTTP/1.1 protocol with a timeout for clients that stop sending or receiving."""

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol

CLIENT_TIMEOUT_SECONDS = 5


class TimeoutProtocol(H11Protocol):
    """Aborts a connection that has waited CLIENT_TIMEOUT_SECONDS for its client.

    uvicorn's own timeout applies only after a response. A client that never completes a request, or never
    reads a response, could otherwise hold a file descriptor indefinitely.
    """

    _timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # Probes would flood the access log. The `access_log` option would change a process-wide logger.
        self.access_log = False
        self._restart_timer()

    def data_received(self, data: bytes) -> None:
        self._restart_timer()
        super().data_received(data)

    def on_response_complete(self) -> None:
        self._restart_timer()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_timer()
        super().connection_lost(exc)

    def _restart_timer(self) -> None:
        self._cancel_timer()
        self._timer = self.loop.call_later(CLIENT_TIMEOUT_SECONDS, self._handle_timeout)

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _handle_timeout(self) -> None:
        is_handler_running = self.cycle is not None and not self.cycle.response_complete
        if is_handler_running and not self.flow.write_paused:
            self._restart_timer()
        else:
            self.transport.abort()
