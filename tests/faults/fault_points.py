"""Injects faults at exact points inside a daemon process, by patching it. The product has no test hooks.

The test arms a point by writing a file with the point's name. The first daemon to reach the point claims that
file by renaming it to `<point>@<pid>`, and then sends itself the signal that the file specifies.
"""

import os
import signal
import threading
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from unittest import mock

from faults.polling import wait_until
from faults.traffic import find_sample_ids

# A write transaction is identified by the start of a statement that it executes.
TRANSACTIONS_BY_STATEMENT = {
    "INSERT INTO samples": "ingest",
    "INSERT INTO tensors": "activation",
    "DELETE FROM samples": "erasure",
    "UPDATE events": "event publication",
}
CRASH_POINTS = (
    *(
        f"{transaction}, {timing} commit"
        for transaction in TRANSACTIONS_BY_STATEMENT.values()
        for timing in ("before", "after")
    ),
    "training",
    "prediction",
)
"""The points that steady traffic reaches repeatedly. There are four more:

- "before migration": the daemon has found that the database has no schema.
- "after training": a session is trained, but not yet evaluated or stored.
- "out of memory": when armed, one training run fails to allocate memory for more than one image at a time.
- "write error": a write to the registry or to a temporary tensor file has failed.
"""

CRASHING_DOMAIN = "crashing"
"""Training this domain kills the process."""
OUT_OF_MEMORY_DOMAIN = "oversized"
"""Training this domain runs out of memory at every batch size."""

# Shorter than the defaults, only so that a dead or suspended process is detected sooner.
GROUP_SESSION_TIMEOUT_MS = 6_000
KAFKA_TRANSACTION_TIMEOUT_MS = 10_000
IDLE_TRANSACTION_TIMEOUT_SECONDS = 5


class FaultPoints:
    """The fault points of all daemons that call `install`. The state is in files under `directory`."""

    def __init__(self, directory):
        self._directory = directory / "fault-points"
        self._directory.mkdir()

    def arm_point(self, point, signal_number=0, delay_seconds=0.0):
        """Make the next daemon to reach `point` signal itself after `delay_seconds`. 0 sends no signal."""
        temporary_file = self._directory / "temporary"
        temporary_file.write_text(f"{int(signal_number)} {delay_seconds}")
        temporary_file.rename(self._directory / point)

    def pop_triggering_pid(self, point):
        """Return the pid of the daemon that has triggered `point` and clear that record, or return None."""
        for claimed_file in self._directory.glob(f"{point}@*"):
            claimed_file.unlink()
            return int(claimed_file.name.rpartition("@")[2])
        return None

    def wait_for_trigger(self, point):
        """Wait until a daemon triggers `point`, and return its pid."""
        return wait_until(lambda: self.pop_triggering_pid(point), f"the fault point {point!r}")

    def install(self):
        """Patch the fault points into this process, and return an ExitStack that removes them when closed.

        Raises:
            AttributeError: A patch target does not exist. Plain assignment would succeed and have no effect.
        """
        from sprompts.daemon.kafka import consumer, transactions
        from sprompts.storage import registry

        patches = [
            mock.patch.object(consumer, "SESSION_TIMEOUT_MS", GROUP_SESSION_TIMEOUT_MS),
            mock.patch.object(transactions, "TRANSACTION_TIMEOUT_MS", KAFKA_TRANSACTION_TIMEOUT_MS),
            mock.patch.object(registry, "IDLE_TRANSACTION_TIMEOUT_SECONDS", IDLE_TRANSACTION_TIMEOUT_SECONDS),
            *self._create_registry_patches(),
            *self._create_model_patches(),
        ]
        with ExitStack() as stack:
            for patch in patches:
                stack.enter_context(patch)
            return stack.pop_all()

    def _trigger_if_armed(self, point):
        """Claim `point` and send its signal. Return False if it is not armed or another daemon claimed it."""
        armed_file = self._directory / point
        try:
            signal_text, delay_text = armed_file.read_text().split()
            armed_file.rename(self._directory / f"{point}@{os.getpid()}")
        except FileNotFoundError:
            return False
        signal_number = int(signal_text)
        delay_seconds = float(delay_text)
        if delay_seconds:
            threading.Timer(delay_seconds, os.kill, (os.getpid(), signal_number)).start()
        elif signal_number:
            signal.raise_signal(signal_number)
        return True

    def _create_registry_patches(self):
        from sqlalchemy import event

        from sprompts.storage.registry import Registry, StorageError

        real_get_schema_revision = Registry._get_schema_revision
        real_write = Registry.write

        def get_schema_revision(registry):
            schema_revision = real_get_schema_revision(registry)
            if schema_revision is None:
                self._trigger_if_armed("before migration")
            return schema_revision

        @contextmanager
        def write(registry, **options):
            transactions = set()

            def classify_statement(db, cursor, statement, *_):
                if cursor.rowcount or statement.startswith("INSERT"):
                    for statement_prefix, transaction in TRANSACTIONS_BY_STATEMENT.items():
                        if statement.startswith(statement_prefix):
                            transactions.add(transaction)

            try:
                with real_write(registry, **options) as db:
                    event.listen(db, "after_cursor_execute", classify_statement)
                    yield db
                    for transaction in transactions:
                        self._trigger_if_armed(f"{transaction}, before commit")
            except StorageError:
                self._trigger_if_armed("write error")
                raise
            for transaction in transactions:
                self._trigger_if_armed(f"{transaction}, after commit")

        return [
            mock.patch.object(Registry, "_get_schema_revision", get_schema_revision),
            mock.patch.object(Registry, "write", write),
        ]

    def _create_model_patches(self):
        import torch

        from sprompts.backbones.split_vit import SplitVit
        from sprompts.model import Model
        from sprompts.training.tensor_store import TensorStore

        real_train_session = Model.train_session
        real_predict = Model.predict
        real_run_prompted_blocks = SplitVit._run_prompted_blocks
        real_extend = TensorStore.extend
        # Has attributes only on a thread that trains, so the predict role's forward passes are unaffected.
        training_state = threading.local()

        def train_session(model, domain, samples, **options):
            max_batch_size = None
            if domain == OUT_OF_MEMORY_DOMAIN:
                max_batch_size = 0
            elif self._trigger_if_armed("out of memory"):
                max_batch_size = 1
            # The state ends with this call, so that the learner's probe of the model succeeds after it.
            with mock.patch.dict(vars(training_state), domain=domain, max_batch_size=max_batch_size):
                session = real_train_session(model, domain, samples, **options)
            self._trigger_if_armed("after training")
            # The ids are stored in the session's own transaction, so they prove what it was trained on.
            sample_ids = [sample_id for sample in samples for sample_id in find_sample_ids(sample.image)]
            extra_details = {**session.details.extra, "sample_ids": sample_ids}
            return replace(session, details=replace(session.details, extra=extra_details))

        def run_prompted_blocks(split_vit, tokens, prompts):
            if hasattr(training_state, "domain"):
                if training_state.domain == CRASHING_DOMAIN:
                    signal.raise_signal(signal.SIGKILL)
                self._trigger_if_armed("training")
                max_batch_size = training_state.max_batch_size
                if max_batch_size is not None and len(tokens) > max_batch_size:
                    torch.empty(1 << 60, dtype=torch.uint8)  # Raises the allocator's real error.
            return real_run_prompted_blocks(split_vit, tokens, prompts)

        def predict(*arguments, **options):
            self._trigger_if_armed("prediction")
            return real_predict(*arguments, **options)

        def extend(tensor_store, rows):
            try:
                real_extend(tensor_store, rows)
            except OSError:
                self._trigger_if_armed("write error")
                raise

        return [
            mock.patch.object(Model, "train_session", train_session),
            mock.patch.object(Model, "predict", predict),
            mock.patch.object(SplitVit, "_run_prompted_blocks", run_prompted_blocks),
            mock.patch.object(TensorStore, "extend", extend),
        ]
