"""The public `Client`."""

import io
import subprocess
import sys
import threading
from enum import Enum

import numpy as np
import pytest
from confluent_kafka.admin import NewTopic
from PIL import Image

from sprompts import Client, SpromptsError
from sprompts.daemon.client import connection as client_connection
from sprompts.daemon.kafka import connection as kafka_connection
from sprompts.daemon.messages import Answer, Event, Failure, SessionChanged
from sprompts.storage.batches.samples import StoredSamples


@pytest.fixture
def client(harness):
    with Client(harness.build_settings()) as client:
        yield client


@pytest.mark.parametrize(
    ("statement", "excluded_modules"),
    [
        ("import sprompts", "torch kafka PIL pydantic"),
        ("from sprompts import Client; Client()", "torch river sklearn sqlalchemy sprompts.storage"),
    ],
)
def test_import_does_not_load_large_libraries(statement, excluded_modules):
    code = f"{statement}; import sys; print(sys.modules.keys() & {excluded_modules.split()})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_all_image_types_are_classified_without_reconnecting(
    harness, trained_model, client, tmp_path, monkeypatch
):
    path = tmp_path / "a.png"
    path.write_bytes(harness.create_png())
    connecting_threads = []
    create_client = kafka_connection.create_client

    def record_connection(*arguments, **options):
        connecting_threads.append(threading.current_thread())
        return create_client(*arguments, **options)

    with harness.create_daemon(trained_model, ["predict"]):
        monkeypatch.setattr(kafka_connection, "create_client", record_connection)
        assert client.ask(path, id=7).id == "7"
        assert threading.current_thread() in connecting_threads
        connecting_threads.clear()
        images = [
            str(path),
            b"invalid",
            Image.new("L", (9, 9)),
            tmp_path / "missing",
            np.zeros(3),
            harness.create_png(),
        ]
        responses = client.ask_many(images)
        assert list(map(type, responses)) == [Answer, Failure, Answer, Failure, Failure, Answer]
        assert "the array has the shape (3,)" in responses[4].error
        assert len({response.id for response in responses}) == 6
        with pytest.raises(SpromptsError, match="No session serves fog"):
            client.ask(path, id=7, domain="fog")  # Must not return the earlier prediction with this id.
        monkeypatch.setattr(client_connection, "IDLE_SEEK_SECONDS", 0)
        assert client.ask(path).top[0].label == "a"
        assert client.ask_many([]) == []
        assert threading.current_thread() not in connecting_threads


def test_timeout_does_not_open_the_registry(harness, tmp_path):
    database_path = tmp_path / "registry.db"
    settings = harness.build_settings(database_url=f"sqlite:///{database_path}")
    with Client(settings) as client, pytest.raises(SpromptsError, match=r"timeout=0\.2 s.*sprompts serve"):
        client.ask(harness.create_png(), timeout=0.2)
    assert not database_path.exists()


def test_timeout_error_ends_with_the_result_of_the_callback(harness):
    client = Client(harness.build_settings(), get_wait_reason=lambda: "The daemon is in maintenance.")
    with client, pytest.raises(SpromptsError, match=r"s\. The daemon is in maintenance\.$"):
        client.ask(harness.create_png(), timeout=0.2)


def test_pairs_and_single_samples_form_batches(harness, client):
    pairs = [(Image.new("RGB", (8 + index, 8)), np.int64(index % 2)) for index in range(12)]
    with harness.create_daemon(roles=["ingest"]):
        sent = client.send("night", iter(pairs), fresh=True)
        for index, (image, label) in enumerate(pairs):
            client.send_sample(7, image, label, id=index)
        client.send_sample(7, harness.create_png(50), 1.0, id=0)  # Replaces the first sample.
        client.complete(7, count=12)
        harness.wait_until(lambda: [batch.status for batch in harness.list_batches()] == ["complete"] * 2)
    batches = {batch.domain: batch for batch in harness.list_batches()}
    night_batch = batches["night"]
    assert (night_batch.name, night_batch.sample_count, night_batch.fresh) == (sent.batch, 12, True)
    samples = StoredSamples(harness.registry, batches["7"].id)
    labels_by_width = {Image.open(io.BytesIO(image)).width: label for image, label, _ in samples}
    assert labels_by_width == {8 + index: str(index % 2) for index in range(1, 12)} | {50: "1"}


def test_arrays_open_files_numpy_scalars_and_enum_members_are_sent_by_value(harness, client):
    kind = Enum("Kind", {"DOG": "dog"}, type=str).DOG
    with harness.create_daemon(roles=["ingest"]):
        for index in range(9):
            client.send_sample(kind, np.zeros((8, 8 + index, 3), np.uint8), kind, id=np.float32(index))
        client.send_sample(kind, io.BytesIO(harness.create_png(50)), "cat", id=0)  # Replaces the first.
        client.send_sample(kind, harness.create_png(60), '"cat"', id=b"9")
        client.complete(kind, count=np.int64(10), fresh=np.True_)
        harness.wait_until(lambda: [batch.status for batch in harness.list_batches()] == ["complete"])
    [batch] = harness.list_batches()
    assert (batch.domain, batch.sample_count, batch.fresh) == ("dog", 10, True)
    samples = StoredSamples(harness.registry, batch.id)
    labels_by_width = {Image.open(io.BytesIO(image)).width: label for image, label, _ in samples}
    assert labels_by_width == dict.fromkeys(range(9, 17), "dog") | {50: "cat", 60: '"cat"'}


def test_invalid_input_is_rejected_before_anything_is_sent(harness, client):
    topic = f"{harness.prefix}.train"
    image = harness.create_png()
    valid_pair = (image, "a")
    harness.admin.create_topics([NewTopic(topic, 6, config={"max.message.bytes": "50000"})])[topic].result(30)
    for call, expected_error in [
        (lambda: client.send("d", [valid_pair, (b"invalid", "b")]), "index 1 is invalid"),
        (lambda: client.send("d", [valid_pair, (image + bytes(50_000), "b")]), "index 1 .* the limit on"),
        (lambda: client.send("d", [valid_pair, (image, float("nan"))]), "not nan"),
        (lambda: client.send("d", []), "no images"),
        (lambda: client.send(" ", [valid_pair]), "empty"),
        (lambda: client.send("d", "absent"), "does not exist"),
        (lambda: client.complete("d", count=-1), "count"),
        (lambda: client.complete("d", count={3}), "count"),
        (lambda: client.send("d", [valid_pair], fresh="no"), "`fresh` must be true or false"),
        (lambda: client.send_sample("d", *valid_pair, id=""), "An id must"),
        (lambda: client.send_sample("d", *valid_pair, id=np.float32("nan")), "An id must"),
        (lambda: client.feedback(None, "a"), "An id must"),
        (lambda: Client(broker="x:1"), "broker"),
    ]:
        with pytest.raises(SpromptsError, match=expected_error):
            call()
    client.complete("last")
    assert [message["domain"] for message in harness.wait_for_messages("train", 1)] == ["last"]


def test_iterators_start_at_the_call_and_skip_invalid_messages(harness, trained_model, client):
    with harness.create_daemon(trained_model, ["predict"]):
        assert isinstance(next(client.events(from_start=True, timeout=60)), SessionChanged)
        client.ask(harness.create_png(), id="early")
        responses = client.predictions(timeout=60)
        events = client.events(timeout=60)
        client.request(b"invalid", "late")
        failure = next(responses)
    assert (type(failure), failure.id) == (Failure, "late")
    unknown_event = {"id": "1", "type": "future.type", "time": "2027-01-01T00:00:00Z", "count": 3}
    harness.produce("events", b"invalid", partition=0)
    harness.produce("events", unknown_event, partition=0)
    harness.flush()
    event = next(events)
    assert (type(event), event.count) == (Event, 3)
    assert list(client.predictions(timeout=0.1)) == []
