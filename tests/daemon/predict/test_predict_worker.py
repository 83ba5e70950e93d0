"""The predict role, with a real broker and a stub model."""

import base64
import threading

import pytest
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource

from sprompts.core.session import Sample
from sprompts.daemon.kafka.admin import PARTITION_COUNT
from sprompts.daemon.kafka.group_consumer import GroupConsumer
from sprompts.daemon.learn.training import learn_session
from sprompts.daemon.predict import worker
from sprompts.daemon.runtime.status_messages import NO_ACTIVE_SESSION_MESSAGE
from sprompts.daemon.runtime.status_report import get_status_report
from sprompts.errors import SpromptsError
from sprompts.storage.sessions.revisions import restore_session, roll_back_sessions

PREDICT_ROLE = ["predict"]


def count_distinct_responses(harness):
    return len({response["id"] for response in harness.read_messages("predictions")})


def get_served_revision(harness):
    return harness.request_predictions([harness.create_png()])[0]["revision"]


def test_responses_carry_the_request_id_and_key_and_errors_get_dead_letters(harness, trained_model):
    image = harness.create_png()
    with harness.create_daemon(trained_model, PREDICT_ROLE, request_wait_ms=200):
        harness.produce("requests", image, key=b"camera", partition=3)
        harness.produce("requests", image, key=b"camera", id="named", domain="day")
        harness.produce("requests", {"id": 7, "image": base64.b64encode(image).decode()})
        harness.produce("requests", image + bytes(1 << 20), id="unknown domain", domain="mars")
        harness.produce("requests", b"no image", id="text")
        harness.produce("requests", None, id="null")
        harness.produce("requests", harness.create_png(trained_model.FAILING_IMAGE_WIDTH), id="model failure")
        responses = {response["id"]: response for response in harness.wait_for_messages("predictions", 7)}
        dead_letters = harness.wait_for_messages("dead-letters", 4)
    prediction_keys = {
        request_id: response["key"]
        for request_id, response in responses.items()
        if response.get("label") == "a"
    }
    assert prediction_keys == {f"{harness.prefix}.requests-3-0": b"camera", "named": b"camera", 7: b"7"}
    errors = [response["error"] for response in responses.values() if response["id"] not in prediction_keys]
    assert sorted(errors) == sorted(dead_letter["reason"] for dead_letter in dead_letters)
    for dead_letter in dead_letters:  # Only the large request's value was released after decoding.
        assert (dead_letter["original"] is None) == ("mars" in dead_letter["reason"])
    assert "mars" in responses["unknown domain"]["error"]
    assert "injected model failure" in responses["model failure"]["error"]


def test_requests_wait_while_no_session_is_active(harness, stub_model, caplog):
    with harness.create_daemon(stub_model, PREDICT_ROLE):
        harness.produce("requests", harness.create_png(), id="early")
        harness.flush()
        harness.wait_until(lambda: NO_ACTIVE_SESSION_MESSAGE in caplog.text)
        assert get_status_report(harness.registry).waiting_reason == NO_ACTIVE_SESSION_MESSAGE
        samples = [Sample(b"", "ab"[index % 2]) for index in range(20)]
        session_id = learn_session(harness.registry, stub_model, "day", samples)
        assert harness.wait_for_messages("predictions", 1)[0]["session"] == session_id

        roll_back_sessions(harness.registry)
        harness.wait_for_event("session.rolled_back")
        harness.produce("requests", harness.create_png(), id="late")
        harness.flush()
        restore_session(harness.registry, session_id)
        assert harness.wait_for_messages("predictions", 2)[1]["revision"] == 3


def test_a_backlog_is_served_in_full_batches_without_duplicates_after_a_clean_stop(harness, trained_model):
    with harness.create_daemon(trained_model, PREDICT_ROLE):
        harness.request_predictions([harness.create_png()])
    assert sum(harness.get_committed_request_offsets()) == 1
    for request_id in range(6000):
        harness.produce("requests", harness.create_png(), id=request_id)
    harness.flush()
    with harness.create_daemon(trained_model, PREDICT_ROLE):
        harness.wait_for_messages("predictions", 2)
    with harness.create_daemon(trained_model, PREDICT_ROLE):
        harness.wait_until(lambda: count_distinct_responses(harness) == 6001)
    assert len(harness.read_messages("predictions")) == sum(harness.get_committed_request_offsets()) == 6001
    assert max(trained_model.batch_sizes) == trained_model.batch_size


def test_only_a_bounded_part_of_a_backlog_is_fetched(harness, trained_model, monkeypatch):
    record_counts = []
    paused_flags = []
    release = threading.Event()
    poll = GroupConsumer.poll
    predict = trained_model.predict

    def record_poll(consumer, *, paused=False):
        result = poll(consumer, paused=paused)
        record_counts.append(len(result.records))
        paused_flags.append(paused)
        return result

    monkeypatch.setattr(worker, "MAX_PENDING_BYTES", 1 << 20)
    monkeypatch.setattr(GroupConsumer, "poll", record_poll)
    monkeypatch.setattr(trained_model, "predict", lambda *args: release.wait(60) and predict(*args))
    with harness.create_daemon(trained_model, PREDICT_ROLE, request_batch=4):
        for request_id in range(300):
            harness.produce("requests", harness.create_png() + bytes(100 << 10), partition=0, id=request_id)
        harness.flush()
        harness.wait_until(lambda: paused_flags[-5:] == [True] * 5)
        fetched_count = sum(record_counts)
        release.set()
        harness.wait_for_messages("predictions", 300)
    assert fetched_count <= 10 + 20 + 4 * 4  # The pending queue, one fetch, and the batches in flight.


@pytest.mark.parametrize("delivery", ["at-least-once", "exactly-once"])
def test_a_request_is_not_committed_if_the_broker_rejects_its_response(harness, trained_model, delivery):
    def set_max_response_bytes(byte_count):
        entry = ConfigEntry("max.message.bytes", str(byte_count), incremental_operation=AlterConfigOpType.SET)
        resource = ConfigResource("topic", f"{harness.prefix}.predictions", incremental_configs=[entry])
        harness.admin.incremental_alter_configs([resource])[resource].result(30)

    with harness.create_daemon(trained_model, PREDICT_ROLE, delivery=delivery) as daemon:
        set_max_response_bytes(100)  # Too small for a response, but not for a transaction marker.
        harness.produce("requests", harness.create_png(), id="retried")
        harness.flush()
        harness.wait_until(daemon.get_unready_reason)
        assert sum(harness.get_committed_request_offsets()) == 0
        set_max_response_bytes(1 << 20)
        assert harness.wait_for_messages("predictions", 1)[0]["id"] == "retried"


def test_two_daemons_split_the_requests_and_lose_none(harness, trained_model):
    def send_requests(request_ids):
        for request_id in request_ids:
            harness.produce(
                "requests", harness.create_png(), partition=request_id % PARTITION_COUNT, id=request_id
            )

    second_model = type(trained_model)()
    with harness.create_daemon(trained_model, PREDICT_ROLE):
        send_requests(range(3000))
        with harness.create_daemon(second_model, PREDICT_ROLE):
            send_requests(range(3000, 3600))
            harness.wait_until(lambda: second_model.batch_sizes)
        harness.wait_until(lambda: count_distinct_responses(harness) == 3600)
    assert sum(trained_model.batch_sizes) + sum(second_model.batch_sizes) >= 3600


def test_the_previous_revision_is_served_while_the_new_one_fails_to_load(
    harness, trained_model, caplog, monkeypatch
):
    def fail_activation(sessions, revision):
        raise SpromptsError("Session 2 is damaged.")

    with harness.create_daemon(trained_model, PREDICT_ROLE):
        with monkeypatch.context() as patch:
            patch.setattr(trained_model, "activate_sessions", fail_activation)
            learn_session(harness.registry, trained_model, "day", [Sample(b"", "a")])
            harness.wait_until(lambda: "damaged" in caplog.text)
            assert get_served_revision(harness) == 1
        harness.wait_until(lambda: get_served_revision(harness) == 2)


def test_the_loaded_revision_is_served_while_the_registry_is_unreadable(harness, trained_model, caplog):
    with harness.create_daemon(trained_model, PREDICT_ROLE) as daemon:
        with harness.registry.write() as db:
            db.exec_driver_sql("ALTER TABLE history RENAME TO hidden")
        harness.wait_until(lambda: "Cannot use the registry" in caplog.text)
        assert get_served_revision(harness) == 1
        assert daemon.get_unready_reason() is None
