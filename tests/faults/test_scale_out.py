"""Two processes for each of the roles ingest, learn and predict, on one PostgreSQL database."""

import signal
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass

import pytest
from faults.daemon_processes import DaemonProcesses
from faults.fault_points import FaultPoints
from faults.polling import wait_until
from faults.traffic import PARTITION_COUNT, TrafficClient
from sqlalchemy import text

from sprompts.storage.batches.queries import list_batches
from sprompts.storage.registry import Registry
from sprompts.storage.sessions.queries import SessionSummary, list_sessions
from sprompts.storage.sessions.revisions import get_current_revision, roll_back_sessions
from sprompts.storage.status.snapshot import get_status

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks after torch has been imported")

LEARNER_NAMES = ("learn-1", "learn-2")
PREDICTOR_NAMES = ("predict-1", "predict-2")
DAEMON_NAMES = ("ingest-1", "ingest-2", *LEARNER_NAMES, *PREDICTOR_NAMES)
# What a learner logs when it finds that its lease has expired, or that its transaction was terminated.
INTERRUPTED_TRAINING_MESSAGES = ("another learner has claimed it", "will be retried")


@dataclass
class Deployment:
    """The six running daemons, and clients of their topics and registry."""

    daemons: DaemonProcesses
    fault_points: FaultPoints
    traffic: TrafficClient
    registry: Registry

    def train_domain(self, domain):
        """Send a batch, wait until `domain` has a session, and return its sessions."""
        self.traffic.send_batch(domain)
        self.traffic.flush()
        return self.wait_for_sessions(domain)

    def interrupt_training(self, domain, point, signal_number):
        """Send a batch, and return the name of the learner that has received `signal_number` at `point`."""
        self.fault_points.arm_point(point, signal_number)
        self.traffic.send_batch(domain)
        self.traffic.flush()
        return self.daemons.find_name(self.fault_points.wait_for_trigger(point))

    def list_sessions(self, domain) -> list[SessionSummary]:
        return [session for session in list_sessions(self.registry) if session.domain == domain]

    def wait_for_sessions(self, domain) -> list[SessionSummary]:
        return wait_until(lambda: self.list_sessions(domain), f"a session of {domain}")

    def wait_for_revision(self, revision):
        """Wait until both predictors have logged `revision`, and it serves every partition."""

        def is_revision_served():
            request_ids = [
                self.traffic.send_request("day", partition=index) for index in range(PARTITION_COUNT)
            ]
            wait_until(lambda: self.traffic.has_responses(request_ids), "a response on every partition")
            served_revisions = {
                self.traffic.responses[request_id][0]["revision"] for request_id in request_ids
            }
            if served_revisions != {revision}:
                return False
            return {self._read_logged_revision(name) for name in PREDICTOR_NAMES} == {revision}

        wait_until(is_revision_served, f"revision {revision} on every predictor")

    def _read_logged_revision(self, name):
        return int(self.daemons.read_logs(name).rpartition("Serving revision ")[2].split(".")[0])


@pytest.fixture(scope="module")
def deployment(tmp_path_factory, broker, create_postgres_database, tiny_clip):
    """A Deployment with one session, for the domain `day`."""
    directory = tmp_path_factory.mktemp("deployment")
    topic_prefix = f"t{uuid.uuid4().hex[:12]}"
    fault_points = FaultPoints(directory)
    traffic = TrafficClient(broker, topic_prefix)
    with create_postgres_database() as database_url, closing(traffic):
        settings = {
            "brokers": broker,
            "topic_prefix": topic_prefix,
            "backbone": tiny_clip,
            "lease_seconds": 3,
            "database_url": database_url,
            "home": directory,
        }
        with closing(DaemonProcesses(directory, settings, fault_points.install)) as daemons:
            # Each daemon is suspended once it has found the database empty, so that all migrate concurrently.
            for name in DAEMON_NAMES:
                fault_points.arm_point("before migration", signal.SIGSTOP)
                role = name.partition("-")[0]
                daemons.start_daemon(name, role, home=directory / name)
                daemons.wait_until_suspended(
                    daemons.find_name(fault_points.wait_for_trigger("before migration"))
                )
            for name in DAEMON_NAMES:
                daemons.send_signal(name, signal.SIGCONT)
            wait_until(
                lambda: (
                    all("Running" in daemons.read_logs(name) for name in DAEMON_NAMES)
                    and traffic.has_topics()
                ),
                "every daemon to start",
            )
            with Registry(database_url) as registry:
                running_deployment = Deployment(daemons, fault_points, traffic, registry)
                running_deployment.train_domain("day")
                yield running_deployment
            assert "Traceback" not in daemons.read_logs()
    traffic.delete_topics()


def test_concurrent_first_starts_create_one_registry(deployment):
    with deployment.registry.read() as db:
        assert db.scalars(text("SELECT uuid FROM registry")).all() == [deployment.registry.uuid]
    assert len(get_status(deployment.registry).daemons) == 6
    deployment.wait_for_revision(get_current_revision(deployment.registry).number)


def test_batch_of_a_killed_learner_is_trained_by_the_other(deployment):
    killed_learner = deployment.interrupt_training("fog", "training", signal.SIGKILL)
    [session] = deployment.wait_for_sessions("fog")
    [other_learner] = set(LEARNER_NAMES) - {killed_learner}
    expected_line = f"Session {session.id} (fog) is active"
    wait_until(lambda: expected_line in deployment.daemons.read_logs(other_learner), repr(expected_line))
    deployment.daemons.start_daemon(killed_learner)


@pytest.mark.parametrize(
    ("domain", "point"), [("dawn", "after training"), ("dusk", "activation, before commit")]
)
def test_suspended_learner_blocks_no_other_and_cannot_activate(deployment, domain, point):
    daemons = deployment.daemons
    suspended_learner = deployment.interrupt_training(domain, point, signal.SIGSTOP)
    log_offset = len(daemons.read_logs(suspended_learner))
    [session] = deployment.wait_for_sessions(domain)
    daemons.send_signal(suspended_learner, signal.SIGCONT)

    def has_logged_interruption():
        new_lines = daemons.read_logs(suspended_learner)[log_offset:]
        return any(message in new_lines for message in INTERRUPTED_TRAINING_MESSAGES)

    wait_until(has_logged_interruption, "the resumed learner to abandon its batch")
    assert deployment.list_sessions(domain) == [session]
    assert list_batches(deployment.registry) == []


def test_rollback_just_before_an_activation_reaches_every_predictor(deployment):
    [parent] = deployment.train_domain("rain")
    learner = deployment.interrupt_training("rain", "after training", signal.SIGSTOP)
    deployment.daemons.wait_until_suspended(learner)
    rollback_revision = roll_back_sessions(deployment.registry, parent.id).revision
    deployment.daemons.send_signal(learner, signal.SIGCONT)
    deployment.wait_for_revision(rollback_revision + 1)
    session_states = [(session.status, session.parent_id) for session in deployment.list_sessions("rain")]
    assert session_states == [("rolled_back", None), ("active", None)]


def test_rollback_during_an_activation_reaches_every_predictor(deployment):
    [parent] = deployment.train_domain("snow")
    learner = deployment.interrupt_training("snow", "activation, before commit", signal.SIGSTOP)
    deployment.daemons.wait_until_suspended(learner)
    with ThreadPoolExecutor(1) as pool:
        rollback_future = pool.submit(roll_back_sessions, deployment.registry, parent.id)
        deployment.daemons.send_signal(learner, signal.SIGCONT)
        rollback_future.result()
    wait_until(lambda: len(deployment.list_sessions("snow")) == 2, "the second session of snow")
    current_revision = get_current_revision(deployment.registry)
    deployment.wait_for_revision(current_revision.number)
    # Whichever transaction committed first, neither the parent nor a child of it remains active.
    for session in deployment.list_sessions("snow"):
        if parent.id in (session.id, session.parent_id):
            assert session.status == "rolled_back"
    assert parent.id not in current_revision.session_ids
