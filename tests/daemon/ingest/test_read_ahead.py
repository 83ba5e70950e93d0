"""Ingest of images that are large enough to be validated ahead of their transaction."""

import io
import random
from contextlib import closing

from PIL import Image

from sprompts.daemon.ingest.read_ahead import MIN_READ_AHEAD_BYTES, ReadAheadValidator
from sprompts.daemon.kafka.group_consumer import PollResult
from sprompts.daemon.kafka.records import Record
from sprompts.daemon.uris.fetcher import UriFetcher
from sprompts.storage.batches.operations import discard_batch
from sprompts.storage.batches.samples import StoredSamples


def create_photo(seed):
    """Return a JPEG of about 150 KB."""
    buffer = io.BytesIO()
    Image.frombytes("L", (400, 400), random.Random(seed).randbytes(160_000)).save(buffer, "JPEG", quality=95)
    return buffer.getvalue()


def test_a_backlog_is_stored_in_order_through_a_pause(harness):
    photos = [create_photo(seed) for seed in range(60)]
    harness.create_topics()
    for domain in ("first", "second"):
        for index, photo in enumerate([*photos, photos[0][:5000]]):
            harness.produce("train", photo, partition=0, domain=domain, label="ab"[index % 2])
        harness.produce("train", {"domain": domain, "complete": True, "count": 61}, partition=0)
    harness.flush()
    max_buffer_bytes = sum(map(len, photos)) * 5 // 4
    with harness.create_daemon(roles=["ingest"], max_buffer_bytes=max_buffer_bytes):
        for domain in ("first", "second"):
            harness.wait_until(
                lambda domain=domain: harness.get_batch_states().get(domain) == ("complete", 60)
            )
            [batch] = [batch for batch in harness.list_batches() if batch.domain == domain]
            assert batch.refused_count == 1
            assert [sample.image for sample in StoredSamples(harness.registry, batch.id)] == photos
            discard_batch(harness.registry, domain)
    assert [message["kind"] for message in harness.wait_for_messages("dead-letters", 2)] == ["bad_sample"] * 2


def test_a_rebalance_during_the_read_ahead_drops_the_unstored_poll():
    fields = dict.fromkeys(Record._fields) | {"value": bytes(MIN_READ_AHEAD_BYTES), "headers": []}
    results = [PollResult([Record(**fields)], {0: 1}), PollResult([], {0: 0}, reassigned=True)]

    class ScriptedConsumer:
        def poll(self, read_ahead=False):
            return results.pop(0)

    with closing(ReadAheadValidator(ScriptedConsumer(), UriFetcher(()))) as validator:
        chunks, positions, reassigned, _ = validator.poll()
    assert (list(chunks), positions, reassigned) == ([], {0: 0}, True)
