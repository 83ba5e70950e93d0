"""The invariants that must hold after a fault injection run."""

import base64
from collections import Counter

from faults.fault_points import CRASHING_DOMAIN, OUT_OF_MEMORY_DOMAIN
from faults.traffic import BATCH_SIZE, UNNAMED_BATCH_DOMAIN, TrafficClient, find_sample_ids
from sqlalchemy import func, select

from sprompts.storage import schema
from sprompts.storage.batches.queries import list_batches
from sprompts.storage.batches.samples import StoredSamples
from sprompts.storage.outbox import get_unpublished_events
from sprompts.storage.sessions.history import list_history
from sprompts.storage.sessions.pruning import DEFAULT_ROLLBACK_DEPTH
from sprompts.storage.sessions.queries import SessionInfo, get_session, list_sessions, load_sessions

INCOMPLETE_DOMAIN = "incomplete"
"""The domain of a batch whose marker is never sent."""
EXPECTED_UNLEARNED_BATCHES = sorted(
    [(CRASHING_DOMAIN, "failed"), (OUT_OF_MEMORY_DOMAIN, "failed"), (INCOMPLETE_DOMAIN, "open")]
)
LEASE_EXPIRED_REASON = "lease expired 3 times"


def is_quiescent(registry, traffic: TrafficClient):
    """Return whether all samples are ingested, all valid batches learned and erased, and all events sent."""
    batches = list_batches(registry, include_finished=True)
    unlearned_batches = sorted((batch.domain, batch.status) for batch in batches if batch.status != "learned")
    ingested_count = sum(batch.sample_count + batch.refused_count for batch in batches)
    return (
        unlearned_batches == EXPECTED_UNLEARNED_BATCHES
        and ingested_count >= len(traffic.sample_domains)
        and not any(batch.byte_count for batch in batches if batch.status == "learned")
        and not get_unpublished_events(registry)
    )


def check_invariants(registry, traffic: TrafficClient, home, *, exactly_once):
    """Assert that every sample and request is accounted for, and return the counts by name."""
    sessions = [get_session(registry, summary.id) for summary in list_sessions(registry)]
    _check_sessions(registry, traffic, sessions)

    learned_ids = [sample_id for session in sessions for sample_id in session.details["sample_ids"]]
    buffered_ids = [
        sample_id
        for batch in list_batches(registry)
        for sample in StoredSamples(registry, batch.id)
        for sample_id in find_sample_ids(sample.image)
    ]
    dead_letter_ids = [
        sample_id
        for (topic, _, _), dead_letter in traffic.dead_letters.items()
        if topic == traffic.topics.train
        for sample_id in find_sample_ids(base64.b64decode(dead_letter["original"]["value"]))
    ]
    occurrences = Counter([*learned_ids, *buffered_ids, *dead_letter_ids])
    wrong_counts = {
        sample_id: occurrences[sample_id]
        for sample_id in traffic.sample_domains
        if occurrences[sample_id] != 1
    }
    assert not wrong_counts, f"samples were lost or duplicated (count by id): {wrong_counts}"

    _check_erasure(registry, home, learned_ids, buffered_ids)
    _check_responses(traffic)
    duplicate_count = sum(len(responses) - 1 for responses in traffic.responses.values())
    assert not (exactly_once and duplicate_count), f"{duplicate_count} responses were duplicated"
    return {
        "samples": len(traffic.sample_domains),
        "sessions": len(sessions),
        "learned samples": len(learned_ids),
        "buffered samples": len(buffered_ids),
        "dead letters": len(dead_letter_ids),
        "requests": len(traffic.request_validity),
        "duplicate responses": duplicate_count,
    }


def _check_sessions(registry, traffic: TrafficClient, sessions: list[SessionInfo]):
    """Assert that each session has exactly one batch, revision and event, and the right parent.

    Those within the rollback depth must load, and each pruned one must have one history entry.
    """
    session_ids = [session.id for session in sessions]
    pruned_ids = [session.id for session in sessions if session.is_pruned]
    retained_ids = set(session_ids) - set(pruned_ids)
    assert load_sessions(registry, retained_ids).keys() == retained_ids
    for domain in {session.domain for session in sessions}:
        domain_ids = [session.id for session in sessions if session.domain == domain]
        assert retained_ids.issuperset(domain_ids[-1 - DEFAULT_ROLLBACK_DEPTH :])
    batches = list_batches(registry, include_finished=True)
    assert Counter(batch.session_id for batch in batches if batch.status == "learned") == Counter(session_ids)
    history = list_history(registry)
    assert sorted(entry.session_id for entry in history if entry.action == "prune") == pruned_ids
    history = [entry for entry in history if entry.action != "prune"]
    assert [(entry.revision, entry.session_id) for entry in history] == list(enumerate(session_ids, start=1))
    assert sorted(event["session"] for event in traffic.read_events("session.activated")) == session_ids
    assert not traffic.read_events("data.lost")

    latest_ids_by_domain: dict[str, int] = {}
    for session in sessions:
        sample_domains = {traffic.sample_domains[sample_id] for sample_id in session.details["sample_ids"]}
        assert sample_domains == {session.domain}
        # After a broker restart, unnamed batches can arrive in an order that hides their boundaries.
        assert session.sample_count == BATCH_SIZE or session.domain == UNNAMED_BATCH_DOMAIN
        assert session.parent_id == latest_ids_by_domain.get(session.domain)
        latest_ids_by_domain[session.domain] = session.id
    active_ids = [session.id for session in sessions if session.status == "active"]
    assert active_ids == sorted(latest_ids_by_domain.values()) == list(history[-1].active_ids)

    failure_reasons = {event["domain"]: event["reason"] for event in traffic.read_events("session.failed")}
    assert LEASE_EXPIRED_REASON in failure_reasons[CRASHING_DOMAIN]
    out_of_memory_reason = failure_reasons[OUT_OF_MEMORY_DOMAIN]
    assert "out of memory" in out_of_memory_reason or LEASE_EXPIRED_REASON in out_of_memory_reason


def _check_erasure(registry, home, learned_ids, buffered_ids):
    """Assert that no image of a learned sample remains in the database or in any file under `home`."""
    with registry.read() as db:
        assert db.scalar(select(func.count(schema.samples.c.image))) == len(buffered_ids)
    files = [path for path in home.rglob("*") if path.is_file()]
    ids_on_disk = {sample_id for path in files for sample_id in find_sample_ids(path.read_bytes())}
    assert ids_on_disk.isdisjoint(learned_ids)
    # SQLite keeps the buffered samples under `home`, which shows that this search can find a sample.
    assert bool(ids_on_disk) == registry.is_sqlite


def _check_responses(traffic: TrafficClient):
    """Assert that each valid request has a prediction, and each invalid one an error and a dead letter."""
    assert traffic.responses.keys() == traffic.request_validity.keys()
    for request_id, is_valid in traffic.request_validity.items():
        responses = traffic.responses[request_id]
        assert all(("label" in response) == is_valid for response in responses), responses
    dead_letter_count = sum(topic == traffic.topics.requests for topic, _, _ in traffic.dead_letters)
    assert dead_letter_count == sum(not is_valid for is_valid in traffic.request_validity.values())
