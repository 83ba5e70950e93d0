"""Several registries on one topic prefix: only one runs at a time, and none repeats what another handled."""

import shutil
import sqlite3
from contextlib import closing

import pytest
from confluent_kafka import Consumer, TopicPartition
from sqlalchemy import select

from sprompts.daemon.kafka.admin import open_topic_admin
from sprompts.daemon.kafka.errors import BrokerUnavailableError
from sprompts.daemon.kafka.prefix_state import PrefixOwner, PrefixState
from sprompts.daemon.operations.dead_letters import DeadLetterFilter, replay_dead_letters
from sprompts.daemon.runtime import offset_store, prefix_lease, worker
from sprompts.daemon.runtime.prefix_lease import PrefixConflictError, PrefixLease
from sprompts.daemon.serve import serve
from sprompts.storage.batches.operations import discard_batch
from sprompts.storage.batches.queries import list_batches
from sprompts.storage.outbox import add_event, get_unpublished_events
from sprompts.storage.schema import batches

INGEST = ["ingest"]
OTHER_UUID = "0" * 32


@pytest.fixture(autouse=True)
def _short_timeouts(monkeypatch):
    monkeypatch.setattr(prefix_lease, "RENEWAL_INTERVAL_SECONDS", 0.1)
    monkeypatch.setattr(prefix_lease, "RELEASED_OWNER_TIMEOUT_SECONDS", 0.3)
    monkeypatch.setattr(offset_store, "POLL_TIMEOUT_SECONDS", 0.1)
    monkeypatch.setattr(worker, "MAX_BACKOFF_SECONDS", 0.1)


def get_sample_counts(registry):
    return {batch.domain: batch.sample_count for batch in list_batches(registry)}


def wait_for_sample_counts(harness, daemon, **expected_counts):
    harness.wait_until(lambda: get_sample_counts(daemon.registry) == expected_counts, 30)


def copy_database(source, target):
    with closing(sqlite3.connect(source)) as source_db, closing(sqlite3.connect(target)) as target_db:
        source_db.backup(target_db)


def test_a_new_registry_skips_what_was_handled_until_it_is_told_to_replay(harness, tmp_path):
    new_home = tmp_path / "new"
    harness.create_topics()
    harness.produce("train", b"{invalid", partition=0)
    harness.send_batch("early")
    with harness.create_daemon(roles=INGEST) as daemon:
        wait_for_sample_counts(harness, daemon, early=20)
        discard_batch(daemon.registry, "early")
    harness.send_batch("unhandled", count=12)
    with harness.create_daemon(roles=INGEST, home=new_home) as daemon:
        wait_for_sample_counts(harness, daemon, unhandled=12)
        assert harness.wait_for_event("prefix.taken_over")["previous_registry"] == harness.registry.uuid
        event = harness.wait_for_event("data.skipped")
        assert (event["topic"], event["count"]) == (f"{harness.prefix}.train", 21)
        assert "serve --replay" in event["reason"]
        (result,) = replay_dead_letters(daemon.settings, DeadLetterFilter())
        assert "serve --replay" in result.error
        discard_batch(daemon.registry, "unhandled")
    harness.send_batch("late", count=6)
    with harness.create_daemon(roles=INGEST, home=new_home, replay=True) as daemon:
        wait_for_sample_counts(harness, daemon, early=20, late=6)
        assert [result.error for result in replay_dead_letters(daemon.settings, DeadLetterFilter())] == [None]

    with pytest.raises(PrefixConflictError, match=r"has taken over .* pass --take-over"):
        serve(harness.build_settings(), INGEST)
    harness.send_batch("last", count=8)
    with harness.create_daemon(roles=INGEST, take_over=True) as daemon:
        wait_for_sample_counts(harness, daemon, last=8)


def test_a_database_that_is_replaced_under_a_daemon_skips_with_an_event(harness, tmp_path):
    database_path = harness.build_settings().default_database_path
    with harness.create_daemon(roles=INGEST) as daemon:
        harness.send_batch("partial", count=6)
        wait_for_sample_counts(harness, daemon, partial=6)
        copy_database(database_path, tmp_path / "backup.db")
        harness.send_batch("partial", first_id=6)
        wait_for_sample_counts(harness, daemon, partial=26)
        with open_topic_admin(daemon.settings) as admin:
            state = PrefixState(admin, harness.prefix)
            topic_info = admin.get_topic_info(admin.topics.train)
            harness.wait_until(
                lambda: sum(offset for offset, _ in state.get_handled_positions(topic_info).values()) == 26
            )
        copy_database(tmp_path / "backup.db", database_path)
        harness.send_batch("later", count=12)
        wait_for_sample_counts(harness, daemon, partial=6, later=12)
        assert harness.wait_for_event("data.skipped")["count"] == 20
        with daemon.registry.read() as db:
            assert db.scalars(select(batches.c.domain).where(batches.c.has_gap)).all() == ["partial"]


@pytest.mark.parametrize(("evidence", "has_owner"), [("group", False), ("event", False), ("event", True)])
def test_progress_without_a_record_is_recovered_from_groups_or_events(harness, evidence, has_owner):
    harness.create_topics()
    if has_owner:
        owner = PrefixOwner(registry_uuid=OTHER_UUID, inode=None, description="other", is_released=True)
        with open_topic_admin(harness.build_settings()) as admin:
            PrefixState(admin, harness.prefix).set_owner(owner)
    harness.send_batch("handled", count=12)
    if evidence == "group":
        offsets = [TopicPartition(f"{harness.prefix}.train", partition, 2) for partition in range(6)]
        group = {"group.id": f"{harness.prefix}.ingest.{OTHER_UUID}"}
        with closing(Consumer(harness.client_config | group)) as consumer:
            consumer.commit(offsets=offsets, asynchronous=False)
    else:
        harness.produce("events", {"id": "1", "type": "session.activated"})
        harness.wait_for_messages("events", 1)
    harness.send_batch("unhandled", count=6)
    with harness.create_daemon(roles=INGEST) as daemon:
        wait_for_sample_counts(harness, daemon, unhandled=6)
        assert harness.wait_for_event("data.skipped")["count"] == 12


def test_a_registry_whose_record_has_expired_still_reads_its_backlog(harness):
    harness.create_topics()
    harness.send_batch("backlog")
    with harness.registry.write() as db:
        add_event(db, "test.published")
    (event,) = get_unpublished_events(harness.registry).values()
    harness.produce("events", event)
    harness.flush()
    with harness.create_daemon(roles=INGEST) as daemon:
        wait_for_sample_counts(harness, daemon, backlog=20)


@pytest.mark.parametrize("role", ["learn", "predict"])
def test_a_second_project_is_refused_even_if_the_broker_is_late(
    harness, stub_model, tmp_path, monkeypatch, role
):
    def fail_once(settings):
        monkeypatch.setattr(prefix_lease, "open_topic_admin", open_topic_admin)
        raise BrokerUnavailableError("No Kafka broker is reachable.")

    with harness.create_daemon(stub_model, ["learn"]) as owner:
        monkeypatch.setattr(prefix_lease, "open_topic_admin", fail_once)
        second = harness.create_daemon(stub_model, [role], home=tmp_path / "second", take_over=True)
        with (
            pytest.raises(PrefixConflictError, match=r"in use by .*/home/registry.db.*--topic-prefix"),
            second,
        ):
            pass
        assert owner.get_unready_reason() is None
    with open_topic_admin(owner.settings) as admin:
        assert list(admin.list_groups(f"{harness.prefix}.")) == [f"{harness.prefix}.registry"]


def test_a_copy_of_the_home_is_refused_while_the_original_runs(harness, stub_model, tmp_path):
    harness.registry.close()
    shutil.copytree(harness.home, tmp_path / "copy")
    with (
        harness.create_daemon(stub_model, ["learn"]),
        harness.create_daemon(stub_model, ["learn"]),
        pytest.raises(PrefixConflictError, match="in use by"),
    ):
        serve(harness.build_settings(home=tmp_path / "copy"), INGEST)


def test_a_stalled_owner_is_superseded_and_then_stops(harness, stub_model, tmp_path, monkeypatch):
    monkeypatch.setattr(prefix_lease, "OWNER_TIMEOUT_SECONDS", 0.5)
    stalled_homes = set()
    renew_claim = PrefixLease._renew_claim

    def renew_unless_stalled(lease, state, **options):
        if lease._settings.home not in stalled_homes:
            renew_claim(lease, state, **options)

    monkeypatch.setattr(PrefixLease, "_renew_claim", renew_unless_stalled)
    with harness.create_daemon(stub_model, ["learn"]) as first:
        stalled_homes.add(harness.home)
        with harness.create_daemon(stub_model, ["learn"], home=tmp_path / "second") as second:
            stalled_homes.clear()
            assert "has taken over" in harness.wait_until(first.get_unready_reason)
            assert isinstance(first.fatal_error, PrefixConflictError)
            assert second.get_unready_reason() is None


def test_a_daemon_that_makes_no_claim_is_detected_by_its_consumer_group(harness, monkeypatch):
    monkeypatch.setattr(prefix_lease, "OWNER_TIMEOUT_SECONDS", 0.3)
    harness.create_topics()
    group_id = f"{harness.prefix}.ingest.{OTHER_UUID}"
    with closing(Consumer(harness.client_config | {"group.id": group_id})) as consumer:
        consumer.subscribe([f"{harness.prefix}.train"])
        harness.wait_until(lambda: consumer.poll(0.05) or consumer.assignment())
        with pytest.raises(PrefixConflictError, match=group_id):
            serve(harness.build_settings(), INGEST)
