import itertools
from collections import Counter

import pytest

from sprompts.core.identity import ModelIdentity
from sprompts.core.session import Session
from sprompts.core.session_details import SessionDetails
from sprompts.protocol.topic_info import TopicInfo
from sprompts.protocol.training import Marker, TrainingSample
from sprompts.storage.batches.buffer import store_records
from sprompts.storage.batches.completion import complete_due_batches
from sprompts.storage.batches.completion_rules import CompletionRules
from sprompts.storage.batches.queries import list_batches
from sprompts.storage.batches.records import IngestRecord
from sprompts.storage.offsets import register_topic
from sprompts.storage.registry import Registry
from sprompts.storage.sessions.queries import load_parent
from sprompts.storage.sessions.revisions import activate_session


@pytest.fixture
def registry(database_url):
    with Registry(database_url) as registry:
        yield registry


@pytest.fixture
def identity():
    return ModelIdentity(method="one-pass", backbone="tiny", weights_digest="abc", preprocessing="squash")


@pytest.fixture
def make_session():
    def create_session(domain):
        return Session(
            domain=domain,
            classes=("a", "b"),
            sample_count=40,
            details=SessionDetails(total_sample_count=40),
            tensors=f"tensors of {domain}".encode(),
            statistics=b"statistics",
        )

    return create_session


@pytest.fixture
def add_active_session(registry, make_session, identity):
    """Activates a new session and returns its id. Unless `fresh`, the domain's active one is its parent."""

    def add_session(domain, fresh=False):
        parent = None if fresh else load_parent(registry, domain)
        with registry.write() as db:
            return activate_session(
                db, make_session(domain), identity, parent_id=parent and parent.id, fresh=fresh
            )

    return add_session


class FakeIngest:
    """Simulates the ingest role on a topic with two partitions. Each message is timestamped 1 s later."""

    def __init__(self, registry):
        self.registry = registry
        self.topic = TopicInfo(name="train", id="original id", partition_count=2)
        self.end_offsets = Counter()
        self._clock = itertools.count(1)
        register_topic(registry, self.topic)

    def produce_records(self, messages, partition=0):
        """Append `messages` to the topic and return their records, without storing them."""
        first_offset = self.end_offsets[partition]
        self.end_offsets[partition] += len(messages)
        return [
            IngestRecord(partition, offset, next(self._clock), message)
            for offset, message in enumerate(messages, first_offset)
        ]

    def store_records(self, records, limits=None):
        next_offsets = {record.partition: record.offset + 1 for record in records}
        end_offsets = [self.end_offsets[0], self.end_offsets[1]]
        return store_records(self.registry, self.topic, records, next_offsets, end_offsets, limits)

    def send_messages(self, *messages, partition=0):
        """Append `messages` to the topic and store them."""
        self.store_records(self.produce_records(messages, partition))

    def run_completion(self, **rules):
        """Complete the batches that are due under `rules`, and return the unfinished batches."""
        complete_due_batches(self.registry, self.topic.name, CompletionRules(**rules))
        return list_batches(self.registry)

    def add_complete_batch(self, domain, **marker_fields):
        """Send 20 samples and a marker, and return the id of their batch."""
        self.send_messages(*self.create_samples(20, domain), Marker(domain, **marker_fields))
        return self.run_completion()[-1].id

    @staticmethod
    def create_samples(count, domain="night", batch=None, first_id=0):
        return [
            TrainingSample(domain, "ab"[number % 2], f"pixels of {number};".encode() * 50, str(number), batch)
            for number in range(first_id, first_id + count)
        ]


@pytest.fixture
def ingest(registry):
    return FakeIngest(registry)
