"""A private cluster of three Kafka nodes on loopback, each both a broker and a controller."""

import signal
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from confluent_kafka import ElectionType
from confluent_kafka.admin import AdminClient
from faults.polling import wait_until

from sprompts.daemon.local_broker.broker import run_local_broker
from sprompts.daemon.local_broker.ports import LOOPBACK_HOST, find_free_port

NODE_IDS = (1, 2, 3)
# The timeouts that detect a failed broker keep Kafka's defaults, unless `extra_properties` sets them.
PROPERTIES_TEMPLATE = """
node.id={node_id}
listeners=PLAINTEXT://{{address}},CONTROLLER://{controller}
controller.quorum.voters={voters}
default.replication.factor=3
min.insync.replicas=2
offsets.topic.replication.factor=3
offsets.topic.num.partitions=3
transaction.state.log.replication.factor=3
transaction.state.log.min.isr=2
transaction.state.log.num.partitions=3
num.network.threads=1
num.io.threads=2
"""


class KafkaCluster(ExitStack):
    """A context manager that runs the nodes, with their data under `directory`.

    Attributes:
        brokers: The bootstrap addresses, as the `brokers` setting.
    """

    def __init__(self, directory, extra_properties=""):
        super().__init__()
        self._directory = directory
        self._extra_properties = extra_properties
        self._cluster_id = uuid.uuid4()
        self._ports = {node_id: find_free_port() for node_id in NODE_IDS}
        self._controllers = {node_id: f"{LOOPBACK_HOST}:{find_free_port()}" for node_id in NODE_IDS}
        self._node_stacks = {node_id: ExitStack() for node_id in NODE_IDS}
        self._processes = {}
        self.brokers = ",".join(f"{LOOPBACK_HOST}:{port}" for port in self._ports.values())

    def __enter__(self):
        for node_id in NODE_IDS:
            self.callback(self.kill_node, node_id)
        try:
            # A node finishes starting only once the controllers have a quorum.
            with ThreadPoolExecutor(len(NODE_IDS)) as pool:
                list(pool.map(self.start_node, NODE_IDS))
        except BaseException:
            self.close()
            raise
        return self

    def start_node(self, node_id):
        voters = ",".join(f"{voter_id}@{address}" for voter_id, address in self._controllers.items())
        properties = PROPERTIES_TEMPLATE.format(
            node_id=node_id, controller=self._controllers[node_id], voters=voters
        )
        broker = run_local_broker(
            self._directory / f"kafka-{node_id}",
            self._ports[node_id],
            properties + self._extra_properties,
            cluster_id=self._cluster_id,
        )
        self._processes[node_id] = self._node_stacks[node_id].enter_context(broker).process

    def kill_node(self, node_id):
        if process := self._processes.pop(node_id, None):
            process.kill()
        self._node_stacks[node_id].close()

    def suspend_node(self, node_id):
        """Send SIGSTOP. The kernel still accepts connections and data for the node, but it never responds."""
        self._processes[node_id].send_signal(signal.SIGSTOP)

    def resume_node(self, node_id):
        self._processes[node_id].send_signal(signal.SIGCONT)

    def restore_leaders(self):
        """Wait until every replica is in sync, and each partition is led by its preferred replica again."""
        admin = AdminClient({"bootstrap.servers": self.brokers, "log_level": 0})

        def elect_leaders_and_check():
            admin.elect_leaders(ElectionType.PREFERRED).exception(60)
            return all(
                len(partition.isrs) == len(partition.replicas) and partition.leader == partition.replicas[0]
                for topic in admin.list_topics(timeout=60).topics.values()
                for partition in topic.partitions.values()
            )

        wait_until(elect_leaders_and_check, "every replica to be in sync")
