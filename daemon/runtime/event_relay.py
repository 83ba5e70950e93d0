"""Publishes the events in the registry's outbox to Kafka, at least once each."""

from collections.abc import Callable
from contextlib import closing

import orjson

from sprompts.daemon.kafka.admin import open_topic_admin
from sprompts.daemon.kafka.publisher import Publisher
from sprompts.daemon.runtime.worker import Worker
from sprompts.daemon.settings import Settings
from sprompts.storage.outbox import get_unpublished_events, mark_events_published
from sprompts.storage.registry import Registry


class EventRelay(Worker):
    """Drains the outbox at each `notify_work`, and once more when it is stopped.

    `refresh_revision` is called before events are sent, so that this process already serves any revision
    that they announce.
    """

    def __init__(self, settings: Settings, registry: Registry, refresh_revision: Callable[[], None]) -> None:
        super().__init__("events")
        self._settings = settings
        self._registry = registry
        self._refresh_revision = refresh_revision

    def run_until_stopped(self) -> None:
        with (
            open_topic_admin(self._settings) as admin,
            closing(Publisher(self._settings, self.stopping)) as publisher,
        ):
            admin.ensure_topics(admin.topics)
            for topic in admin.topics:
                admin.limit_segment_age(topic)
            self.ready.set()
            is_stopping = False
            while not is_stopping:
                self.wait_for_work()
                is_stopping = self.stopping.is_set()
                self._publish_events(publisher, admin.topics.events)

    def _publish_events(self, publisher: Publisher, topic: str) -> None:
        # A constant key selects one partition, which preserves the order of this registry's events.
        key = self._registry.uuid.encode()
        while events := get_unpublished_events(self._registry):
            self._refresh_revision()
            for event in events.values():
                publisher.send(topic, orjson.dumps(event), key)
            publisher.wait_for_acks()
            mark_events_published(self._registry, list(events))
