"""A temporary home directory, broker and registry, so that the demo and benchmark never use the user's."""

import contextlib
import itertools
import logging
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from sprompts.core.progress import ProgressCallback
from sprompts.daemon.client.files import classify_files, send_files
from sprompts.daemon.learn.training import check_batch_size
from sprompts.daemon.local_broker.broker import run_local_broker
from sprompts.daemon.messages import Answer, Failure
from sprompts.daemon.operations.wait_reason import get_wait_reason
from sprompts.daemon.settings import Settings
from sprompts.data.labeled_files import DomainFiles, list_domain_files
from sprompts.errors import SpromptsError
from sprompts.storage.batches.approval import approve_session
from sprompts.storage.batches.queries import list_batches
from sprompts.storage.registry import Registry
from sprompts.storage.sessions.revisions import get_current_revision

logger = logging.getLogger(__name__)

POLL_INTERVAL_SECONDS = 0.1
STALLED_BATCH_TIMEOUT_SECONDS = 3
MAX_REVISION_PROBES = 100


@dataclass(frozen=True)
class TemporaryEnvironment:
    """The settings and registry of a temporary deployment, and the dataset to run on it."""

    settings: Settings
    registry: Registry
    domains: Sequence[DomainFiles]

    def train_domain(self, domain: DomainFiles, progress: ProgressCallback) -> float:
        """Send the domain's training images, and wait until a daemon has activated its session.

        Returns:
            The seconds from the batch's marker to the activation.
        """
        stage = f"Training {domain.name} on {len(domain.train):,} images sent through Kafka"
        progress(stage, 0)
        skipped_count = send_files(self.settings, domain.train, domain.name).skipped
        sent_at = time.perf_counter()
        stalled_seconds = 0.0
        while True:
            time.sleep(POLL_INTERVAL_SECONDS)
            for batch in list_batches(self.registry, include_finished=True):
                if batch.domain != domain.name:
                    continue
                if batch.session_id:
                    if batch.status == "rejected":
                        # The registry is temporary, and the remaining steps are still informative.
                        logger.warning(
                            "The gate rejected %s: %s. Approving the session to continue.",
                            domain.name,
                            batch.reason,
                        )
                        approve_session(self.registry, batch.session_id)
                    return time.perf_counter() - sent_at
                # A batch that stays open after all its messages have arrived has too few valid images.
                has_invalid_images = skipped_count + batch.refused_count > 0
                if batch.status == "open" and batch.missing_count == 0 and has_invalid_images:
                    stalled_seconds += POLL_INTERVAL_SECONDS
                if batch.status == "failed" or stalled_seconds > STALLED_BATCH_TIMEOUT_SECONDS:
                    raise SpromptsError(f"Training failed for the domain {domain.name}: {batch.reason}")
                progress(stage, batch.progress or 0)

    def classify_files(self, paths: Sequence[Path]) -> Iterator[Answer | Failure]:
        """Yield the daemon's response for each path, in order."""
        return classify_files(self.settings, paths, get_wait_reason=partial(get_wait_reason, self.settings))

    def wait_for_revision(self, probe_paths: Sequence[Path]) -> int:
        """Request predictions for `probe_paths` until one is from the current revision; return its number.

        The daemon loads a revision asynchronously, and only a prediction shows which one it serves.
        """
        revision = get_current_revision(self.registry).number
        for path in itertools.islice(itertools.cycle(probe_paths), MAX_REVISION_PROBES):
            [response] = self.classify_files([path])
            if isinstance(response, Answer) and response.revision == revision:
                return revision
        cause = response.error if isinstance(response, Failure) else f"it serves revision {response.revision}"
        raise SpromptsError(f"The daemon returned no prediction from revision {revision}: {cause}")


@contextlib.contextmanager
def create_temporary_environment(
    settings: Settings, dataset_root: Path | None, progress: ProgressCallback
) -> Iterator[TemporaryEnvironment]:
    """Start a broker and open a registry in a temporary directory, and delete both on exit.

    Args:
        settings: Supplies the model's settings. The connection settings are replaced.
        dataset_root: Contains `<domain>/{train,test}/<class>/`. None selects the built-in digit domains.
    """
    with contextlib.ExitStack() as exit_stack:
        home = Path(exit_stack.enter_context(tempfile.TemporaryDirectory(prefix="sprompts-")))
        if dataset_root is None:
            from sprompts.daemon.demo.digits import write_digit_domains  # scikit-learn is slow to import.

            dataset_root = home / "images"
            write_digit_domains(dataset_root)
        domains = list_domain_files(dataset_root)
        progress("Starting Kafka", 0)
        broker = exit_stack.enter_context(run_local_broker(home / "kafka"))
        overrides = {
            "home": home,
            "database_url": None,
            "brokers": broker.address,
            "http": "off",
            "classes": (),
            # An explicit protocol takes precedence over credentials, so none is sent to this broker.
            "security_protocol": "PLAINTEXT",
            "activation": "auto",
        }
        settings = settings.model_copy(update=overrides)
        registry = exit_stack.enter_context(Registry(settings.get_registry_url()))
        for domain in domains:
            check_batch_size(registry, domain.name, [file.label for file in domain.train])
        yield TemporaryEnvironment(settings, registry, domains)
