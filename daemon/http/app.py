"""The FastAPI application and its routes, all of which are read-only.

A handler that reads the registry is a plain function, which FastAPI runs in its thread pool. The others are
coroutines, so the probes respond even while every thread of the pool waits for the registry.
"""

from collections.abc import Awaitable, Callable
from functools import partial
from importlib.resources import files
from typing import Any

import orjson
from fastapi import APIRouter, FastAPI, Request, Response

from sprompts.daemon.http.access import AccessPolicy
from sprompts.daemon.http.middleware import RequestCheckMiddleware, build_text_response
from sprompts.daemon.http.prometheus import PROMETHEUS_CONTENT_TYPE, MetricsExporter
from sprompts.daemon.http.registry_view import BUCKET_SECONDS_BY_RANGE, RegistryView
from sprompts.daemon.runtime.process_metrics import ProcessMetrics
from sprompts.daemon.settings import Settings
from sprompts.errors import SpromptsError

PAGE_FILES = {f"/{file.name}": file for file in (files("sprompts.daemon.http") / "page").iterdir()}
PAGE_FILES["/"] = PAGE_FILES.pop("/index.html")

_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_READ_METHODS = ["GET", "HEAD"]


def create_app(
    *,
    settings: Settings,
    policy: AccessPolicy,
    view: RegistryView,
    metrics: ProcessMetrics,
    get_unready_reason: Callable[[], str | None],
) -> FastAPI:
    """Create the application. `get_unready_reason` must not block, and returns None when ready."""
    app = FastAPI(
        openapi_url=None,  # This also removes /docs and /redoc.
        redirect_slashes=False,
        exception_handlers={404: _respond_not_found},
        # Otherwise environment variables could make FastAPI export request data through OpenTelemetry.
        telemetry={"auto_configure": False, "tracing": False, "metrics": False, "logs": False},
    )
    app.add_middleware(RequestCheckMiddleware, policy=policy)
    exporter = MetricsExporter(settings, metrics, get_unready_reason, view.get_status)
    app.include_router(_create_probe_router(get_unready_reason))
    app.include_router(_create_metrics_router(exporter))
    app.include_router(_create_page_router(view, get_unready_reason))
    return app


def _create_probe_router(get_unready_reason: Callable[[], str | None]) -> APIRouter:
    router = APIRouter()

    @router.api_route("/healthz", methods=_READ_METHODS)
    async def check_liveness() -> Response:
        return build_text_response(200, "ok")

    @router.api_route("/readyz", methods=_READ_METHODS)
    async def check_readiness(request: Request) -> Response:
        if reason := get_unready_reason():
            # The reason may name a broker, a user or a file.
            return build_text_response(503, reason if request.state.is_authorized else "not ready")
        return build_text_response(200, "ready")

    return router


def _create_metrics_router(exporter: MetricsExporter) -> APIRouter:
    router = APIRouter()

    @router.api_route("/metrics", methods=_READ_METHODS)
    def get_metrics() -> Response:
        return Response(exporter.render_metrics(), media_type=PROMETHEUS_CONTENT_TYPE)

    return router


def _create_page_router(view: RegistryView, get_unready_reason: Callable[[], str | None]) -> APIRouter:
    """Route the files of the status page, and the JSON endpoints that it polls."""
    router = APIRouter()
    for path, file in PAGE_FILES.items():
        media_type = _MEDIA_TYPES[file.name.rpartition(".")[2]]
        router.add_api_route(path, _create_file_handler(file.read_bytes(), media_type), methods=_READ_METHODS)
    json_getters = {"status": view.get_page_json, "map": view.get_map_json}
    for time_range in BUCKET_SECONDS_BY_RANGE:
        json_getters[time_range] = partial(view.get_traffic_json, time_range)
    for name, get_json in json_getters.items():
        handler = _create_json_handler(get_json, get_unready_reason)
        router.add_api_route(f"/{name}.json", handler, methods=_READ_METHODS)
    return router


def _create_file_handler(content: bytes, media_type: str) -> Callable[[], Awaitable[Response]]:
    async def get_file() -> Response:
        return Response(content, media_type=f"{media_type}; charset=utf-8")

    return get_file


def _create_json_handler(
    get_json: Callable[[], dict[str, Any]], get_unready_reason: Callable[[], str | None]
) -> Callable[[], Response]:
    def get_data() -> Response:
        try:
            body = get_json()
            status_code = 200
        except SpromptsError as error:
            body = {"error": str(error)}
            status_code = 503
        content = orjson.dumps({**body, "unready": get_unready_reason()})
        return Response(content, status_code, media_type="application/json")

    return get_data


async def _respond_not_found(request: Request, error: Exception) -> Response:
    return build_text_response(404, "Not found; the paths are /, /metrics, /healthz and /readyz.")
