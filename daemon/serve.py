"""The daemon: runs the ingest, learn and predict roles as threads of one process that share one model.

With `device = auto`, each further GPU gets a child process with the predict role.
"""

import logging
import os
import signal
import time
import uuid
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Self

from sprompts.daemon.ingest.batch_completer import BatchCompleter
from sprompts.daemon.ingest.dead_letter_expiry import DeadLetterExpiryWorker
from sprompts.daemon.ingest.worker import IngestWorker
from sprompts.daemon.learn.worker import LearnWorker
from sprompts.daemon.models.loader import open_model, preload_for_training
from sprompts.daemon.models.revision_watcher import RevisionWatcher
from sprompts.daemon.monitor.lag import LagMonitor
from sprompts.daemon.monitor.workers import AccuracyMonitor, FeedbackMonitor, PredictionMonitor
from sprompts.daemon.predict.device_process import ChildDevice, DeviceProcessWorker, list_further_gpus
from sprompts.daemon.predict.worker import PredictWorker
from sprompts.daemon.runtime.event_relay import EventRelay
from sprompts.daemon.runtime.loading import LOADING_MESSAGE
from sprompts.daemon.runtime.prefix_lease import PrefixLease
from sprompts.daemon.runtime.process_metrics import ProcessMetrics
from sprompts.daemon.runtime.registry_poller import RegistryPoller, Trigger
from sprompts.daemon.runtime.scheduler import PeriodicJob, Schedule, start_scheduler
from sprompts.daemon.runtime.worker import Worker
from sprompts.daemon.settings import Settings
from sprompts.errors import SpromptsError
from sprompts.protocol.topics import Topics
from sprompts.storage.batches.samples import erase_finished_batches
from sprompts.storage.heartbeats import (
    HEARTBEAT_INTERVAL_SECONDS,
    Heartbeat,
    delete_heartbeat,
    write_heartbeat,
)
from sprompts.storage.pending_work import PendingWork
from sprompts.storage.registry import Registry
from sprompts.storage.sessions.identity import bind_identity
from sprompts.storage.sessions.pruning import store_rollback_depth

if TYPE_CHECKING:
    from sprompts.daemon.http.server import HttpServer
    from sprompts.model import Model

logger = logging.getLogger(__name__)

ROLES = ("ingest", "learn", "predict")
STOP_TIMEOUT_SECONDS = 20
FATAL_ERROR_POLL_INTERVAL_SECONDS = 0.2
MAX_LEASE_RENEWAL_INTERVAL_SECONDS = 2
SAMPLE_ERASURE_INTERVAL_SECONDS = 10
TRIGGERED_JOB_INTERVAL_SECONDS = 20
"""The interval of the jobs that the registry poller starts as soon as they have work."""


def serve(settings: Settings, roles: Collection[str] = ROLES) -> None:
    """Run a daemon until SIGTERM or SIGINT. Must be called from the main thread.

    Raises:
        SpromptsError: The daemon cannot start, or has had a fatal error.
    """
    daemon = Daemon(settings, roles)
    stop_signals = (signal.SIGTERM, signal.SIGINT)
    # Raising KeyboardInterrupt also ends a download of weights, during which a flag would not be checked.
    previous_handlers = {
        stop_signal: signal.signal(stop_signal, signal.default_int_handler) for stop_signal in stop_signals
    }
    try:
        with suppress(KeyboardInterrupt):
            daemon.start()
            while True:
                daemon.raise_fatal_error()
                time.sleep(FATAL_ERROR_POLL_INTERVAL_SECONDS)
        logger.info("Stopping.")
    finally:
        for stop_signal in stop_signals:
            signal.signal(stop_signal, signal.SIG_DFL)  # A second signal terminates the process at once.
        daemon.stop()
        for stop_signal, handler in previous_handlers.items():
            signal.signal(stop_signal, handler)


class Daemon:
    """Runs `roles` in this process. As a context manager, it is ready inside the block and stops after it.

    Args:
        settings: The daemon's configuration.
        roles: A subset of `ROLES`. If empty, all roles run.
        model: An already loaded model to use, and the only one. The daemon replaces its active sessions.

    Attributes:
        fatal_error: The first error passed to `report_fatal_error`, or None.
        http_address: The `host:port` of the HTTP server once started, or None if it is off.
        registry: The open registry, from `start` until `stop`.
    """

    registry: Registry

    def __init__(
        self, settings: Settings, roles: Collection[str] = ROLES, *, model: Model | None = None
    ) -> None:
        if unknown_roles := set(roles) - set(ROLES):
            raise SpromptsError(f"There is no role {min(unknown_roles)!r}; the roles are {', '.join(ROLES)}.")
        self.settings = settings
        self.roles = [role for role in ROLES if role in roles or not roles]
        self.model = model
        self.fatal_error: SpromptsError | None = None
        self.http_address: str | None = None
        self.metrics = ProcessMetrics()
        self._process_id = uuid.uuid4().hex
        # The daemon is ready when all required workers are. The others are only reported in heartbeats.
        self._required_workers: list[Worker] = []
        self._optional_workers: list[Worker] = []
        self._child_devices: list[ChildDevice] = []
        self._revision_watcher: RevisionWatcher | None = None
        self._learn_worker: LearnWorker | None = None
        self._refresh_job = PeriodicJob(self._refresh_revision)
        self._triggers: list[Trigger] = []
        self._exit_stack = ExitStack()

    def start(self) -> None:
        """Load the model and start the roles. If the broker is unavailable, they retry in the background."""
        http_server = self._start_http_server()
        self.registry = self._exit_stack.enter_context(Registry(self.settings.get_registry_url()))
        store_rollback_depth(self.registry, self.settings.rollback_depth)
        if http_server:
            http_server.attach_registry(self.registry)
        self._exit_stack.callback(PeriodicJob(partial(delete_heartbeat, self.registry, self._process_id)))
        if self.roles != ["ingest"]:
            with self._report_loading():
                self._load_model()
        self._send_heartbeat()
        self._start_workers()
        logger.info(
            "Running %s on %s.* at %s, with the registry at %s.",
            ", ".join(self.roles),
            self.settings.topic_prefix,
            self.settings.brokers,
            self.registry.location,
        )

    def stop(self) -> None:
        """Stop the roles, wait for them, and release every resource. It also cleans up a failed `start`."""
        self._required_workers = []
        self._exit_stack.close()

    def report_fatal_error(self, error: SpromptsError) -> None:
        """Make the daemon permanently unready, and make `serve` stop and raise `error`. Thread-safe."""
        self.fatal_error = self.fatal_error or error

    def raise_fatal_error(self) -> None:
        """Raise `SpromptsError` if the daemon or a role has a failure that ends this process."""
        if self.fatal_error:
            raise self.fatal_error
        for worker in self._required_workers:
            if worker.fatal_error and not worker.ready.is_set():
                raise worker.fatal_error

    def get_unready_reason(self) -> str | None:
        """Return why this process cannot perform its roles now, or None if it is ready."""
        if self.fatal_error:
            return str(self.fatal_error)
        for worker in self._required_workers:
            if not worker.ready.is_set():
                return f"{worker.name}: {worker.last_error or 'starting'}"
        return None if self._required_workers else "starting or stopping"

    def wait_until_ready(self, timeout_seconds: float = 60) -> None:
        """Block until the daemon is ready. Raises the fatal error, or an error after `timeout_seconds`."""
        deadline = time.monotonic() + timeout_seconds
        while reason := self.get_unready_reason():
            self.raise_fatal_error()
            if time.monotonic() > deadline:
                raise SpromptsError(f"The daemon was not ready after {timeout_seconds:g} s ({reason}).")
            time.sleep(0.02)

    def __enter__(self) -> Self:
        try:
            self.start()
            self.wait_until_ready()
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _start_http_server(self) -> HttpServer | None:
        if self.settings.http == "off":
            return None
        from sprompts.daemon.http.server import HttpServer  # Importing the web framework is slow.

        server = HttpServer(self.settings, self.get_unready_reason, self.metrics)
        self._exit_stack.callback(server.close)
        self.http_address = server.address
        return server

    @contextmanager
    def _report_loading(self) -> Iterator[None]:
        """Send heartbeats during the block, so that `status` and `ask` can report a loading daemon."""

        def send_loading_heartbeat() -> None:
            heartbeat = replace(
                self._build_heartbeat(), failing_workers=self.roles, last_error=LOADING_MESSAGE
            )
            write_heartbeat(self.registry, self._process_id, heartbeat)

        logger.info(LOADING_MESSAGE)
        job = PeriodicJob(send_loading_heartbeat)
        job()
        scheduler = start_scheduler([(HEARTBEAT_INTERVAL_SECONDS, job)])
        try:
            yield
        finally:
            scheduler.shutdown()

    def _load_model(self) -> None:
        model = self.model or open_model(self.settings, self.registry, load_sessions=False)
        if self.model is None and "predict" in self.roles:
            self._child_devices = _list_child_devices(self.settings, model)
        if self.model is None and "learn" in self.roles:
            preload_for_training(model)
        self.model = model
        with self.registry.write() as db:
            bind_identity(db, model.identity)
        logger.info(
            "The model is %s on %s (%s).", model.identity.method, model.identity.backbone, model.device_name
        )
        if "predict" in self.roles:
            self._revision_watcher = RevisionWatcher(
                self.registry, model, on_revision_changed=partial(logger.info, "Serving revision %d.")
            )
            self._refresh_revision()

    def _start_workers(self) -> None:
        role_workers, schedule = self._create_role_workers()
        self._scheduler = start_scheduler(schedule)
        self._exit_stack.callback(self._scheduler.shutdown)
        event_relay = EventRelay(self.settings, self.registry, self._refresh_job)
        self._triggers.append(Trigger(lambda work: work.has_unpublished_events, event_relay.notify_work))
        train_topic = Topics.from_prefix(self.settings.topic_prefix).train
        registry_poller = RegistryPoller(self.registry, train_topic, self._triggers)
        self._exit_stack.callback(_stop_workers, [registry_poller])
        registry_poller.start()
        lag_monitor = LagMonitor(self.settings, self.registry, self.roles, self.metrics)
        workers = [*role_workers, *self._optional_workers, lag_monitor]
        # The learner uses only SQL. Every other worker starts once the topic prefix is known to be ours.
        kafka_workers = [worker for worker in (*workers, event_relay) if worker is not self._learn_worker]
        prefix_lease = PrefixLease(self.settings, self.registry, kafka_workers, self.report_fatal_error)
        self._exit_stack.callback(prefix_lease.release)
        # Callbacks run in reverse: the relay publishes the roles' last events, and the scheduler renews
        # leases until every worker has stopped.
        self._exit_stack.callback(_stop_workers, [event_relay])
        self._exit_stack.callback(_stop_workers, workers)
        prefix_lease.start()
        if self._learn_worker:
            self._learn_worker.start()
        # Serving needs no SQL, so a predict-only daemon is ready without the relay.
        self._required_workers = role_workers if self.roles == ["predict"] else [*role_workers, event_relay]

    def _create_role_workers(self) -> tuple[list[Worker], Schedule]:
        """Return one worker per role and the periodic jobs, and create the optional workers and triggers."""
        self._triggers = []
        self._optional_workers = []
        settings = self.settings
        registry = self.registry
        workers: list[Worker] = []
        schedule: list[tuple[float, PeriodicJob]] = [
            (HEARTBEAT_INTERVAL_SECONDS, PeriodicJob(self._send_heartbeat))
        ]
        if "ingest" in self.roles:
            completer = BatchCompleter(settings, registry, on_batch_completed=self._notify_learn_worker)
            completion_job = PeriodicJob(completer.complete_due_batches)
            workers.append(
                IngestWorker(settings, registry, self.metrics, completion_job, completer.is_timeout_due)
            )
            schedule.append((TRIGGERED_JOB_INTERVAL_SECONDS, completion_job))
            self._triggers.append(Trigger(completer.is_check_due, partial(self._run_job_now, completion_job)))
            throttle = "predict" in self.roles
            accuracy_monitor = AccuracyMonitor(settings, registry, throttle=throttle)
            self._triggers.append(Trigger(lambda work: work.has_stale_metrics, accuracy_monitor.notify_work))
            self._optional_workers += [
                PredictionMonitor(settings, registry, self.metrics, throttle=throttle),
                FeedbackMonitor(settings, registry, self.metrics, throttle=throttle),
                accuracy_monitor,
                DeadLetterExpiryWorker(settings, registry),
            ]
        if "learn" in self.roles and self.model:
            self._learn_worker = LearnWorker(settings, registry, self.model, self._refresh_job)
            workers.append(self._learn_worker)
            self._triggers.append(Trigger(lambda work: work.has_complete_batches, self._notify_learn_worker))
            renewal_interval = min(MAX_LEASE_RENEWAL_INTERVAL_SECONDS, settings.lease_seconds / 4)
            schedule.append((renewal_interval, PeriodicJob(self._learn_worker.renew_lease)))
        if self.roles != ["predict"]:
            erasure_job = PeriodicJob(partial(erase_finished_batches, registry))
            schedule.append((SAMPLE_ERASURE_INTERVAL_SECONDS, erasure_job))
        if self._revision_watcher:
            served_model = self._revision_watcher.served_model
            workers.append(PredictWorker(settings, registry, served_model, self.metrics))
            schedule.append((TRIGGERED_JOB_INTERVAL_SECONDS, self._refresh_job))
            self._triggers.append(
                Trigger(self._is_refresh_due, partial(self._run_job_now, self._refresh_job))
            )
        for device in self._child_devices:
            child_settings = settings.model_copy(update={"device": device.setting, "http": "off"})
            create_daemon = partial(Daemon, child_settings, ["predict"])
            self._optional_workers.append(DeviceProcessWorker(device, create_daemon, self.metrics))
        return workers, schedule

    def _run_job_now(self, job: PeriodicJob) -> None:
        self._scheduler.run_job_now(job)

    def _is_refresh_due(self, pending_work: PendingWork) -> bool:
        watcher = self._revision_watcher
        return watcher is not None and bool(
            pending_work.revision != watcher.revision
            or watcher.served_model.corrupt_domains
            or self._refresh_job.last_error
        )

    def _notify_learn_worker(self) -> None:
        if self._learn_worker:
            self._learn_worker.notify_work()

    def _refresh_revision(self) -> None:
        if self._revision_watcher:
            self._revision_watcher.refresh()

    def _send_heartbeat(self) -> None:
        write_heartbeat(self.registry, self._process_id, self._build_heartbeat())

    def _build_heartbeat(self) -> Heartbeat:
        failing_workers = [
            worker
            for worker in (*self._required_workers, *self._optional_workers)
            if worker.last_error and not worker.ready.is_set()
        ]
        warnings = [
            self._refresh_job.last_error,
            *(worker.get_warning() for worker in self._required_workers),
        ]
        last_error = " ".join(filter(None, warnings)) or None
        if failing_workers:
            last_error = f"{failing_workers[0].name}: {failing_workers[0].last_error}"
        return Heartbeat(
            roles=self.roles,
            http_address=self.http_address,
            device=self.model.device_name if self.model else None,
            revision=self._revision_watcher.revision if self._revision_watcher else None,
            zero_shot=bool(self.settings.classes),
            activity=self.metrics.sample_activity(),
            failing_workers=[worker.name for worker in failing_workers],
            last_error=last_error,
        )


def _list_child_devices(settings: Settings, model: Model) -> list[ChildDevice]:
    """Return the GPUs other than that of `model` on which `settings` asks for a predictor."""
    if settings.device.strip().lower() != "auto" or model.device.type != "cuda":
        return []
    import torch

    return list_further_gpus(model.device.index or 0, torch.cuda.device_count(), os.environ)


def _stop_workers(workers: Collection[Worker]) -> None:
    """Ask all `workers` to stop, and wait up to `STOP_TIMEOUT_SECONDS` in total."""
    for worker in workers:
        worker.stop()
    deadline = time.monotonic() + STOP_TIMEOUT_SECONDS
    for worker in workers:
        if worker.is_alive():
            worker.join(max(0, deadline - time.monotonic()))
        if worker.is_alive():
            logger.warning(
                "%s did not stop within %d s; its unfinished work will be repeated.",
                worker.name,
                STOP_TIMEOUT_SECONDS,
            )
