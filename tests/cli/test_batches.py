"""`sprompts batches`."""

import pytest
from sqlalchemy import update

from sprompts.protocol.topic_info import TopicInfo
from sprompts.protocol.training import TrainingSample
from sprompts.storage import offsets, schema
from sprompts.storage.batches.buffer import store_records
from sprompts.storage.batches.records import IngestRecord


@pytest.fixture(autouse=True)
def _two_open_batches(registry):
    """Batch 1 has 20 samples of `day` in two classes; batch 2 has one sample of `night`."""
    topic = TopicInfo("train", "id", 1)
    offsets.register_topic(registry, topic)
    samples = [TrainingSample("day", "ab"[index % 2], b"image") for index in range(20)]
    samples.append(TrainingSample("night", "a", b"image"))
    records = [
        IngestRecord(partition=0, offset=offset, sent_at=offset, message=sample)
        for offset, sample in enumerate(samples)
    ]
    store_records(registry, topic, records, {0: len(records)})


def get_statuses(cli, *flags):
    batches = cli("batches", "list", "--json", *flags).parse_json()
    return {batch["domain"]: batch["status"] for batch in batches}


def test_complete_requires_the_minimum_batch_size(cli):
    assert cli("batches", "complete", "DAY", "--fresh", "--json").parse_json()["fresh"]
    assert "1 class" in cli("batches", "complete", "night").get_error_line()
    assert get_statuses(cli) == {"day": "complete", "night": "open"}
    assert "waiting for a learner" in cli("batches", "list").stdout


def test_retry_requeues_a_failed_batch(cli, registry):
    assert "cannot be retried" in cli("batches", "retry", 1).get_error_line()
    with registry.write() as db:
        db.execute(update(schema.batches).values(status="failed", reason="[red]\x1b[2J"))
    assert "[red]\\x1b[2J" in cli("status").stdout
    assert "batch 1 (day, 20 images)" in cli("batches", "retry", 1).stdout
    assert get_statuses(cli) == {"day": "complete", "night": "failed"}


def test_discard_removes_a_batch_from_the_default_list(cli):
    assert cli("batches", "discard", "day").stdout == "Discarded batch 1 (day, 20 images).\n"
    assert get_statuses(cli) == {"night": "open"}
    assert get_statuses(cli, "--all")["day"] == "discarded"
    assert "no batch dusk" in cli("batches", "discard", "dusk").get_error_line()
