"""Decoding in child processes, which must give the results of decoding in the daemon's process."""

import io
import os
import queue
import signal
from contextlib import closing

import pytest
from faults.polling import wait_until
from PIL import Image

from sprompts.core.prediction import Prediction
from sprompts.core.session import Session
from sprompts.core.session_details import SessionDetails
from sprompts.daemon.runtime.process_metrics import ProcessMetrics
from sprompts.daemon.serving import decode_processes
from sprompts.daemon.serving.decode_processes import DecodeProcesses
from sprompts.daemon.serving.pipeline import InFlightRequest, ServingPipeline
from sprompts.daemon.uris.fetcher import UriFetcher
from sprompts.data.images import decode_image
from sprompts.protocol.requests import Request


def create_png(width):
    buffer = io.BytesIO()
    Image.new("RGB", (width, 8)).save(buffer, "PNG")
    return buffer.getvalue()


IMAGES = [create_png(width) for width in range(20, 55)]


@pytest.fixture
def running_processes(monkeypatch):
    monkeypatch.setattr(decode_processes, "MIN_IMAGES_PER_SECOND", 1)
    with closing(DecodeProcesses(2, lambda: decode_image)) as processes:
        wait_until(lambda: processes.prepare_images([b""]) and len(processes._children) == 2, "the children")
        yield processes


def test_light_traffic_starts_no_process():
    processes = DecodeProcesses(2, lambda: decode_image)
    assert processes.prepare_images(IMAGES) == [None] * len(IMAGES)
    assert processes._starting_children == []


def test_the_pipeline_decodes_only_the_invalid_images_itself(running_processes, stub_model):
    results = running_processes.prepare_images([*IMAGES, b"text"])
    assert [image and image.width for image in results] == [*range(20, 55), None]
    stub_model.activate_sessions({1: Session("day", ("a", "b"), 20, SessionDetails(20), b"tensors")})
    local_images = []
    stub_model.prepare_image = lambda image: local_images.append(image) or decode_image(image)
    requests = [Request("invalid", b"text"), Request("malformed", error="The message is empty.")]
    requests += [Request("valid", image) for image in IMAGES]
    completed_batches = queue.Queue()
    pipeline = ServingPipeline(
        stub_model,
        UriFetcher(()),
        ProcessMetrics(),
        max_batch_size=64,
        linger_seconds=0,
        on_completed=completed_batches.put,
        decode_processes=running_processes,
    )
    process_ids = [child.process_id for child in running_processes._children]
    with closing(pipeline):
        pipeline.submit_requests([InFlightRequest.from_request(request, None) for request in requests])
        invalid, malformed, *valid = [request.result for request in completed_batches.get(timeout=60)]
    assert "not a JPEG" in invalid
    assert malformed == "The message is empty."
    assert [type(result) for result in valid] == [Prediction] * len(IMAGES)
    assert local_images == [b"text"]
    for process_id in process_ids:
        with pytest.raises(ProcessLookupError):
            os.kill(process_id, 0)


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_dead_or_stalled_process_leaves_the_batch_to_the_caller(running_processes, caplog, signal_number):
    running_processes._children[1].set_io_timeout(0.5)
    os.kill(running_processes._children[1].process_id, signal_number)
    for _ in range(2):
        assert running_processes.prepare_images(IMAGES) == [None] * len(IMAGES)
    assert caplog.text.count("A decoding process failed") == 1
    assert running_processes._children == running_processes._starting_children == []
