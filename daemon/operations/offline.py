"""Trains on image files and classifies image files directly on the registry, without a broker."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from sprompts.core.names import normalize_name
from sprompts.core.progress import FractionCallback
from sprompts.daemon.learn.training import check_batch_size, learn_session
from sprompts.daemon.messages import Answer, Failure, validate_prediction
from sprompts.daemon.models.loader import open_model
from sprompts.daemon.models.revision_watcher import RevisionWatcher
from sprompts.daemon.settings import Settings
from sprompts.data.labeled_files import FileSamples, LabeledFile
from sprompts.data.screening import retry_without_invalid_files
from sprompts.errors import NoSessionError
from sprompts.protocol.predictions import build_response
from sprompts.storage.registry import Registry
from sprompts.storage.sessions.pruning import apply_rollback_depth
from sprompts.storage.sessions.queries import SessionInfo, get_session
from sprompts.storage.sessions.revisions import get_current_revision

_BATCHES_PER_PREDICT_CALL = 8
"""Within one call, the model decodes the next batch while it encodes the current one."""


@dataclass(frozen=True)
class OfflineTrainingResult:
    """The new session, which is active, held or rejected, and the number of invalid files skipped."""

    session: SessionInfo
    skipped_count: int

    def to_json(self) -> dict[str, Any]:
        return {**self.session.to_json(), "skipped": self.skipped_count}


def train_from_files(
    settings: Settings,
    files: Sequence[LabeledFile],
    domain: str,
    *,
    fresh: bool = False,
    normal: str | None = None,
    reason: str | None = None,
    progress: FractionCallback | None = None,
) -> OfflineTrainingResult:
    """Train a session for `domain`, apply the gate and store the session. Invalid files are skipped.

    Args:
        fresh: Train without inheriting from the domain's active session.
        normal: The normal class. Default: that of the parent session.
        reason: Recorded in the history.
    """
    with Registry(settings.get_registry_url()) as registry:
        check_batch_size(registry, domain, [file.label for file in files], fresh=fresh, normal=normal)
        model = open_model(settings, registry, load_sessions=False)

        def train_session(training_files: Sequence[LabeledFile]) -> OfflineTrainingResult:
            samples = FileSamples(training_files)
            session_id = learn_session(
                registry,
                model,
                domain,
                samples,
                fresh=fresh,
                normal=normal,
                progress=progress,
                reason=reason,
                manual=settings.activation == "manual",
            )
            apply_rollback_depth(registry, settings.rollback_depth)
            return OfflineTrainingResult(
                session=get_session(registry, session_id), skipped_count=len(files) - len(training_files)
            )

        return retry_without_invalid_files(files, train_session)


def predict_files(
    settings: Settings, paths: Sequence[str], *, domain: str | None = None
) -> Iterator[Answer | Failure]:
    """Yield the response that the daemon would publish for each path, in order, with the path as its `id`.

    Raises:
        NoSessionError: No session is active and `settings.classes` is empty, or every active session is
            corrupt.
    """
    domain = None if domain is None else normalize_name(domain)
    with Registry(settings.get_registry_url()) as registry:
        if not (get_current_revision(registry).session_ids or settings.classes):
            raise NoSessionError(
                "No session is active; run `sprompts learn`, or pass --classes for zero-shot predictions."
            )
        model = open_model(settings, registry, load_sessions=False)
        watcher = RevisionWatcher(registry, model)
        watcher.refresh()
    if outage := watcher.served_model.describe_outage():
        raise NoSessionError(outage)
    chunk_size = _BATCHES_PER_PREDICT_CALL * model.batch_size
    for start in range(0, len(paths), chunk_size):
        chunk = paths[start : start + chunk_size]
        results = watcher.served_model.predict(chunk, [domain] * len(chunk))
        for path, result in zip(chunk, results, strict=True):
            yield validate_prediction(build_response(path, result))
