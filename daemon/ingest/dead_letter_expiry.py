"""Deletes the rows of dead letters that Kafka no longer retains, since those cannot be replayed."""

import logging
import time
from contextlib import closing, suppress

from sprompts.daemon.kafka.admin import open_topic_admin
from sprompts.daemon.kafka.consumer import TopicConsumer
from sprompts.daemon.runtime.worker import Worker
from sprompts.daemon.settings import Settings
from sprompts.errors import InvalidMessageError
from sprompts.protocol.dead_letter import parse_dead_letter
from sprompts.protocol.topics import Topics
from sprompts.storage.batches.dead_letters import expire_dead_letters, get_replay_state
from sprompts.storage.offsets import get_read_progress
from sprompts.storage.registry import Registry

logger = logging.getLogger(__name__)

CHECK_INTERVAL_SECONDS = 600
CATCH_UP_POLL_SECONDS = 1


class DeadLetterExpiryWorker(Worker):
    """Compares the registry's pending dead letters with the topic every `CHECK_INTERVAL_SECONDS`."""

    def __init__(self, settings: Settings, registry: Registry) -> None:
        super().__init__("expiry of dead letters")
        self._settings = settings
        self._registry = registry
        self._topics = Topics.from_prefix(settings.topic_prefix)
        self._deleted_count_at_last_scan = 0

    def run_until_stopped(self) -> None:
        self.ready.set()
        while not self.stopping.wait(CHECK_INTERVAL_SECONDS):
            expired_ids = self._find_expired_ids()
            scan_time = time.monotonic()
            # Ingest ignores a replay whose dead letter has no row, so it must first read any replay that
            # was sent just before the dead letter expired.
            while expired_ids and not self._has_ingest_caught_up(scan_time):
                if self.stopping.wait(CATCH_UP_POLL_SECONDS):
                    return
            if expired_count := expire_dead_letters(self._registry, expired_ids):
                logger.info("%d dead letter(s) of training messages expired without a replay.", expired_count)

    def _find_expired_ids(self) -> list[str]:
        """Return the ids of pending dead letters that are not on the topic; none if the scan is skipped."""
        # Read these before the scan: a dead letter is always published before its row is written.
        unmatched_ids = set(get_replay_state(self._registry, self._topics.train).pending_ids)
        if not unmatched_ids:
            return []
        with open_topic_admin(self._settings) as admin:
            topic_info = admin.get_topic_info(self._topics.dead_letters)
            deleted_count = sum(admin.get_beginning_offsets(topic_info))
            end_offsets = admin.get_end_offsets(topic_info)
            retained_count = sum(end_offsets) - deleted_count
            # A scan reads every retained message, so wait until Kafka has deleted half that many.
            if 2 * abs(deleted_count - self._deleted_count_at_last_scan) < retained_count:
                return []
            with closing(TopicConsumer(self._settings)) as consumer:
                # A scan stops at an open transaction of the predict role, and would miss later dead letters.
                stable_offsets = consumer.get_stable_end_offsets(topic_info)
                if any(stable < end for stable, end in zip(stable_offsets, end_offsets, strict=True)):
                    return []
                for record in consumer.scan_topic(admin, topic_info.name):
                    if self.stopping.is_set():
                        return []
                    with suppress(InvalidMessageError):
                        unmatched_ids.discard(parse_dead_letter(record.value).id)
        self._deleted_count_at_last_scan = deleted_count
        return list(unmatched_ids)

    def _has_ingest_caught_up(self, monotonic_time: float) -> bool:
        """Return whether ingest has read every training message that was sent before `monotonic_time`."""
        with self._registry.read() as db:
            caught_up = get_read_progress(db, self._topics.train).caught_up
        # Converted at each call, so that a clock set back does not prolong the wait.
        timestamp = time.time() - (time.monotonic() - monotonic_time)
        return caught_up is not None and caught_up.end > timestamp
