"""Once a batch is learned or discarded, no fragment of its images remains in any file."""

import io
import random
import signal
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing

import pytest
from alembic import command
from PIL import Image
from sqlalchemy import MetaData, create_engine

from sprompts.daemon.learn.worker import LearnWorker
from sprompts.daemon.models.loader import open_model
from sprompts.daemon.settings import Settings
from sprompts.protocol.training import Marker, TrainingSample
from sprompts.storage.batches.leases import claim_batch, finish_batch
from sprompts.storage.batches.operations import discard_batch
from sprompts.storage.batches.queries import get_batch
from sprompts.storage.batches.records import IngestRecord
from sprompts.storage.batches.samples import StoredSamples, erase_finished_batches
from sprompts.storage.migrate import create_alembic_config
from sprompts.storage.registry import Registry
from sprompts.storage.status.snapshot import get_status

WINDOW_BYTES = 16

# Starts an erasure, and kills itself before the n-th SQL statement that has the given prefix.
KILLED_ERASURE_SCRIPT = """
import os, signal, sys
from sqlalchemy import event
from sprompts.storage.batches import samples
from sprompts.storage.registry import Registry

database_url, prefix, occurrence = sys.argv[1:]
registry = Registry(database_url)
samples.CHUNK_ROWS = 10
matching_statements = []

@event.listens_for(registry.engine, "before_cursor_execute")
def kill_at_statement(db, cursor, statement, *_):
    if statement.startswith(prefix):
        matching_statements.append(statement)
    if len(matching_statements) == int(occurrence):
        os.kill(os.getpid(), signal.SIGKILL)

samples.erase_finished_batches(registry)
"""


@pytest.fixture
def database_url(tmp_path):
    return f"sqlite:///{tmp_path / 'registry.db'}"


@pytest.fixture
def finish_next_batch(registry, make_session, identity):
    """Marks the next complete batch as learned, without erasing it."""

    def claim_and_finish():
        lease = claim_batch(registry, 60)
        finish_batch(registry, lease, make_session(lease.domain), identity, parent_id=None)

    return claim_and_finish


def create_random_samples(domain, count=40, seed=0):
    """Create samples of random bytes, sized from a fraction of a SQLite page to several pages."""
    rng = random.Random(f"{domain} {seed}")
    sizes = (rng.randint(64, rng.choice([500, 4000, 20_000])) for _ in range(count))
    return [
        TrainingSample(domain, "ab"[index % 2], rng.randbytes(size), str(index))
        for index, size in enumerate(sizes)
    ]


def read_all_files(directory):
    # A subprocess reads the files, because closing one here would release this process's SQLite locks on it.
    return subprocess.check_output(["find", directory, "-type", "f", "-exec", "cat", "{}", "+"])


def count_images_on_disk(directory, samples):
    """Count the `samples` of which a fragment occurs under `directory`. Any of 31 bytes or more is found."""
    sample_index_by_window = {
        sample.image[start : start + WINDOW_BYTES]: index
        for index, sample in enumerate(samples)
        for start in range(len(sample.image) - WINDOW_BYTES + 1)
    }
    contents = read_all_files(directory)
    windows = (contents[start : start + WINDOW_BYTES] for start in range(0, len(contents), WINDOW_BYTES))
    return len({sample_index_by_window[window] for window in windows if window in sample_index_by_window})


@pytest.mark.parametrize("outcome", ["learned", "discarded"])
def test_erasure_covers_superseded_and_moved_samples_and_keeps_other_batches(
    registry, ingest, finish_next_batch, tmp_path, outcome
):
    batch_samples = create_random_samples("a")
    superseded_samples = create_random_samples("a", seed=1)
    other_domain_samples = create_random_samples("b")
    next_batch_samples = create_random_samples("a", seed=2)
    for interleaved in zip(superseded_samples, other_domain_samples, batch_samples, strict=True):
        ingest.send_messages(*interleaved)
    ingest.send_messages(Marker("a", 40), *next_batch_samples)
    batch_id = ingest.run_completion()[0].id
    assert count_images_on_disk(tmp_path, batch_samples + superseded_samples) == 80

    if outcome == "learned":
        finish_next_batch()
    else:
        discard_batch(registry, batch_id)
    erase_finished_batches(registry)
    assert count_images_on_disk(tmp_path, batch_samples + superseded_samples) == 0
    assert count_images_on_disk(tmp_path, other_domain_samples + next_batch_samples) == 80

    discard_batch(registry, "a")
    assert count_images_on_disk(tmp_path, next_batch_samples) == 0
    assert count_images_on_disk(tmp_path, other_domain_samples) == 40


def test_rows_that_moved_between_pages_leave_no_copy(registry, ingest, tmp_path):
    """Without `samples.padding`, SQLite 3.40 leaves copies in the gaps of pages that are still in use."""
    rng = random.Random(12)
    records = []
    for offset in range(8000):
        domain = rng.choice("abcdefg")
        image = (f"<IMG{domain}{offset:05}>".encode() * 90)[: rng.randint(60, 900)]
        records.append(IngestRecord(0, offset, sent_at=offset, message=TrainingSample(domain, "x", image)))
    ingest.store_records(records)
    for domain in "abcdef":
        discard_batch(registry, domain)
        contents = read_all_files(tmp_path)
        # Compared as booleans, so that a failure does not print the whole database.
        assert (f"<IMG{domain}".encode() in contents, b"<IMGg" in contents) == (False, True)


def test_erasure_finishes_despite_concurrent_readers(registry, ingest, finish_next_batch, tmp_path):
    samples = create_random_samples("a")
    stopping = threading.Event()

    def poll_status():
        while not stopping.is_set():
            get_status(registry)

    readers = [threading.Thread(target=poll_status) for _ in range(2)]
    for reader in readers:
        reader.start()
    try:
        ingest.send_messages(*samples, Marker("a"))
        ingest.run_completion()
        finish_next_batch()
        while get_batch(registry, 1).byte_count:
            erase_finished_batches(registry)
        assert count_images_on_disk(tmp_path, samples) == 0
    finally:
        stopping.set()
        for reader in readers:
            reader.join()


def test_erasure_is_deferred_while_a_reader_is_open(registry, ingest, tmp_path):
    samples = create_random_samples("a")
    ingest.send_messages(*samples)
    with closing(sqlite3.connect(tmp_path / "registry.db")) as reader:
        reader.execute("BEGIN").execute("SELECT count(*) FROM samples").fetchall()
        assert discard_batch(registry, "a").byte_count > 0
        assert count_images_on_disk(tmp_path, samples) > 0
        reader.rollback()
        erase_finished_batches(registry)
        assert get_batch(registry, 1).byte_count == 0
        assert count_images_on_disk(tmp_path, samples) == 0


@pytest.mark.parametrize(
    ("statement_prefix", "occurrence"), [("SELECT", 1), ("DELETE", 3), ("PRAGMA wal_checkpoint", 1)]
)
def test_erasure_resumes_after_the_process_is_killed(
    registry, ingest, finish_next_batch, database_url, tmp_path, statement_prefix, occurrence
):
    samples = create_random_samples("a")
    ingest.send_messages(*samples, Marker("a"))
    ingest.run_completion()
    finish_next_batch()
    arguments = [database_url, statement_prefix, str(occurrence)]
    process = subprocess.run([sys.executable, "-c", KILLED_ERASURE_SCRIPT, *arguments], timeout=120)
    assert process.returncode == -signal.SIGKILL
    assert count_images_on_disk(tmp_path, samples) > 0
    erase_finished_batches(registry)
    assert count_images_on_disk(tmp_path, samples) == 0
    assert get_status(registry).buffer.byte_count == 0


def test_real_training_leaves_no_file_or_pixels_in_the_home_directory(
    registry, ingest, tiny_clip, tmp_path, monkeypatch
):
    def create_bitmap(index):
        """Create noise that is dark or light by class. The gate would reject, and keep, pure noise."""
        noise = random.Random(index).randbytes(56 * 56 * 3)
        pixels = bytes(value // 2 + 128 * (index % 2) for value in noise)
        file = io.BytesIO()
        # PPM is uncompressed, so a search for the file's bytes also finds decoded pixels.
        Image.frombytes("RGB", (56, 56), pixels).save(file, "PPM")
        return file.getvalue()

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    samples = [TrainingSample("a", "ab"[index % 2], create_bitmap(index)) for index in range(40)]
    ingest.send_messages(*samples, Marker("a"))
    ingest.run_completion()
    assert count_images_on_disk(tmp_path, samples) == 40
    settings = Settings(home=tmp_path, backbone=tiny_clip, epochs=1)
    worker = LearnWorker(settings, registry, open_model(settings, registry), lambda: worker.stop())
    worker.run_until_stopped()
    assert get_batch(registry, 1).status == "learned"
    assert count_images_on_disk(tmp_path, samples) == 0


def test_images_stored_under_the_first_schema_are_migrated_counted_and_erased(database_url, tmp_path):
    [sample] = create_random_samples("a", count=1)
    zero_columns = (
        "fresh",
        "created",
        "touched",
        "samples",
        "refused",
        "size",
        "too_small",
        "attempts",
        "erased",
    )
    batch_row = {"domain": "a", "domain_key": "a", "name": "", "status": "open"} | dict.fromkeys(
        zero_columns, 0
    )
    sample_row = {
        "batch": 1,
        "key": "k",
        "sent": 0,
        "partition": 0,
        "label": "a",
        "label_key": "a",
        "size": len(sample.image),
        "image": sample.image,
    }
    engine = create_engine(database_url)
    with engine.begin() as db:
        config = create_alembic_config()
        config.attributes["connection"] = db
        command.upgrade(config, "0001")
        metadata = MetaData()
        metadata.reflect(db)
        db.execute(metadata.tables["batches"].insert(), batch_row)
        db.execute(metadata.tables["samples"].insert(), sample_row)
    engine.dispose()
    with Registry(database_url) as registry:
        assert list(StoredSamples(registry, 1)) == [(sample.image, "a", None)]
        assert get_status(registry).buffer.byte_count == len(sample.image)
        discard_batch(registry, 1)
        assert count_images_on_disk(tmp_path, [sample]) == 0
