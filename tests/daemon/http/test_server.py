"""The routes, access rules and limits of the HTTP server. Every socket here is on loopback."""

import base64
import json
import logging
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection, HTTPMessage
from typing import NamedTuple

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sprompts.daemon.http import connection, registry_view, server, ttl_cache
from sprompts.daemon.http.access import HOST_NOT_ALLOWED, INVALID_TOKEN, TOKEN_NOT_CONFIGURED, AccessPolicy
from sprompts.daemon.http.app import PAGE_FILES
from sprompts.daemon.settings import parse_address
from sprompts.errors import SpromptsError

TOKEN = "0123456789:abcdef"
JSON_PATHS = ["/status.json", "/map.json", "/hour.json", "/week.json"]
PROTECTED_PATHS = ["/metrics", *PAGE_FILES, *JSON_PATHS]


class HttpResponse(NamedTuple):
    status: int
    text: str
    headers: HTTPMessage


def send_request(address, path, method="GET", **headers):
    with closing(HTTPConnection(address, timeout=30)) as client:
        client.request(method, path, headers=headers)
        response = client.getresponse()
        return HttpResponse(response.status, response.read().decode(), response.headers)


def encode_basic_credentials(password):
    return "Basic " + base64.b64encode(f"anyone:{password}".encode()).decode()


@pytest.fixture
def create_client(start_server, monkeypatch):
    """Starts a server that listens on loopback but is told `bound_ip`, and returns a request function."""

    def create(bound_ip="127.0.0.1", **options):
        monkeypatch.setattr(
            server, "_get_bound_address", lambda listener: (bound_ip, listener.getsockname()[1])
        )
        address = start_server(unready_reason="no broker at kafka-7", **options).address
        return lambda path, method="GET", **headers: send_request(address, path, method, **headers)

    return create


def test_loopback_serves_only_local_host_names(create_client):
    request = create_client()
    assert {request(path).status for path in PROTECTED_PATHS} == {200}
    assert {request(path, Host="rebound.example:9400").status for path in PROTECTED_PATHS} == {403}
    assert request("/readyz")[:2] == (503, "no broker at kafka-7\n")
    assert request("/readyz", Host="rebound.example")[:2] == (503, "not ready\n")
    assert [request(path).status for path in ("/../server.py", "/page/main.js", "/index.html")] == [404] * 3
    assert request("/", "POST").status == 501
    assert "default-src 'none'; script-src 'self'" in request("/").headers["Content-Security-Policy"]


@pytest.mark.parametrize(
    ("host", "is_allowed"),
    [
        *((host, True) for host in ("localhost", "LocalHost:8080", "127.0.0.2:1", "[::1]", "[::1]:9400")),
        *((host, False) for host in ("", "localhost.example", "127.0.0.1.example:9400", "a@localhost", "[")),
    ],
)
def test_host_header_check(host, is_allowed):
    assert AccessPolicy("::1", None).check_request(host, "") == (None if is_allowed else HOST_NOT_ALLOWED)


@pytest.mark.parametrize("bound_ip", ["0.0.0.0", "::", "192.0.2.7"])
def test_only_probes_are_served_off_loopback_without_a_token(create_client, bound_ip, caplog):
    request = create_client(bound_ip)
    assert TOKEN_NOT_CONFIGURED.message in caplog.messages
    responses = {request(path, Authorization="Bearer ")[:2] for path in PROTECTED_PATHS}
    assert responses == {(403, f"{TOKEN_NOT_CONFIGURED.message}\n")}
    assert [request(path)[:2] for path in ("/healthz", "/readyz")] == [(200, "ok\n"), (503, "not ready\n")]


@pytest.mark.parametrize("bound_ip", ["0.0.0.0", "127.0.0.1"])
def test_configured_token_is_required_and_never_disclosed(create_client, bound_ip, caplog):
    caplog.set_level(logging.DEBUG)
    request = create_client(bound_ip, http_token=f"{TOKEN}\n")
    invalid_headers = [
        "",
        TOKEN,
        f"Bearer {TOKEN[:-1]}",
        f"Bearer {TOKEN}é",
        encode_basic_credentials(f"{TOKEN}0"),
        "Basic é",
    ]
    for header in invalid_headers:
        assert {request(path, Authorization=header).status for path in [*PROTECTED_PATHS, "/absent"]} == {401}
    assert request(f"/?token={TOKEN}").headers["WWW-Authenticate"].startswith("Basic")
    for header in (f"Bearer {TOKEN}", encode_basic_credentials(TOKEN)):
        responses = [request(path, Authorization=header, Host="sprompts.example") for path in PROTECTED_PATHS]
        assert {(response.status, TOKEN in response.text) for response in responses} == {(200, False)}
    assert request("/healthz").status == 200
    assert "status page is at" in caplog.text
    assert TOKEN not in caplog.text


@settings(derandomize=True, deadline=None)
@given(st.text(), st.sampled_from(["", "Basic ", "Bearer "]), st.text())
def test_arbitrary_headers_are_rejected_without_an_exception(host, scheme, value):
    assert AccessPolicy("0.0.0.0", TOKEN).check_request(host, scheme + value) == INVALID_TOKEN
    assert AccessPolicy("127.0.0.1", None).check_request(f"{host}.example", value) == HOST_NOT_ALLOWED


def test_framework_adds_no_routes_or_redirects(create_client):
    request = create_client()
    for path in ("/docs", "/redoc", "/openapi.json", "/docs/oauth2-redirect", "/metrics/", "/healthz/"):
        response = request(path)
        assert (response.status, response.headers["Content-Type"]) == (404, "text/plain; charset=utf-8")


@pytest.mark.parametrize(
    ("path", "content_type"),
    [
        ("/", "text/html; charset=utf-8"),
        ("/main.js", "text/javascript; charset=utf-8"),
        ("/icon.svg", "image/svg+xml; charset=utf-8"),
        ("/map.json", "application/json"),
        ("/metrics", "text/plain; version=0.0.4; charset=utf-8"),
        ("/healthz", "text/plain; charset=utf-8"),
    ],
)
def test_get_and_head_have_the_same_headers(create_client, path, content_type):
    request = create_client()
    for method in ("GET", "HEAD"):
        response = request(path, method)
        assert (response.status, bool(response.text)) == (200, method == "GET")
        assert response.headers["Content-Type"] == content_type
        assert int(response.headers["Content-Length"]) > 0
        assert {name: response.headers[name] for name in server.RESPONSE_HEADERS} == server.RESPONSE_HEADERS


def test_request_size_limits(create_client):
    request = create_client()
    assert request("/healthz", Cookie="a" * 60_000).status == 200
    assert request("/healthz", Cookie="a" * 70_000).status == 431
    assert request("/healthz", **{f"X-{index}": "a" for index in range(101)}).status == 431
    assert request("/healthz?" + "a" * 70_000).status == 414


@pytest.mark.parametrize("sent_bytes", [b"", b"GET /healthz HTTP/1.1\r\nHost: local"])
def test_idle_connection_is_closed(start_server, monkeypatch, sent_bytes):
    monkeypatch.setattr(connection, "CLIENT_TIMEOUT_SECONDS", 0.3)
    with socket.create_connection(parse_address(start_server().address), timeout=30) as client:
        client.sendall(sent_bytes)
        assert client.recv(1) == b""


def test_blocked_registry_delays_no_probe_and_aborts_no_request(start_server, monkeypatch):
    is_reading = threading.Event()
    unblock = threading.Event()
    get_status_report = registry_view.get_status_report

    def block_and_read(registry):
        is_reading.set()
        unblock.wait(60)
        return get_status_report(registry)

    monkeypatch.setattr(registry_view, "get_status_report", block_and_read)
    monkeypatch.setattr(ttl_cache, "LOAD_TIMEOUT_SECONDS", 60)
    monkeypatch.setattr(connection, "CLIENT_TIMEOUT_SECONDS", 1)
    address = start_server().address
    with ThreadPoolExecutor(1) as pool:
        scrape = pool.submit(send_request, address, "/metrics")
        try:
            assert is_reading.wait(30)
            assert [send_request(address, path).status for path in ("/healthz", "/readyz")] == [200, 200]
            time.sleep(1.5)
        finally:
            unblock.set()
        assert "sprompts_registry_up 1.0" in scrape.result().text


def test_probes_respond_before_the_registry_is_open(create_client):
    request = create_client(attach_registry=False)
    assert request("/healthz").status == request("//healthz").status == 200
    assert "sprompts_registry_up 0.0" in request("/metrics").text
    expected_body = {"error": "The daemon is still opening its registry.", "unready": "no broker at kafka-7"}
    for path in JSON_PATHS:
        response = request(path)
        assert (response.status, json.loads(response.text)) == (503, expected_body)


def test_address_in_use_is_an_error_until_its_server_closes(start_server):
    first_server = start_server()
    with pytest.raises(
        SpromptsError, match=f"Cannot listen on {first_server.address}: Address already in use;"
    ):
        start_server(http=first_server.address)
    with closing(HTTPConnection(first_server.address, timeout=30)) as keep_alive_client:
        keep_alive_client.request("GET", "/healthz")
        keep_alive_client.getresponse().read()
        first_server.close()
    assert send_request(start_server(http=first_server.address).address, "/healthz").status == 200
