"""The learn role's thread: leases complete batches, and trains a session from each.

One batch is trained at a time. A much smaller batch of another domain is trained inside the progress callback
of the current one, which keeps its lease and its state meanwhile.
"""

import errno
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from sprompts.core.gate_decision import GateDecision
from sprompts.core.session import Session
from sprompts.daemon.learn.lease_expiry import LeaseExpiryTracker
from sprompts.daemon.learn.preemption import PreemptionBudget
from sprompts.daemon.learn.training import format_inactive_session, train_and_evaluate
from sprompts.daemon.runtime.model_probe import probe_model
from sprompts.daemon.runtime.worker import ModelFailureError, Worker, format_error
from sprompts.daemon.settings import Settings
from sprompts.errors import SpromptsError
from sprompts.storage.batches import leases
from sprompts.storage.batches.leases import Lease, LeaseLostError
from sprompts.storage.batches.samples import StoredSamples, erase_finished_batches
from sprompts.storage.registry import Registry, StorageError
from sprompts.storage.sessions.pruning import apply_rollback_depth

if TYPE_CHECKING:
    from sprompts.model import Model

logger = logging.getLogger(__name__)

CLAIM_INTERVAL_SECONDS = 0.25
"""How often a training job looks for a smaller batch."""
DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class _TrainingCanceledError(Exception):
    """Raised from the progress callback to end training when the worker is stopping."""


@dataclass
class _TrainingJob:
    """The state that the training thread shares with the thread that renews its lease."""

    lease: Lease
    budget: PreemptionBudget
    progress: float = 0
    lease_error: LeaseLostError | None = None


class LearnWorker(Worker):
    """`on_session_stored` is called after each new session is stored, whether or not it is active."""

    def __init__(
        self, settings: Settings, registry: Registry, model: Model, on_session_stored: Callable[[], None]
    ) -> None:
        super().__init__("learn")
        self._registry = registry
        self._model = model
        self._on_session_stored = on_session_stored
        self._lease_seconds = settings.lease_seconds
        self._is_activation_manual = settings.activation == "manual"
        self._expiry_tracker = LeaseExpiryTracker(settings.lease_seconds)
        # The last job is running, and the others are suspended.
        self._jobs: tuple[_TrainingJob, ...] = ()
        self._next_preemption_time = 0.0
        # The leases whose training an outage interrupted, each with the description of that outage.
        self._pending_releases: list[tuple[Lease, str]] = []

    def renew_lease(self) -> None:
        """Renew the current leases. Another thread calls this: a training step may outlast a lease."""
        for job in self._jobs:
            try:
                leases.renew_lease(self._registry, job.lease, self._lease_seconds, job.progress)
            except LeaseLostError as error:
                job.lease_error = error

    def run_until_stopped(self) -> None:
        if self.last_error:  # A failing model must claim no batch.
            self._release_interrupted_leases()
            probe_model(self._model)
        while not self.stopping.is_set():
            lease = self._claim_batch()
            self.ready.set()
            if lease is None:
                self.wait_for_work()
            else:
                self._run_job(lease)

    def _claim_batch(self, max_sample_count: int | None = None) -> Lease | None:
        self._release_interrupted_leases()
        return leases.claim_batch(
            self._registry,
            self._lease_seconds,
            is_expired=self._expiry_tracker.is_expired,
            max_sample_count=max_sample_count,
        )

    def _run_job(self, lease: Lease) -> None:
        job = _TrainingJob(lease, PreemptionBudget(lease.sample_count))
        self._jobs = (*self._jobs, job)
        try:
            self._process_batch(job)
        except LeaseLostError as error:
            logger.warning("%s", error)
        finally:
            self._jobs = self._jobs[:-1]

    def _run_smaller_job(self, job: _TrainingJob) -> None:
        """Suspend `job` for one batch that its budget allows, if there is such a batch."""
        start_time = time.monotonic()
        lease = self._claim_batch(job.budget.get_max_sample_count(start_time))
        if lease is None:
            return
        with suppress(LeaseLostError):  # The next renewal of the lease of `job` reports that.
            leases.record_suspension(self._registry, job.lease, lease.batch_id)
        try:
            self._run_job(lease)
        finally:
            job.budget.record_interruption(lease.sample_count, start_time, time.monotonic())
            leases.record_suspension(self._registry, job.lease, None)

    def _process_batch(self, job: _TrainingJob) -> None:
        """Train on the leased batch, and leave it learned, held, rejected, failed or queued for a retry."""
        lease = job.lease
        try:
            self._train_batch(job)
        except _TrainingCanceledError:
            leases.release_lease(self._registry, lease)
            logger.info("Stopped training on batch %d, and released it for the next learner.", lease.batch_id)
        except LeaseLostError:
            raise
        except Exception as error:
            if outage := _describe_outage(error):
                logger.error("Batch %d (%s) will be retried. %s", lease.batch_id, lease.domain, outage)
                self._pending_releases.append((lease, outage))
                return
            try:
                probe_model(self._model)
            except ModelFailureError as model_error:  # The batch is not at fault.
                self._pending_releases.append((lease, str(model_error)))
                self._release_interrupted_leases()
                raise
            reason = format_error(error)
            leases.fail_batch(self._registry, lease, reason)
            is_unexpected = not isinstance(error, SpromptsError)
            logger.error(
                "Batch %d (%s) failed: %s", lease.batch_id, lease.domain, reason, exc_info=is_unexpected
            )
        else:
            self._on_session_stored()
            erase_finished_batches(self._registry)
            apply_rollback_depth(self._registry)

    def _release_interrupted_leases(self) -> None:
        """Release the leases that an outage interrupted, so that the outage does not count as an attempt.

        Raises until the registry accepts writes again.
        """
        while self._pending_releases:
            lease, outage = self._pending_releases[-1]
            with suppress(LeaseLostError):
                leases.release_lease(self._registry, lease, outage, delay_seconds=self._lease_seconds / 2)
            self._pending_releases.pop()

    def _train_batch(self, job: _TrainingJob) -> None:
        lease = job.lease
        start_time = time.monotonic()
        samples = StoredSamples(self._registry, lease.batch_id)
        logger.info("Learning batch %d (%s) from %d samples.", lease.batch_id, lease.domain, len(samples))

        def store_session(session: Session, parent_id: int | None, decision: GateDecision) -> int:
            return leases.finish_batch(
                self._registry, lease, session, self._model.identity, parent_id, decision
            )

        session_id, decision = train_and_evaluate(
            self._registry,
            self._model,
            lease.domain,
            samples,
            fresh=lease.fresh,
            normal=lease.normal_class,
            progress=partial(self._update_progress, job),
            store_session=store_session,
            manual=self._is_activation_manual,
        )
        if decision.outcome == "passed":
            elapsed_seconds = time.monotonic() - start_time
            logger.info("Session %d (%s) is active, after %.1f s.", session_id, lease.domain, elapsed_seconds)
        else:
            logger.warning(
                "%s", format_inactive_session(session_id, lease.domain, decision.outcome, decision.reason)
            )

    def _update_progress(self, job: _TrainingJob, fraction: float) -> None:
        """Store `fraction` for the next renewal, let a smaller batch run, and raise if training must end."""
        job.progress = float(fraction)
        if fraction < 1 and not self.stopping.is_set() and time.monotonic() >= self._next_preemption_time:
            self._next_preemption_time = time.monotonic() + CLAIM_INTERVAL_SECONDS
            try:
                self._run_smaller_job(job)
            except (
                StorageError,
                ModelFailureError,
            ) as error:  # Neither is a reason to discard the work of `job`.
                logger.error("%s", error)
        if self.stopping.is_set():
            raise _TrainingCanceledError
        if job.lease_error:
            raise job.lease_error


def _describe_outage(error: Exception) -> str | None:
    """Return a message if `error` is a failure of the disk or the database rather than of the batch."""
    if isinstance(error, OSError) and error.errno in DISK_FULL_ERRNOS:
        return f"Training cannot write its temporary files in the home directory: {error.strerror}."
    return str(error) if isinstance(error, StorageError) else None
