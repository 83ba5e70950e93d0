"""The JSON Schemas in docs/schemas/ are up to date, and agree with what the daemon writes and accepts."""

import base64
import json
from dataclasses import fields
from pathlib import Path
from typing import get_args

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator
from pydantic import TypeAdapter

from sprompts import Client, Model
from sprompts.core.prediction import Prediction
from sprompts.daemon import messages, schemas
from sprompts.daemon.kafka.group_consumer import OffsetGap
from sprompts.daemon.learn.training import learn_session
from sprompts.daemon.runtime import prefix_lease
from sprompts.errors import InvalidMessageError
from sprompts.protocol.dead_letter import DeadLetter, parse_dead_letter
from sprompts.protocol.feedback import parse_feedback
from sprompts.protocol.predictions import build_response
from sprompts.protocol.requests import parse_request
from sprompts.protocol.topics import Topics
from sprompts.protocol.training import InvalidSample, parse_training_message
from sprompts.storage.backup.file import open_backup, write_backup
from sprompts.storage.backup.restore import restore_backup
from sprompts.storage.batches.operations import retry_batch
from sprompts.storage.batches.queries import list_batches
from sprompts.storage.outbox import add_event
from sprompts.storage.registry import Registry
from sprompts.storage.sessions.deletion import delete_session

SCHEMA_DIRECTORY = Path(__file__).resolve().parents[2] / "docs" / "schemas"
VALIDATORS = {
    path.stem: Draft202012Validator(json.loads(path.read_text())) for path in SCHEMA_DIRECTORY.iterdir()
}

VALID_SAMPLE = {"domain": "d", "label": "a", "id": "1", "image": base64.b64encode(b"pixels").decode()}
BASE_BODIES = st.sampled_from([VALID_SAMPLE, {"domain": "d", "complete": True}, {}])
FIELD_NAMES = st.sampled_from(
    [*VALID_SAMPLE, "batch", "complete", "count", "fresh", "group", "normal", "other"]
)
EDGE_CASE_VALUES = st.sampled_from([None, "", "abcd", 3, 2.5, -1, True, False, [], "x" * 5000])


def assert_messages_match_schema(topic, published_messages):
    """Each message is valid, has no undeclared field, and becomes invalid without any required field."""
    validator = VALIDATORS[topic]
    for message in published_messages:
        body = {name: value for name, value in message.items() if name != "key"}
        validator.validate(body)
        if topic == "dead-letters":
            parse_dead_letter(json.dumps(body).encode())
            assert body.keys() == {field.name for field in fields(DeadLetter)}
        else:
            assert not TypeAdapter(schemas.MESSAGE_TYPES[topic]).validate_python(body).model_extra
        for removed_name in body.keys() - {"partition", "offset", "count", "anomaly_score"}:
            assert not validator.is_valid({name: body[name] for name in body if name != removed_name})


def is_accepted_by_parser(topic, value):
    try:
        if topic == "requests":
            return parse_request(value, (), "0").error is None
        parse_message = parse_training_message if topic == "train" else parse_feedback
        return not isinstance(parse_message(value), InvalidSample)
    except InvalidMessageError:
        return False


def test_published_schemas_are_up_to_date():
    published_schemas = {topic: validator.schema for topic, validator in VALIDATORS.items()}
    topics = [name.removeprefix("p.") for name in Topics.from_prefix("p")]
    assert published_schemas == {topic: schemas.build_schema(topic) for topic in topics}, schemas.__doc__
    for schema in published_schemas.values():
        Draft202012Validator.check_schema(schema)


def test_response_and_answer_have_the_fields_of_prediction():
    response = build_response(7, Prediction("a", 0.75, (("a", 0.75),), "night", 3, 4, 1.5, False, 0.5, 0.25))
    answer = messages.read_prediction(json.dumps(response).encode())
    assert isinstance(answer, messages.Answer)
    assert (answer.top[0].score, answer.anomaly_score) == (0.75, 0.25)
    assert answer.model_dump() == response
    expected_names = ["id", *(field.name for field in fields(Prediction))]
    assert list(response) == list(messages.Answer.model_fields) == expected_names
    del response["anomaly_score"]  # As an earlier version published it.
    assert messages.validate_prediction(response).anomaly_score is None


def test_every_published_message_matches_its_schema(harness, tiny_clip, make_samples, monkeypatch, tmp_path):
    model = Model(backbone=tiny_clip, device="cpu", epochs=0, classes=["a", "b"])
    samples = make_samples(0)
    image = samples[0].image
    with harness.create_daemon(model), Client(harness.build_settings()) as client:
        assert client.ask(image).session is None
        client.send("day", samples)
        harness.wait_for_event("session.activated")
        assert client.ask_many([image, b"not an image"])[0].session == 1
        assert_messages_match_schema("predictions", harness.wait_for_messages("predictions", 3))
        harness.produce("train", b"no domain", key="k", label="a")
        harness.produce("feedback", {"id": 1})
        harness.flush()
        assert_messages_match_schema("dead-letters", harness.wait_for_messages("dead-letters", 3))

        for request_id in range(450):  # From the 300th on, every prediction is novel and wrong.
            has_drifted = request_id >= 300
            harness.produce(
                "predictions", {"id": request_id, "session": 1, "label": "a", "novel": has_drifted}
            )
            harness.produce("feedback", {"id": request_id, "label": "b" if has_drifted else "a"})
        harness.flush()
        harness.wait_for_event("drift.detected")
        harness.wait_for_event("novelty.detected")
        learn_session(harness.registry, model, "night", make_samples(1), manual=True)
        client.send("fog", [(image, "ab"[index % 2]) for index in range(200)])
        harness.wait_for_event("session.rejected")
        monkeypatch.setattr(model, "train_session", lambda *_, **__: 1 / 0)
        retry_batch(harness.registry, "fog")
        harness.wait_for_event("session.failed")
        delete_session(harness.registry, 1)
        harness.wait_until(lambda: client.ask(image).session is None)
        harness.produce("train", b"broken", domain="bad", label="a")
        harness.send_batch("bad", count=0, complete=True)
        harness.wait_for_event("batch.held")
        with harness.registry.write() as db:
            add_event(db, "data.lost", **OffsetGap("t", 0, 5, 9).to_event_fields())
        harness.wait_for_event("data.lost")
        write_backup(harness.registry, tmp_path / "backup")
    # A restored registry takes the prefix over, and skips the messages that followed its backup.
    harness.send_batch("later", count=2)
    with harness.create_daemon(roles=["ingest"]):
        harness.wait_until(lambda: "later" in [batch.domain for batch in list_batches(harness.registry)])
    new_home = tmp_path / "new"
    with (
        Registry(harness.build_settings(home=new_home).get_registry_url()) as registry,
        open_backup(tmp_path / "backup", registry, new_home) as backup,
    ):
        restore_backup(registry, backup, "backup")
    monkeypatch.setattr(prefix_lease, "RELEASED_OWNER_TIMEOUT_SECONDS", 0)
    with harness.create_daemon(roles=["ingest"], home=new_home):
        for event_type in ("registry.restored", "prefix.taken_over", "data.skipped"):
            harness.wait_for_event(event_type)
    events = harness.read_messages("events")
    assert_messages_match_schema("events", events)
    expected_types = {
        event_type
        for event_class in get_args(messages.KnownEvent)
        for event_type in get_args(event_class.model_fields["type"].annotation)
    }
    assert {event["type"] for event in events} == expected_types


@pytest.mark.parametrize("topic", ["train", "requests", "feedback"])
@settings(derandomize=True, deadline=None, max_examples=300)
@given(BASE_BODIES, st.dictionaries(FIELD_NAMES, EDGE_CASE_VALUES, max_size=2))
def test_parser_accepts_exactly_what_the_schema_allows(topic, base_body, changes):
    body = base_body | changes
    assert VALIDATORS[topic].is_valid(body) == is_accepted_by_parser(topic, json.dumps(body).encode())
