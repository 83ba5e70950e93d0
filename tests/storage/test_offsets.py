"""The interval during which a consumer was caught up."""

from sprompts.protocol.topic_info import TopicInfo
from sprompts.storage.offsets import get_read_progress, record_caught_up, register_topic


def test_a_clock_set_back_starts_a_new_caught_up_interval(registry):
    topic = TopicInfo("clock.train", "topic-id", partition_count=1)
    register_topic(registry, topic)
    with registry.write() as db:
        for timestamp in (5_000, 5_010, 1_000, 1_005):
            record_caught_up(db, topic, [0], timestamp, resumed=False)
        assert get_read_progress(db, topic.name).caught_up == (1_000, 1_005)
