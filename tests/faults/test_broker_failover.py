"""One short run on three brokers. `benchmarks/fault_storm.py --brokers 3` measures the pauses."""

import logging
import runpy
import sys
from contextlib import closing
from pathlib import Path

import pytest
from confluent_kafka.admin import AdminClient, NewTopic
from faults.broker_failover import CLIENT_CONFIG
from faults.kafka_cluster import KafkaCluster
from faults.polling import wait_until
from faults.traffic import BATCH_SIZE, PARTITION_COUNT, TrafficClient

from sprompts.daemon.kafka.admin import open_topic_admin
from sprompts.daemon.serve import Daemon
from sprompts.daemon.settings import Settings
from sprompts.storage.batches.queries import list_batches
from sprompts.storage.sessions.queries import list_sessions

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="suspends a process group")

FAILING_NODE_ID = 3
# Shorter than the defaults, only so that the cluster removes the suspended broker sooner.
BROKER_PROPERTIES = "broker.session.timeout.ms=4000\nbroker.heartbeat.interval.ms=500\n"


@pytest.mark.timeout(600)
def test_no_role_fails_while_a_broker_is_suspended_and_a_partition_has_no_leader(tmp_path, caplog):
    model = runpy.run_path(Path(__file__).parents[1] / "daemon" / "conftest.py")["StubModel"]()
    with (
        KafkaCluster(tmp_path, BROKER_PROPERTIES) as cluster,
        closing(TrafficClient(cluster.brokers, "sprompts", CLIENT_CONFIG)) as traffic,
    ):
        # The failing broker has the only replica of the training topic's last partition.
        replicas = [[1 + partition % 2] for partition in range(PARTITION_COUNT - 1)] + [[FAILING_NODE_ID]]
        config = {"min.insync.replicas": "1"}
        admin = AdminClient({"bootstrap.servers": cluster.brokers, "log_level": 0})
        topic = NewTopic(traffic.topics.train, PARTITION_COUNT, replica_assignment=replicas, config=config)
        admin.create_topics([topic])[topic.topic].result(60)
        settings = Settings(home=tmp_path / "home", brokers=cluster.brokers, http="off")

        with Daemon(settings, model=model) as daemon:
            traffic.send_batch("night")
            wait_until(lambda: model.is_ready, "the first session")
            cluster.suspend_node(FAILING_NODE_ID)
            request_ids = [traffic.send_request("night") for _ in range(2 * PARTITION_COUNT)]
            traffic.send_batch("dusk", send_marker=False)
            for _ in range(10):  # Each client would pick the suspended broker with a probability of 1/3.
                with open_topic_admin(settings):
                    pass
            wait_until(lambda: traffic.has_responses(request_ids), "responses without the broker")
            wait_until(lambda: list_batches(daemon.registry), "ingest to read the other partitions")

            traffic.send_batch("dawn")
            wait_until(lambda: "has no leader" in caplog.text, "ingest to reach the marker")
            cluster.resume_node(FAILING_NODE_ID)
            wait_until(lambda: len(list_sessions(daemon.registry)) == 2, "the second session")
            assert [session.sample_count for session in list_sessions(daemon.registry)] == [BATCH_SIZE] * 2
    assert [record.message for record in caplog.records if record.levelno >= logging.ERROR] == []
