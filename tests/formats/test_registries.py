"""Registries written by released versions open intact. If a test fails, add a migration; keep the files."""

import json
import shutil
from pathlib import Path

import pytest
from alembic import command
from fixtures.frozen_backbone import CLASS_COLORS, create_image, create_query_images, write_backbone
from safetensors.numpy import load
from sqlalchemy import MetaData, create_engine, insert, make_url, select, text

from sprompts.daemon.learn.worker import LearnWorker
from sprompts.daemon.models.loader import open_model
from sprompts.daemon.settings import Settings
from sprompts.protocol.topic_info import TopicInfo
from sprompts.protocol.training import TrainingSample
from sprompts.storage import schema
from sprompts.storage.batches.buffer import store_records
from sprompts.storage.batches.completion import complete_due_batches
from sprompts.storage.batches.completion_rules import CompletionRules
from sprompts.storage.batches.operations import retry_batch
from sprompts.storage.batches.queries import list_batches
from sprompts.storage.batches.records import IngestRecord
from sprompts.storage.batches.samples import StoredSamples
from sprompts.storage.migrate import create_alembic_config
from sprompts.storage.offsets import get_next_offsets, register_topic
from sprompts.storage.outbox import get_unpublished_events
from sprompts.storage.registry import Registry
from sprompts.storage.sessions.history import list_history
from sprompts.storage.sessions.queries import get_session, list_sessions, load_sessions
from sprompts.storage.status.snapshot import get_status

REGISTRY_PATHS = sorted(Path(__file__).parent.glob("*.db"))
TOPIC = TopicInfo(name="sprompts.train", id="first life", partition_count=2)  # As stored in the files.


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    return write_backbone(tmp_path_factory.mktemp("frozen") / "backbone")


def copy_to_postgresql(sqlite_path, postgres_url, revision):
    """Create the schema of `revision` in PostgreSQL, and copy all rows of the SQLite file into it."""
    source_engine = create_engine(f"sqlite:///{sqlite_path}")
    target_engine = create_engine(make_url(postgres_url).set(drivername="postgresql+psycopg"))
    with source_engine.connect() as source, target_engine.begin() as target:
        config = create_alembic_config()
        config.attributes["connection"] = target
        command.upgrade(config, revision)
        metadata = MetaData()
        metadata.reflect(source)
        for table in metadata.sorted_tables:
            target.execute(table.delete())
            if rows := [row._asdict() for row in source.execute(select(table))]:
                target.execute(insert(table), rows)
                if isinstance(rows[0].get("id"), int):
                    sequence = f"pg_get_serial_sequence('{table.name}', 'id')"
                    target.execute(text(f"SELECT setval({sequence}, max(id)) FROM {table.name}"))
    source_engine.dispose()
    target_engine.dispose()


def assert_contains_fields(actual_objects, expected_objects):
    """Compare only the keys of the expected JSON objects, because later versions may add keys."""
    pairs = zip(actual_objects, expected_objects, strict=True)
    assert [{key: actual[key] for key in expected} for actual, expected in pairs] == expected_objects


@pytest.mark.parametrize("path", REGISTRY_PATHS, ids=lambda path: path.stem)
def test_stored_registry_supports_listing_prediction_and_training(path, database_url, backbone, tmp_path):
    expected = json.loads(path.with_suffix(".json").read_text())
    shutil.copyfile(path, tmp_path / "registry.db")
    if not database_url.startswith("sqlite"):
        copy_to_postgresql(tmp_path / "registry.db", database_url, revision=path.stem)
    settings = Settings(home=tmp_path, backbone=backbone, device="cpu", precision="fp32", epochs=0)
    with Registry(database_url) as registry:
        check_listings(registry, expected)
        check_predictions(registry, settings, expected)
        check_training(registry, settings, expected)


def check_listings(registry, expected):
    assert registry.uuid == expected["uuid"]
    assert_contains_fields([session.to_json() for session in list_sessions(registry)], expected["sessions"])
    assert_contains_fields([entry.to_json() for entry in list_history(registry)], expected["history"])
    batches = list_batches(registry, include_finished=True)
    # The reason of an open batch is not stored: the listing words it from the batch's state.
    expected_batches = [
        {key: value for key, value in batch.items() if (key, batch["status"]) != ("reason", "open")}
        for batch in expected["batches"]
    ]
    assert_contains_fields([batch.to_json() for batch in batches], expected_batches)
    for batch, expected_batch in zip(batches, expected_batches, strict=True):
        assert batch.normal_class == expected_batch.get("normal")
        samples = StoredSamples(registry, batch.id)
        assert samples.groups == expected.get("groups", {}).get(str(batch.id), [None] * len(samples))
    assert "dead-letters replay" in batches[-1].reason
    assert_contains_fields(list(get_unpublished_events(registry).values()), expected["events"])
    assert get_status(registry).buffer.byte_count == sum(batch["bytes"] for batch in expected["batches"])
    assert not register_topic(registry, TOPIC)
    with registry.read() as db:
        assert get_next_offsets(db, TOPIC) == dict(enumerate(expected["offsets"]))


def check_predictions(registry, settings, expected):
    model = open_model(settings, registry)
    images = create_query_images()
    for prediction, expected_fields in zip(model.predict(images), expected["served"], strict=True):
        session_id, label, distance, novel = expected_fields
        assert (prediction.session, prediction.label, prediction.novel) == (session_id, label, novel)
        assert prediction.distance == pytest.approx(distance, rel=0.01)
    session_ids = [session["id"] for session in expected["sessions"]]
    for session_id, session in load_sessions(registry, session_ids).items():
        assert session.details.to_json() == get_session(registry, session_id).details
        model.activate_sessions({session_id: session})
        for prediction, scores in zip(
            model.predict(images), expected["scores"][str(session_id)], strict=True
        ):
            assert dict(prediction.top) == pytest.approx(scores, abs=0.01)


def check_training(registry, settings, expected):
    """Train the complete batch from stored statistics, retry the failed one, and replay into the open one."""
    retry_batch(registry, "fog")
    sample = TrainingSample("dusk", "ok", create_image("dusk", "ok", 0), id="last", batch="y")
    offset = expected["offsets"][0]
    replay = IngestRecord(partition=0, offset=offset, sent_at=2e9, message=sample, replay_of="0-1-2")
    store_records(registry, TOPIC, [replay], next_offsets={0: offset + 1})
    complete_due_batches(registry, TOPIC.name, CompletionRules())
    assert [batch.status for batch in list_batches(registry)] == ["complete"] * 3

    def stop_if_no_batch_remains():
        if not list_batches(registry):
            worker.stop()

    worker = LearnWorker(settings, registry, open_model(settings, registry), stop_if_no_batch_remains)
    worker.run_until_stopped()
    new_sessions = {
        session.domain: session for session in list_sessions(registry)[len(expected["sessions"]) :]
    }
    assert {
        domain: (session.sample_count, session.parent_id) for domain, session in new_sessions.items()
    } == {
        "day": (20, 3),
        "fog": (12, None),
        "dusk": (21, None),
    }
    for batch in expected["batches"][-3:]:
        details = get_session(registry, new_sessions[batch["domain"]].id).details
        assert details.get("normal") == batch.get("normal")
    assert get_status(registry).buffer.byte_count == 0
    # The batch had no image of the class "3", so only the stored statistics can have preserved that class.
    queries = [
        (label, create_image("day", label, number)) for label in CLASS_COLORS for number in (-1, -2, -3)
    ]
    predictions = open_model(settings, registry).predict([image for _, image in queries])
    assert [(prediction.session, prediction.label) for prediction in predictions] == [
        (new_sessions["day"].id, label) for label, _ in queries
    ]


def test_stored_registries_cover_sessions_with_and_without_prompts(tmp_path):
    shutil.copyfile(REGISTRY_PATHS[0], tmp_path / "registry.db")
    with Registry(f"sqlite:///{tmp_path}/registry.db") as registry, registry.read() as db:
        session_tensors = [load(blob) for blob in db.scalars(select(schema.tensors.c.serving))]
    assert {"prompts" in tensors for tensors in session_tensors} == {True, False}
