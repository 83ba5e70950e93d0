"""The serving pipeline, with no broker."""

import io
import queue
import subprocess
import sys
import threading
import time
from contextlib import closing
from dataclasses import replace

import pytest
from PIL import Image

from sprompts.core.prediction import Prediction
from sprompts.core.session import Session
from sprompts.core.session_details import SessionDetails
from sprompts.daemon.runtime.process_metrics import ProcessMetrics
from sprompts.daemon.runtime.worker import ModelFailureError
from sprompts.daemon.serving import pipeline as pipeline_module
from sprompts.daemon.serving.batch_queue import BatchQueue
from sprompts.daemon.serving.decode_cost import is_large_image
from sprompts.daemon.serving.pipeline import InFlightRequest, ServingPipeline
from sprompts.daemon.uris.fetcher import UriFetcher
from sprompts.errors import NoSessionError
from sprompts.protocol.requests import Request

SESSIONS = {1: Session("day", ("a", "b"), 20, SessionDetails(20), b"tensors")}


def create_png(width=8):
    buffer = io.BytesIO()
    Image.new("RGB", (width, 8)).save(buffer, "PNG")
    return buffer.getvalue()


def encode_blank_image(image_format, side):
    buffer = io.BytesIO()
    Image.new("L", (side, side)).save(buffer, image_format)
    return buffer.getvalue()


def create_pipeline(model, on_completed, uri_prefixes=(), **options):
    return ServingPipeline(
        model,
        UriFetcher(uri_prefixes),
        ProcessMetrics(),
        max_batch_size=4,
        linger_seconds=0,
        on_completed=on_completed,
        **options,
    )


def submit_requests(pipeline, requests):
    """Submit `requests`, each with its index as the context."""
    pipeline.submit_requests(
        [InFlightRequest.from_request(request, index) for index, request in enumerate(requests)]
    )


def collect_requests(completed_batches, count):
    requests = []
    while len(requests) < count:
        requests += completed_batches.get(timeout=60)
    return requests


@pytest.fixture
def ready_model(stub_model):
    stub_model.activate_sessions(SESSIONS, revision=1)
    return stub_model


def test_requests_complete_in_order_with_their_context_and_without_their_image(ready_model):
    completed_batches = queue.Queue()
    with closing(create_pipeline(ready_model, completed_batches.put)) as pipeline:
        submit_requests(pipeline, [Request(f"r{index}", create_png()) for index in range(50)])
        requests = collect_requests(completed_batches, 50)
    assert [(request.id, request.context) for request in requests] == [(f"r{n}", n) for n in range(50)]
    assert all(isinstance(request.result, Prediction) for request in requests)
    assert {(request.image_bytes, request.prepared_image) for request in requests} == {(b"", None)}
    assert max(ready_model.batch_sizes) == 4


def test_a_failed_request_keeps_its_position_and_affects_no_other(ready_model, tmp_path):
    image_path = tmp_path / "image.png"
    image_path.write_bytes(create_png())
    requests = [
        Request("valid", create_png()),
        Request("model failure", create_png(ready_model.FAILING_IMAGE_WIDTH)),
        Request("malformed", error="The message is empty."),
        Request("uri", uri=image_path.as_uri()),
        Request("undecodable", b"text"),
        Request("unknown domain", create_png(), domain="mars"),
    ]
    completed_batches = queue.Queue()
    with closing(create_pipeline(ready_model, completed_batches.put, [tmp_path.as_uri()])) as pipeline:
        submit_requests(pipeline, requests)
        results = {request.id: request.result for request in collect_requests(completed_batches, 6)}
    inline_ids = [request.id for request in requests if request.uri is None]
    assert [request_id for request_id in results if request_id != "uri"] == inline_ids
    assert isinstance(results["valid"], Prediction)
    assert isinstance(results["uri"], Prediction)
    assert "injected model failure" in str(results["model failure"])
    assert results["malformed"] == "The message is empty."
    assert "not a JPEG" in results["undecodable"]
    assert isinstance(results["unknown domain"], NoSessionError)


@pytest.mark.parametrize("failing_method", ["predict", "prepare_image"])
def test_a_transient_model_failure_fails_no_request(ready_model, monkeypatch, failing_method):
    def fail_once(*arguments):
        monkeypatch.undo()
        raise MemoryError

    monkeypatch.setattr(ready_model, failing_method, fail_once)
    completed_batches = queue.Queue()
    with closing(create_pipeline(ready_model, completed_batches.put)) as pipeline:
        submit_requests(pipeline, [Request("request", create_png())])
        assert isinstance(collect_requests(completed_batches, 1)[0].result, Prediction)


@pytest.mark.parametrize("fault", ["predict", "prepare_image", "NaN"])
def test_a_model_that_fails_on_every_image_completes_no_request(ready_model, monkeypatch, fault):
    if fault == "NaN":
        [prediction] = ready_model.predict([ready_model.prepare_image(create_png())], [None])
        nan_prediction = replace(prediction, confidence=float("nan"))
        monkeypatch.setattr(ready_model, "predict", lambda images, domains: [nan_prediction] * len(images))
    else:
        monkeypatch.setattr(ready_model, fault, lambda *arguments: bytes(1 << 60))
    completed_batches = queue.Queue()
    with closing(create_pipeline(ready_model, completed_batches.put)) as pipeline:
        submit_requests(pipeline, [Request(index, create_png()) for index in range(9)])
        while pipeline.failure is None and completed_batches.empty():
            time.sleep(0.01)
    assert isinstance(pipeline.failure, ModelFailureError)
    assert completed_batches.empty()


def test_a_slow_store_and_a_large_image_by_uri_delay_only_themselves(ready_model, tmp_path, monkeypatch):
    release = threading.Event()
    large_png = encode_blank_image("PNG", 2100)
    prepare_image = ready_model.prepare_image

    def fetch_image(fetcher, uri, stop_event):
        if uri.startswith("/slow/"):
            release.wait(60)
        return large_png if uri.endswith("large") else create_png()

    def prepare_slowly(image):
        if image == large_png:
            release.wait(60)
        return prepare_image(create_png())

    monkeypatch.setattr(UriFetcher, "fetch_with_retry", fetch_image)
    monkeypatch.setattr(ready_model, "prepare_image", prepare_slowly)
    slow_uris = [uri for n in range(40) for uri in (f"/slow/{n}", f"/fast/{n}-large")]
    requests = [Request(uri, uri=uri) for uri in (*slow_uris, "/fast/small")]
    completed_batches = queue.Queue()
    with closing(create_pipeline(ready_model, completed_batches.put, ["/slow", "/fast"])) as pipeline:
        submit_requests(pipeline, [*requests, Request("inline", create_png())])
        assert {request.id for request in collect_requests(completed_batches, 2)} == {"/fast/small", "inline"}
        release.set()
        slow_requests = collect_requests(completed_batches, len(slow_uris))
    assert sorted(request.id for request in slow_requests) == sorted(slow_uris)
    assert all(isinstance(request.result, Prediction) for request in slow_requests)


@pytest.mark.parametrize(
    ("image_format", "side", "expected"),
    [
        ("PNG", 2000, False),
        ("PNG", 2001, True),
        ("GIF", 2001, True),
        ("TIFF", 2001, True),
        ("JPEG", 4000, False),
        ("JPEG", 4001, True),
    ],
)
def test_the_header_decides_whether_an_image_is_large(image_format, side, expected):
    image_bytes = encode_blank_image(image_format, side)
    assert is_large_image(image_bytes) == expected
    assert not any(is_large_image(image_bytes[:length]) for length in range(12))


def test_requests_wait_until_the_model_is_ready(stub_model):
    completed_batches = queue.Queue()
    decoded = threading.Event()
    pipeline = create_pipeline(stub_model, completed_batches.put, on_decoded=lambda requests: decoded.set())
    with closing(pipeline):
        submit_requests(pipeline, [Request("early", create_png())])
        assert decoded.wait(60)
        with pytest.raises(queue.Empty):
            completed_batches.get(timeout=0.3)
        stub_model.activate_sessions(SESSIONS, revision=7)
        [request] = collect_requests(completed_batches, 1)
    assert request.result.revision == 7


def test_an_exception_from_the_output_callback_is_kept_as_the_failure(ready_model):
    called = threading.Event()
    error = ConnectionError("the transport is down")

    def raise_error(requests):
        called.set()
        raise error

    with closing(create_pipeline(ready_model, raise_error)) as pipeline:
        submit_requests(pipeline, [Request("request", create_png())])
        assert called.wait(60)
    assert pipeline.failure is error
    assert not pipeline.is_output_running


def test_an_output_callback_that_outlasts_close_is_reported(ready_model, monkeypatch):
    monkeypatch.setattr(pipeline_module, "JOIN_TIMEOUT_SECONDS", 0.1)
    called = threading.Event()
    release = threading.Event()

    def block_output(requests):
        called.set()
        release.wait(60)

    with closing(create_pipeline(ready_model, block_output)) as pipeline:
        submit_requests(pipeline, [Request("request", create_png())])
        assert called.wait(60)
    is_output_running = pipeline.is_output_running
    release.set()
    assert is_output_running


def test_the_pipeline_imports_no_kafka():
    script = "import sys, sprompts.daemon.serving.pipeline; print('kafka' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True, timeout=120) == "False\n"


def test_a_uri_request_whose_retries_are_ended_by_close_gets_no_response(ready_model, tmp_path, monkeypatch):
    fetch_started = threading.Event()

    def fail_once_stopped(fetcher, uri, stop_event):
        fetch_started.set()
        stop_event.wait(60)
        raise OSError("the store is unavailable")

    completed_batches = queue.Queue()
    monkeypatch.setattr(UriFetcher, "fetch_with_retry", fail_once_stopped)
    pipeline = create_pipeline(ready_model, completed_batches.put, [tmp_path.as_uri()])
    submit_requests(pipeline, [Request("uri", uri=(tmp_path / "image.png").as_uri())])
    assert fetch_started.wait(60)
    close_queue = BatchQueue.close
    # The delay simulates a thread switch inside `close`.
    monkeypatch.setattr(BatchQueue, "close", lambda self: time.sleep(0.1) or close_queue(self))
    pipeline.close()
    assert completed_batches.empty()
