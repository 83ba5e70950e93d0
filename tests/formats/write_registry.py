"""Writes `REVISION.db`, a registry in the current format, and `REVISION.json`, its listings and predictions.

    PYTHONPATH=tests python tests/formats/write_registry.py

Run it once for each release that changes the format. It never overwrites a stored registry.
"""

import itertools
import json
import sqlite3
import tempfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

from fixtures.frozen_backbone import CLASS_COLORS, create_image, create_query_images, write_backbone

from sprompts.daemon.learn.training import train_and_evaluate
from sprompts.daemon.models.loader import open_model
from sprompts.daemon.settings import Settings
from sprompts.protocol.topic_info import TopicInfo
from sprompts.protocol.training import InvalidSample, Marker, TrainingSample
from sprompts.storage import schema
from sprompts.storage.batches.buffer import store_records
from sprompts.storage.batches.completion import complete_due_batches
from sprompts.storage.batches.completion_rules import CompletionRules
from sprompts.storage.batches.leases import claim_batch, fail_batch, finish_batch
from sprompts.storage.batches.queries import list_batches
from sprompts.storage.batches.records import IngestRecord
from sprompts.storage.batches.samples import StoredSamples, erase_finished_batches
from sprompts.storage.offsets import register_topic
from sprompts.storage.outbox import get_unpublished_events, mark_events_published
from sprompts.storage.registry import Registry
from sprompts.storage.sessions import history
from sprompts.storage.sessions.queries import list_sessions, load_sessions
from sprompts.storage.sessions.revisions import roll_back_sessions

TOPIC = TopicInfo(name="sprompts.train", id="first life", partition_count=2)  # As in all stored registries.
TWO_CLASSES = ("ok", "Défaut")


class RegistryBuilder:
    """Fills a registry with sessions and batches in a variety of states."""

    def __init__(self, registry, settings):
        self._registry = registry
        self._settings = settings
        self._sample_numbers = itertools.count()
        self._end_offsets = [0, 0]
        register_topic(registry, TOPIC)

    def populate_registry(self):
        self._train_batch(self._create_samples("day", 40))
        # Small squares are hard enough that tuned prompts improve the accuracy and are kept.
        self._train_batch(self._create_samples("night", 400, square_size=3), epochs=20)
        self._train_batch(self._create_samples("day", 30, labels=CLASS_COLORS))
        mark_events_published(self._registry, list(get_unpublished_events(self._registry)))
        self._train_batch(self._create_samples("fog", 20))
        roll_back_sessions(self._registry, reason="a trial")

        # A failed batch.
        fog_marker = Marker("fog", 12, "x", fresh=True, normal="ok")
        self._send_messages(*self._create_samples("fog", 12, batch="x"), fog_marker)
        fail_batch(self._registry, claim_batch(self._registry, 60), "Out of memory.")

        # A complete batch, with groups, a duplicate and a refused sample.
        day_samples = [
            replace(sample, group=f"clip {index // 2}")
            for index, sample in enumerate(self._create_samples("day", 20))
        ]
        invalid_sample = InvalidSample("day", "The sample has no label.", "x")
        self._send_messages(*day_samples, day_samples[0], invalid_sample, Marker("day", 21))

        # An open batch that waits for an overflowed sample.
        *dusk_samples, overflowed_sample = self._create_samples("dusk", 21, batch="y")
        self._send_messages(*dusk_samples, Marker("dusk", 21, "y", normal="ok"))
        self._send_messages(overflowed_sample, dead_letter_id="0-1-2", overflowed=True)

    def collect_expected_values(self):
        """Return the contents of the JSON file."""
        sessions = list_sessions(self._registry)
        images = create_query_images()
        model = self._open_model()
        scores = {}
        for session_id, session in load_sessions(
            self._registry, [session.id for session in sessions]
        ).items():
            model.activate_sessions({session_id: session})
            scores[session_id] = [dict(prediction.top) for prediction in model.predict(images)]
        return {
            "uuid": self._registry.uuid,
            "sessions": [session.to_json() for session in sessions],
            "history": [entry.to_json() for entry in history.list_history(self._registry)],
            "batches": [batch.to_json() for batch in list_batches(self._registry, include_finished=True)],
            "groups": {
                batch.id: StoredSamples(self._registry, batch.id).groups
                for batch in list_batches(self._registry)
            },
            "events": list(get_unpublished_events(self._registry).values()),
            "offsets": self._end_offsets,
            "scores": scores,
            "served": [
                [prediction.session, prediction.label, prediction.distance, prediction.novel]
                for prediction in self._open_model().predict(images)
            ],
        }

    def _create_samples(self, domain, count, labels=TWO_CLASSES, batch=None, square_size=10):
        return [
            TrainingSample(
                domain, label, create_image(domain, label, number, square_size), str(number), batch
            )
            for number, label in zip(itertools.islice(self._sample_numbers, count), itertools.cycle(labels))
        ]

    def _send_messages(self, *messages, **record_fields):
        records = []
        for index, message in enumerate(messages):
            partition = index % 2
            sent_at = 1_800_000_000.0 + sum(self._end_offsets)
            records.append(
                IngestRecord(partition, self._end_offsets[partition], sent_at, message, **record_fields)
            )
            self._end_offsets[partition] += 1
        store_records(self._registry, TOPIC, records, dict(enumerate(self._end_offsets)), self._end_offsets)
        complete_due_batches(self._registry, TOPIC.name, CompletionRules())

    def _train_batch(self, samples, epochs=0):
        self._send_messages(*samples, Marker(samples[0].domain, len(samples)))
        model = self._open_model(epochs=epochs)
        lease = claim_batch(self._registry, 60)
        stored_samples = StoredSamples(self._registry, lease.batch_id)

        def store_session(session, parent_id, decision):
            identity = replace(model.identity, backbone="frozen")  # Instead of a temporary path.
            return finish_batch(self._registry, lease, session, identity, parent_id, decision)

        train_and_evaluate(
            self._registry,
            model,
            lease.domain,
            stored_samples,
            fresh=False,
            normal=lease.normal_class,
            progress=None,
            store_session=store_session,
        )
        erase_finished_batches(self._registry)

    def _open_model(self, **overrides):
        return open_model(self._settings.model_copy(update=overrides), self._registry)


def write_registry(output_path):
    with tempfile.TemporaryDirectory() as directory, patch.object(history, "get_actor", lambda: "user@host"):
        home = Path(directory)
        backbone = write_backbone(home / "backbone")
        settings = Settings(home=home, database_url=None, backbone=backbone, device="cpu", precision="fp32")
        with Registry(settings.get_registry_url()) as registry:
            builder = RegistryBuilder(registry, settings)
            builder.populate_registry()
            expected_json = json.dumps(builder.collect_expected_values())
        with (
            closing(sqlite3.connect(settings.default_database_path)) as source,
            closing(sqlite3.connect(output_path)) as target,
        ):
            source.backup(target)
    rounded_values = json.loads(expected_json, parse_float=lambda text: round(float(text), 5))
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in rounded_values.items())
    output_path.with_suffix(".json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main():
    output_path = Path(__file__).with_name(f"{schema.REVISION}.db")
    if output_path.exists():
        raise SystemExit(f"{output_path.name} already exists.")
    write_registry(output_path)


if __name__ == "__main__":
    main()
