"""The checks that every HTTP request passes before routing: size limits, method and access."""

from fastapi import Request, Response
from fastapi.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from sprompts.daemon.http.access import AccessPolicy, Rejection

PUBLIC_PATHS = frozenset({"/healthz", "/readyz"})
"""Every other path is subject to the access policy, whether or not it has a route."""
SUPPORTED_METHODS = frozenset({"GET", "HEAD"})
MAX_LINE_BYTES = 65_536
"""For the request target, and for each header."""
MAX_HEADER_COUNT = 100


class RequestCheckMiddleware:
    """Responds to a rejected request itself, and sets `request.state.is_authorized` for the others."""

    def __init__(self, app: ASGIApp, policy: AccessPolicy) -> None:
        self._app = app
        self._policy = policy

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # A client that appends a path to a base URL with a trailing slash sends "//metrics".
        if scope["path"].startswith("//"):
            scope["path"] = "/" + scope["path"].lstrip("/")
        request = Request(scope)
        rejection = _check_limits(scope) or _check_method(request.method) or self._check_access(request)
        handler = build_text_response(*rejection) if rejection else self._app
        await handler(scope, receive, send)

    def _check_access(self, request: Request) -> Rejection | None:
        rejection = self._policy.check_request(
            host=request.headers.get("Host", ""), authorization=request.headers.get("Authorization", "")
        )
        request.state.is_authorized = rejection is None
        return None if request.scope["path"] in PUBLIC_PATHS else rejection


def build_text_response(status_code: int, text: str) -> Response:
    """Build a plain-text response of one line. With the status 401, a browser asks for the password."""
    headers = {"WWW-Authenticate": 'Basic realm="sprompts"'} if status_code == 401 else None
    return PlainTextResponse(f"{text}\n".encode(errors="replace"), status_code, headers)


def _check_limits(scope: Scope) -> Rejection | None:
    if len(scope["raw_path"]) + len(scope["query_string"]) > MAX_LINE_BYTES:
        return Rejection(414, f"The request target exceeds {MAX_LINE_BYTES:,} bytes.")
    if len(scope["headers"]) > MAX_HEADER_COUNT:
        return Rejection(431, f"The request has more than {MAX_HEADER_COUNT} headers.")
    if any(len(name) + len(value) > MAX_LINE_BYTES for name, value in scope["headers"]):
        return Rejection(431, f"A request header exceeds {MAX_LINE_BYTES:,} bytes.")
    return None


def _check_method(method: str) -> Rejection | None:
    return None if method in SUPPORTED_METHODS else Rejection(501, f"The method {method} is not supported.")
