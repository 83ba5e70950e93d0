"""Large images delay only themselves, and the requests that overtake them are committed correctly."""

import io
import threading
from collections import Counter

import pytest
from PIL import Image

from sprompts.daemon.runtime.status_report import get_status_report
from sprompts.daemon.serving import bounded_executor, pipeline


@pytest.fixture(scope="module")
def large_png():
    buffer = io.BytesIO()
    Image.new("1", (2100, 2100)).save(buffer, "PNG")
    return buffer.getvalue()


@pytest.fixture
def decoding_allowed(trained_model, large_png, monkeypatch):
    """An event until which `trained_model` blocks in decoding `large_png`."""
    event = threading.Event()
    prepare_image = trained_model.prepare_image
    monkeypatch.setattr(
        trained_model,
        "prepare_image",
        lambda image: (image != large_png or event.wait(90)) and prepare_image(image),
    )
    yield event
    event.set()


def count_responses(harness):
    return Counter(response["id"] for response in harness.read_messages("predictions"))


@pytest.mark.parametrize("delivery", ["at-least-once", "exactly-once"])
def test_a_restart_serves_an_overtaken_image_and_repeats_no_other(
    harness, trained_model, large_png, decoding_allowed, delivery
):
    images = {"first": harness.create_png(), "large": large_png, "second": harness.create_png()}
    with harness.create_daemon(trained_model, ["predict"], delivery=delivery):
        for request_id, image in images.items():
            harness.produce("requests", image, partition=0, id=request_id)
        harness.flush()
        harness.wait_until(lambda: count_responses(harness).keys() == {"first", "second"})
    assert harness.get_committed_request_offsets()[0] == 1
    decoding_allowed.set()
    with harness.create_daemon(trained_model, ["predict"], delivery=delivery):
        harness.wait_until(lambda: harness.get_committed_request_offsets()[0] == 3)
    assert sum(trained_model.batch_sizes) == 3
    harness.wait_until(lambda: count_responses(harness) == Counter(images.keys()))


def test_an_overload_gets_errors_and_dead_letters_and_shows_in_status(
    harness, trained_model, large_png, decoding_allowed, monkeypatch
):
    monkeypatch.setattr(pipeline, "LARGE_IMAGE_THREAD_COUNT", 1)
    monkeypatch.setattr(pipeline, "MAX_LARGE_IMAGE_REQUESTS", 3)
    monkeypatch.setattr(bounded_executor, "OVERLOAD_SECONDS", 0)
    with harness.create_daemon(trained_model, ["predict"]) as daemon:
        for index in range(4):
            harness.produce("requests", large_png, partition=0, id=f"large-{index}")
            harness.produce("requests", harness.create_png(), partition=0, id=f"small-{index}")
            harness.flush()
            harness.wait_until(lambda index=index: count_responses(harness)[f"small-{index}"])
        [dead_letter] = harness.wait_for_messages("dead-letters", 1)
        assert "overloaded: large images" in dead_letter["reason"]
        assert dead_letter["original"] is not None
        daemon._send_heartbeat()
        health = get_status_report(harness.registry).health
        assert (health.level, health.details[0]) == ("warning", dead_letter["reason"])
        decoding_allowed.set()
        responses = harness.wait_for_messages("predictions", 8)
    assert [response["id"] for response in responses if "error" in response] == ["large-3"]
    assert harness.get_committed_request_offsets()[0] == 8
