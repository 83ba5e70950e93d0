"""`segment.ms`, which bounds how long a message outlives its topic's retention."""

from confluent_kafka.admin import ConfigResource, NewTopic

from sprompts.daemon.kafka import topic_configs
from sprompts.daemon.kafka.admin import open_topic_admin

HOUR_MS = 3_600_000
KAFKA_DEFAULT_SEGMENT_MS = 168 * HOUR_MS


def get_config(harness, topic, name):
    resource = ConfigResource("topic", f"{harness.prefix}.{topic}")
    return int(harness.admin.describe_configs([resource])[resource].result(30)[name].value)


def test_segment_ms_is_set_unless_the_operator_has_configured_the_topic(harness):
    daemon_configs = {"max.message.bytes": 16 << 20, "retention.ms": 48 * HOUR_MS}
    existing_topics = {
        "train": daemon_configs,
        "requests": daemon_configs | {"segment.ms": 100 * HOUR_MS},
        "feedback": daemon_configs | {"retention.ms": -1},
        "events": {},
    }
    new_topics = [
        NewTopic(f"{harness.prefix}.{topic}", 6, config={name: str(value) for name, value in configs.items()})
        for topic, configs in existing_topics.items()
    ]
    for creation in harness.admin.create_topics(new_topics).values():
        creation.result(30)
    expected = {
        "train": 2 * HOUR_MS,
        "requests": 100 * HOUR_MS,
        "feedback": KAFKA_DEFAULT_SEGMENT_MS,
        "events": KAFKA_DEFAULT_SEGMENT_MS,
        "dead-letters": HOUR_MS,
    }
    with harness.create_daemon(roles=["ingest"], retention_hours=24):
        harness.wait_until(lambda: get_config(harness, "train", "segment.ms") != KAFKA_DEFAULT_SEGMENT_MS)
    assert {topic: get_config(harness, topic, "segment.ms") for topic in expected} == expected
    assert get_config(harness, "train", "retention.ms") == 48 * HOUR_MS


def test_a_topic_is_created_even_if_the_cluster_refuses_segment_ms(harness, monkeypatch, caplog):
    monkeypatch.setattr(topic_configs, "_compute_segment_ms", lambda retention_ms: 0)  # Kafka's minimum is 1.
    with open_topic_admin(harness.build_settings(retention_hours=2)) as admin:
        admin.ensure_topics([admin.topics.train])
        admin.limit_segment_age(admin.topics.train)
    assert get_config(harness, "train", "retention.ms") == 2 * HOUR_MS
    assert f"Cannot set segment.ms=0 on {harness.prefix}.train" in caplog.text
