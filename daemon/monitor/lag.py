"""Measures the consumer lag of each role in a separate thread, so that a blocked role still shows its lag."""

import logging
import time
from collections import defaultdict, deque
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from sprompts.daemon.kafka.admin import TopicAdmin, open_topic_admin
from sprompts.daemon.kafka.group_consumer import get_predict_group_id
from sprompts.daemon.runtime.process_metrics import ProcessMetrics
from sprompts.daemon.runtime.worker import Worker
from sprompts.daemon.settings import Settings
from sprompts.errors import SpromptsError
from sprompts.protocol.topic_info import TopicInfo
from sprompts.storage.heartbeats import Lag
from sprompts.storage.offsets import get_read_progress
from sprompts.storage.registry import Registry, StorageError

logger = logging.getLogger(__name__)

MEASURE_INTERVAL_SECONDS = 2
# While there is no lag, only the end offsets are checked, and at the longer interval. A full measurement
# still follows after MAX_IDLE_CHECK_COUNT checks, since a reset of the committed offsets also causes lag.
IDLE_CHECK_INTERVAL_SECONDS = 5
MAX_IDLE_CHECK_COUNT = 12
CHECKPOINT_SPACING_DIVISOR = 50
TOPIC_SUFFIXES_BY_ROLE = {"predict": ("requests",), "ingest": ("train", "predictions", "feedback")}


class _Checkpoint(NamedTuple):
    time: float
    end_offsets: Sequence[int]


class LagEstimator:
    """Estimates how long a topic's oldest unprocessed message has waited, from its earlier end offsets.

    >>> estimator = LagEstimator()
    >>> estimator.measure_lag(0, next_offsets=[0], end_offsets=[5])
    Lag(message_count=5, wait_seconds=0)
    >>> estimator.measure_lag(4, next_offsets=[3], end_offsets=[9])
    Lag(message_count=6, wait_seconds=4)
    >>> estimator.measure_lag(6, next_offsets=[5], end_offsets=[9])
    Lag(message_count=4, wait_seconds=2)
    >>> estimator.measure_lag(8, next_offsets=[9], end_offsets=[9])
    Lag(message_count=0, wait_seconds=0)
    """

    def __init__(self) -> None:
        self._checkpoints: deque[_Checkpoint] = deque()

    def measure_lag(self, now: float, next_offsets: Sequence[int], end_offsets: Sequence[int]) -> Lag:
        """Return the lag at the time `now`. Both sequences have one offset for each partition."""
        checkpoints = self._checkpoints
        while checkpoints and not _count_unprocessed(next_offsets, checkpoints[0].end_offsets):
            checkpoints.popleft()
        wait_seconds = now - checkpoints[0].time if checkpoints else 0
        # The spacing grows with the wait, so that a stall of weeks needs only hundreds of checkpoints.
        if not checkpoints or now - checkpoints[-1].time >= wait_seconds / CHECKPOINT_SPACING_DIVISOR:
            checkpoints.append(_Checkpoint(now, end_offsets))
        return Lag(_count_unprocessed(next_offsets, end_offsets), wait_seconds)


class LagMonitor(Worker):
    """Keeps `metrics.lag_by_topic` current for the topics of `roles`. The lag is that of all daemons."""

    def __init__(
        self, settings: Settings, registry: Registry, roles: Collection[str], metrics: ProcessMetrics
    ) -> None:
        super().__init__("lag")
        self._settings = settings
        self._registry = registry
        self._metrics = metrics
        self._topic_suffixes = [suffix for role in roles for suffix in TOPIC_SUFFIXES_BY_ROLE.get(role, ())]
        self._estimators: defaultdict[TopicInfo, LagEstimator] = defaultdict(LagEstimator)

    def run_until_stopped(self) -> None:
        # The initial wait gives the roles time to create the topics.
        if not self._topic_suffixes or self.stopping.wait(MEASURE_INTERVAL_SECONDS):
            return
        try:
            with open_topic_admin(self._settings) as admin:
                self._measure_until_stopped(admin)
        except SpromptsError as error:
            # Only at debug level, because the roles report the same outage.
            logger.debug("Cannot measure the lag: %s", error)
        finally:
            self._metrics.lag_by_topic = {}

    def _measure_until_stopped(self, admin: TopicAdmin) -> None:
        topics = [getattr(admin.topics, suffix) for suffix in self._topic_suffixes]
        previous_sums = None
        while not self.stopping.is_set():
            offset_sums = admin.get_end_offset_sums(topics)
            lags = {suffix: self._measure_topic(admin, suffix) for suffix in self._topic_suffixes}
            self._metrics.lag_by_topic = {suffix: lag for suffix, lag in lags.items() if lag is not None}
            has_lag = any(lag is None or lag.message_count for lag in lags.values())
            if has_lag or offset_sums != previous_sums:
                self.stopping.wait(MEASURE_INTERVAL_SECONDS)
            else:
                self._wait_for_new_messages(admin, topics, offset_sums)
            previous_sums = offset_sums

    def _wait_for_new_messages(
        self, admin: TopicAdmin, topics: Sequence[str], offset_sums: Mapping[str, int]
    ) -> None:
        for _ in range(MAX_IDLE_CHECK_COUNT):
            if self.stopping.wait(IDLE_CHECK_INTERVAL_SECONDS):
                return
            if admin.get_end_offset_sums(topics) != offset_sums:
                return

    def _measure_topic(self, admin: TopicAdmin, topic_suffix: str) -> Lag | None:
        """Return None if a partition has no leader, or the offsets are in a registry that cannot be read."""
        topic = admin.get_topic_info(getattr(admin.topics, topic_suffix))
        beginning_offsets = admin.get_available_beginning_offsets(topic)
        end_offsets = admin.get_available_end_offsets(topic)
        if min(len(beginning_offsets), len(end_offsets)) < topic.partition_count:
            return None
        committed_offsets: Mapping[int, int] | None
        if topic_suffix == "requests":
            committed_offsets = admin.get_committed_offsets(topic, get_predict_group_id(self._settings))
        else:
            committed_offsets = self._load_stored_offsets(topic)
        if committed_offsets is None:
            return None
        next_offsets = [
            max(beginning_offset, committed_offsets.get(partition, 0))
            for partition, beginning_offset in beginning_offsets.items()
        ]
        return self._estimators[topic].measure_lag(time.monotonic(), next_offsets, [*end_offsets.values()])

    def _load_stored_offsets(self, topic: TopicInfo) -> Mapping[int, int] | None:
        try:
            with self._registry.read() as db:
                progress = get_read_progress(db, topic.name)
        except StorageError:
            return None
        # Another id means that the topic was recreated, and none of it has been consumed.
        return progress.next_offsets if progress.topic_id == topic.id else {}


def _count_unprocessed(next_offsets: Sequence[int], end_offsets: Sequence[int]) -> int:
    return sum(
        max(0, end_offset - next_offset)
        for next_offset, end_offset in zip(next_offsets, end_offsets, strict=True)
    )
