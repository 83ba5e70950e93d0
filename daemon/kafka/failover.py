"""Keeps a kafka-python client working while one broker is unresponsive. It uses the library's internals.

A suspended or disconnected broker closes no socket, so the library waits for each request's timeout, long
after the cluster has elected other leaders. Shorter timeouts would fail large messages on slow networks.
Instead, a client whose request is overdue asks the other brokers whether the cluster has removed one.
"""

import random
import time
from contextlib import suppress
from typing import Any

from kafka.errors import KafkaConnectionError, KafkaError, NodeNotReadyError, UnknownBrokerIdError
from kafka.future import Future
from kafka.net.compat import KafkaNetClient
from kafka.net.manager import KafkaConnectionManager

CHECK_INTERVAL_SECONDS = 0.5
IDLE_CHECK_INTERVAL_SECONDS = 3
# Longer than a consumer with traffic lets a broker hold an empty fetch.
OVERDUE_SECONDS = 1.5
# A healthy broker's overdue response arrives when the failed broker is removed, so checks continue after it.
FOLLOW_UP_SECONDS = 2
COORDINATOR_RETRY_SECONDS = 0.05
_PROBE_PREFIX = "probe-"


class FailoverNetClient(KafkaNetClient):
    """Keeps a transactional request whose coordinator is unreachable."""

    def await_ready(self, node_id: Any, timeout_ms: int = 30_000) -> bool:
        """Return False on failure. If this raises, the producer drops its request and never completes it."""
        try:
            return bool(super().await_ready(node_id, timeout_ms))
        except KafkaConnectionError:
            # The producer looks up the coordinator again without any backoff.
            self._net.poll(timeout_ms=1000 * COORDINATOR_RETRY_SECONDS, future=Future())
            return False


class FailoverConnectionManager(KafkaConnectionManager):
    """Bootstraps from the first broker that responds, and fails the requests to a broker that has left.

    Attributes:
        fetch_wait_seconds: Extends `OVERDUE_SECONDS` while an idle consumer lets brokers hold its fetches.
    """

    def __init__(self, net: Any, **options: Any) -> None:
        super().__init__(net, **options)
        self.fetch_wait_seconds = 0.0
        self._known_broker_ids: set[int] = set()
        self._connect_times: dict[Any, float] = {}
        net.call_soon(self._watch_connections)

    def get_connection(self, node_id: Any, *args: Any, **options: Any) -> Any:
        """Raise the retriable `NodeNotReadyError` for a broker that the metadata lacks, and update that."""
        if node_id not in self._conns:
            self._connect_times[node_id] = time.monotonic()
            self._known_broker_ids.update(broker.node_id for broker in self.cluster.brokers())
            if self._has_left_cluster(node_id) and not self.connection_delay(node_id):
                self.update_backoff(node_id)  # This also makes a consumer look up its coordinator again.
                self.cluster.request_update()
        try:
            return super().get_connection(node_id, *args, **options)
        except UnknownBrokerIdError:
            self.cluster.request_update()
            raise NodeNotReadyError(node_id) from None

    async def _do_bootstrap(self, deadline: float) -> Any:
        # The base class gives all of its time to one random address.
        if len(self.cluster.bootstrap_brokers()) > 1 and (broker := await self._connect_to_first(deadline)):
            self.cluster._bootstrap_brokers = {broker.node_id: broker}
        return await super()._do_bootstrap(deadline)

    async def _connect_to_first(self, deadline: float) -> Any:
        """Connect to all bootstrap brokers, and keep and return the first to respond. None if all fail."""
        brokers = self.cluster.bootstrap_brokers()
        first_broker = Future()
        pending_ids = {broker.node_id for broker in brokers}

        def record_result(broker: Any, result: object) -> None:
            pending_ids.discard(broker.node_id)
            is_connected = not isinstance(result, BaseException)
            if not first_broker.is_done and (is_connected or not pending_ids):
                first_broker.success(broker if is_connected else None)

        for broker in brokers:
            connection = self.get_connection(
                broker.node_id,
                timeout_ms=1000 * (deadline - time.monotonic()),
                pop_on_close=False,
                refresh_metadata_on_err=False,
                reset_backoff_on_connect=False,
            )
            connection.init_future.add_both(record_result, broker)
        selected_broker = await first_broker
        for broker in brokers:
            if broker is not selected_broker:
                self._conns.pop(broker.node_id).close()
        return selected_broker

    async def _watch_connections(self) -> None:
        check_until = 0.0
        while not self.closed:
            seconds_until_overdue = 0 if time.monotonic() < check_until else self._get_seconds_until_overdue()
            await self._net.sleep(max(CHECK_INTERVAL_SECONDS, seconds_until_overdue))
            if self.bootstrapped and self._get_seconds_until_overdue() < 0:
                check_until = time.monotonic() + FOLLOW_UP_SECONDS
            if time.monotonic() < check_until and not self.closed:
                self._close_removed_brokers()
                self._request_metadata()

    def _get_seconds_until_overdue(self) -> float:
        """Return how soon a connection can have waited too long to open or for a response."""
        now = time.monotonic()
        start_times = []
        for node_id, connection in self._conns.items():
            if connection.initializing:
                start_times.append(self._connect_times[node_id])
            elif connection.in_flight_requests:
                _, _, start_time, *_ = connection.in_flight_requests[0]
                start_times.append(start_time)
        if not start_times:
            return IDLE_CHECK_INTERVAL_SECONDS
        return min(start_times) + OVERDUE_SECONDS + self.fetch_wait_seconds - now

    def _request_metadata(self) -> None:
        """Update the metadata over a dedicated connection, since a broker serves each connection in order."""
        probes = {f"{_PROBE_PREFIX}{broker.node_id}": broker for broker in self.cluster.brokers()}
        open_probes = {probe_id: self._conns[probe_id] for probe_id in probes if probe_id in self._conns}
        idle_ids = [
            probe_id
            for probe_id, connection in open_probes.items()
            if connection.connected and not connection.in_flight_requests
        ]
        candidate_ids = idle_ids or list(probes.keys() - open_probes.keys())
        if not candidate_ids:
            return
        probe_id = random.choice(candidate_ids)
        broker = probes[probe_id]
        # This is the library's table for further connections to a broker.
        self.cluster._coordinator_brokers[probe_id] = type(broker)(probe_id, broker.host, broker.port, None)
        with suppress(KafkaError):
            self.send(self.cluster.metadata_request(), probe_id).add_callback(self._apply_metadata)

    def _apply_metadata(self, response: Any) -> None:
        self.cluster.update_metadata(response)
        self._net.call_soon(self._close_removed_brokers)

    def _close_removed_brokers(self) -> None:
        """Close the connections to brokers that have left the cluster, which retries their requests."""
        for node_id, connection in list(self._conns.items()):
            if self._has_left_cluster(node_id):
                connection.close(KafkaConnectionError(f"the broker of {node_id} has left the cluster"))

    def _has_left_cluster(self, node_id: Any) -> bool:
        """Return whether the broker of the connection `node_id` was in earlier metadata, but no longer is."""
        if node_id is None or self.cluster.is_bootstrap(node_id):
            return False
        # A further connection to a broker has an id such as "coordinator-2".
        broker_id = int(node_id.rpartition("-")[2]) if isinstance(node_id, str) else node_id
        current_ids = {broker.node_id for broker in self.cluster.brokers()}
        return broker_id in self._known_broker_ids and broker_id not in current_ids
