"""Keeps a model's active sessions in step with the registry's current revision."""

import logging
import threading
import time
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

from sprompts.core.session import Session
from sprompts.daemon.models.served_model import CorruptDomain, CorruptDomains, ServedModel
from sprompts.errors import CorruptSessionError
from sprompts.storage.registry import Registry
from sprompts.storage.sessions.identity import check_identity, get_identity
from sprompts.storage.sessions.queries import get_domain_spelling, load_sessions, read_session_graph
from sprompts.storage.sessions.revisions import Revision, get_current_revision

if TYPE_CHECKING:
    from sprompts.model import Model

logger = logging.getLogger(__name__)

# A corrupt session is read again at this interval, because an operator may repair it from a backup.
CORRUPT_SESSION_RETRY_SECONDS = 10


class RevisionWatcher:
    """Keeps a model on the current revision, without those of its sessions that are corrupt. Thread-safe.

    Attributes:
        revision: The number of the revision that the model serves, or None before the first load.
        served_model: The model, together with the domains that it cannot serve.
    """

    def __init__(
        self,
        registry: Registry,
        model: Model,
        on_revision_changed: Callable[[int], None] = lambda revision: None,
    ) -> None:
        self.revision: int | None = None
        self.served_model = ServedModel(model)
        self._registry = registry
        self._model = model
        self._on_revision_changed = on_revision_changed
        self._loaded_sessions: dict[int, Session] = {}
        self._lock = threading.Lock()
        self._retry_time = 0.0

    def refresh(self) -> None:
        """Activate the current revision if it has changed, or if a corrupt session is due for a retry."""
        with self._lock:
            while True:
                current = get_current_revision(self._registry)
                is_retry_due = self.served_model.corrupt_domains and time.monotonic() >= self._retry_time
                if current.number == self.revision and not is_retry_due:
                    return
                check_identity(get_identity(self._registry), self._model.identity)
                sessions, errors = self._load_sessions(current)
                # A session that was deleted after `current` was read is missing, not corrupt.
                if not errors or get_current_revision(self._registry) == current:
                    self._activate_revision(current.number, sessions, errors)
                    return

    def _load_sessions(self, revision: Revision) -> tuple[dict[int, Session], list[CorruptSessionError]]:
        """Return the sessions of `revision` that can be read, and an error for each other one."""
        sessions = {}
        errors = []
        for session_id in revision.session_ids:
            try:
                sessions[session_id] = (
                    self._loaded_sessions.get(session_id)
                    or load_sessions(self._registry, [session_id])[session_id]
                )
            except CorruptSessionError as error:
                errors.append(error)
        return sessions, errors

    def _activate_revision(
        self, revision: int, sessions: dict[int, Session], errors: list[CorruptSessionError]
    ) -> None:
        """Activate those of `sessions` whose tensors are valid, and publish the domains of all others."""
        served_model = self.served_model
        previous_description = served_model.describe_corruption()
        while True:
            corrupt_domains = self._find_corrupt_domains(errors)
            # A prediction that runs during the activation must see the corrupt domains of both revisions.
            served_model.corrupt_domains = {**served_model.corrupt_domains, **corrupt_domains}
            try:
                self._model.activate_sessions(sessions, revision)
                break
            except CorruptSessionError as error:
                del sessions[error.session_id]
                errors.append(error)
        served_model.corrupt_domains = corrupt_domains
        served_model.notify_change()
        self._loaded_sessions = sessions
        self._retry_time = time.monotonic() + CORRUPT_SESSION_RETRY_SECONDS
        if (description := served_model.describe_corruption()) and description != previous_description:
            logger.error("%s", description)
        if revision != self.revision:
            self.revision = revision
            self._on_revision_changed(revision)

    def _find_corrupt_domains(self, errors: Collection[CorruptSessionError]) -> CorruptDomains:
        if not errors:
            return {}
        corrupt_domains = {}
        with self._registry.read() as db:
            graph = read_session_graph(db)
            for error in errors:
                domain_key = graph[error.session_id].domain_key
                name = get_domain_spelling(db, domain_key)
                corrupt_domains[domain_key] = CorruptDomain(name, error.with_traceback(None))
        return corrupt_domains
