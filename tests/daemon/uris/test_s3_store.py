"""S3 URIs, tested against moto on loopback with dummy credentials."""

import threading
import time

import boto3
import pytest
from moto.server import DomainDispatcherApplication, create_backend_app
from s3fs import S3FileSystem
from werkzeug.serving import make_server

from sprompts.daemon.client.files import send_files
from sprompts.daemon.client.payloads import build_mirror_uri
from sprompts.daemon.uris import fetcher
from sprompts.daemon.uris.fetcher import UriFetcher
from sprompts.data import images
from sprompts.data.labeled_files import list_labeled_files
from sprompts.errors import InvalidImageError, InvalidUriError, StoreUnavailableError


class MockS3:
    """A WSGI application that forwards requests to moto, unless `get_fault` returns a fault for the path.

    A fault is a pair of an HTTP status and an S3 error code, or a function that writes the response.
    """

    def __init__(self):
        self._moto_app = DomainDispatcherApplication(create_backend_app)
        self.client = None
        self.requested_paths = []
        self.get_fault = lambda path: None

    def __call__(self, environ, start_response):
        path = environ["PATH_INFO"]
        self.requested_paths.append(path)
        fault = self.get_fault(path)
        if not fault:
            return self._moto_app(environ, start_response)
        if callable(fault):
            return fault(start_response)
        http_status, error_code = fault
        start_response(f"{http_status} Failed", [])
        return [f"<Error><Code>{error_code}</Code><Message>internal detail</Message></Error>".encode()]

    def put_object(self, key, content):
        self.client.put_object(Bucket="plant", Key=key, Body=content)


@pytest.fixture
def s3(monkeypatch, tmp_path):
    """A running MockS3 with the object `s3://plant/in/a.png`. The AWS environment variables point to it."""
    mock_s3 = MockS3()
    server = make_server("127.0.0.1", 0, mock_s3, threaded=True)
    threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()
    for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN", "FSSPEC_S3_ENDPOINT_URL"):
        monkeypatch.delenv(name, raising=False)
    environment = {
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.port}",
        "AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{server.port}",
        "AWS_CONFIG_FILE": str(tmp_path / "absent"),
        "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "absent"),
        "no_proxy": "*",
    }
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(fetcher, "RETRY_DELAYS_SECONDS", (0, 0, 0))
    S3FileSystem.clear_instance_cache()
    mock_s3.client = boto3.Session().client("s3")
    mock_s3.client.create_bucket(Bucket="plant")
    mock_s3.put_object("in/a.png", b"a")
    yield mock_s3
    server.shutdown()
    server.server_close()


@pytest.fixture
def uri_fetcher(s3):
    return UriFetcher(["s3://plant/in"])


def test_object_is_read_by_its_exact_key(s3, uri_fetcher):
    s3.put_object("in/é *?versionId=1::x", b"special")
    assert uri_fetcher.fetch("s3://plant/in/deep/../a.png") == b"a"
    assert uri_fetcher.fetch("s3://plant/in/%C3%A9 *%3FversionId=1::x") == b"special"
    for uri in ("s3://plant/in/*.png", "s3://plant/in"):
        with pytest.raises(InvalidUriError, match="no such object"):
            uri_fetcher.fetch(uri)


def test_no_request_is_sent_for_a_uri_outside_the_prefixes(s3, uri_fetcher):
    s3.requested_paths.clear()
    for key in ("inner/a.png", "in/../a.png", "in/%2E%2E%2Fa.png", "in//a.png", "in/a.png?versionId=1", ""):
        with pytest.raises(InvalidUriError):
            uri_fetcher.fetch(f"s3://plant/{key}")
    for uri in ("s3://plant2/in/a.png", "/in/a.png"):
        with pytest.raises(InvalidUriError, match="not under"):
            uri_fetcher.fetch(uri)
    assert s3.requested_paths == []


@pytest.mark.parametrize("headers", [[("Content-Length", str(1 << 40))], []], ids=["declared", "streamed"])
def test_oversized_object_is_rejected(s3, uri_fetcher, monkeypatch, headers):
    def send_oversized_body(start_response):
        start_response("200 OK", headers)
        return [bytes(1000)] * (1 if headers else 10_000)

    monkeypatch.setattr(images, "MAX_BYTES", 1 << 20)
    s3.get_fault = lambda path: send_oversized_body
    with pytest.raises(InvalidImageError, match="limit"):
        uri_fetcher.fetch("s3://plant/in/a.png")


def send_truncated_body(start_response):
    start_response("200 OK", [("Content-Length", "1000")])
    return [b"a"]


def send_slow_body(start_response):
    start_response("200 OK", [("Content-Length", "1000")])
    for _ in range(100):
        time.sleep(0.05)
        yield b"a"


@pytest.mark.parametrize(
    "fault",
    [
        (503, "SlowDown"),
        (400, "ExpiredToken"),
        (403, "InvalidAccessKeyId"),
        send_truncated_body,
        send_slow_body,
    ],
    ids=["throttled", "expired-token", "invalid-key", "truncated", "slow"],
)
def test_failing_store_is_an_outage(s3, uri_fetcher, monkeypatch, fault):
    s3.get_fault = lambda path: fault
    with monkeypatch.context() as patch:
        patch.setattr(fetcher, "READ_TIMEOUT_SECONDS", 0.5)
        patch.setattr(fetcher, "PROBE_TIMEOUT_SECONDS", 0.5)
        with pytest.raises(StoreUnavailableError, match="s3://plant/in") as error_info:
            uri_fetcher.fetch("s3://plant/in/a.png")
    assert "internal detail" not in str(error_info.value)
    s3.get_fault = lambda path: None
    assert uri_fetcher.fetch("s3://plant/in/a.png") == b"a"


@pytest.mark.parametrize(
    ("fault", "expected_error"), [((500, "InternalError"), "3 times"), ((403, "AccessDenied"), "denied")]
)
def test_single_failing_object_is_not_an_outage(s3, uri_fetcher, fault, expected_error):
    s3.get_fault = lambda path: fault if path.endswith("a.png") else None
    with pytest.raises(InvalidUriError, match=expected_error):
        uri_fetcher.fetch("s3://plant/in/a.png")


def test_outage_loses_no_sample_and_no_request(harness, s3, trained_model, tmp_path):
    def is_sample_retried():
        paths = list(s3.requested_paths)
        return any(paths.count(path) > 1 for path in paths if "#" in path)

    directory = tmp_path / "night"
    for index in range(12):
        name = f"{'ab'[index % 2]}/{index} #.png"
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(harness.create_png())
        if index > 0:  # The first sample is missing from the bucket.
            s3.put_object(f"in/{name}", harness.create_png())
    s3.put_object("in/request.png", harness.create_png())
    s3.get_fault = lambda path: (503, "ServiceUnavailable")
    s3.requested_paths.clear()

    with harness.create_daemon(trained_model, uri_prefixes=["s3://plant/in"]):
        send_files(
            harness.build_settings(),
            list_labeled_files(directory),
            "night",
            build_uri=lambda path: build_mirror_uri(path, directory, "s3://plant/in"),
        )
        harness.produce("requests", {"id": "json", "uri": "s3://plant/in/request.png"})
        harness.produce("requests", None, id="header", uri="s3://plant/in/request.png")
        harness.flush()
        # Wait until the predict role and the ingest role have each retried during the outage.
        harness.wait_until(lambda: s3.requested_paths.count("/plant/in/request.png") > 2)
        harness.wait_until(is_sample_retried)
        assert harness.read_messages("predictions") == []

        s3.get_fault = lambda path: None
        predictions = harness.wait_for_messages("predictions", 2)
        harness.wait_until(lambda: len(harness.list_active_sessions()) == 2)
        [dead_letter] = harness.wait_for_messages("dead-letters", 1)

    labels_by_id = {(prediction["id"], prediction["label"]) for prediction in predictions}
    assert labels_by_id == {("json", "a"), ("header", "a")}
    sessions = harness.list_active_sessions()
    assert [session.sample_count for session in sessions if session.domain == "night"] == [11]
    assert "no such object" in dead_letter["reason"]
