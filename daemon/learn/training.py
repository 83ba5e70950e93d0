"""Trains a session, runs the gate and stores the result, for the learn role and `sprompts learn`."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

from sprompts.core.gate_decision import GateDecision
from sprompts.core.names import get_name_key, normalize_name
from sprompts.core.progress import FractionCallback
from sprompts.core.session import Sample, Session
from sprompts.data.lazy_samples import list_labels_and_groups
from sprompts.errors import SpromptsError
from sprompts.gate import checks
from sprompts.gate.collection import Predictor, collect_evidence
from sprompts.storage.registry import Registry
from sprompts.storage.sessions import queries
from sprompts.storage.sessions.admission import admit_session
from sprompts.storage.sessions.revisions import ParentChangedError

if TYPE_CHECKING:
    from sprompts.model import Model

type StoreSession = Callable[[Session, int | None, GateDecision], int]
"""Takes a session, its parent's id and the gate's decision; stores the session and returns its id."""


def learn_session(
    registry: Registry,
    model: Model,
    domain: str,
    samples: Sequence[Sample],
    *,
    fresh: bool = False,
    normal: str | None = None,
    progress: FractionCallback | None = None,
    reason: str | None = None,
    manual: bool = False,
) -> int:
    """Train a session from `samples` that are not in the batch buffer, and store it.

    Args:
        registry: Supplies the parent session, and stores the new one.
        model: Trains the session. Its active sessions do not change.
        domain: The name of the domain.
        samples: The labeled images.
        fresh: Ignore the domain's active session instead of building on it.
        normal: The normal class. Default: that of the parent session.
        progress: Receives the completed fraction of training.
        reason: Recorded in the registry's history.
        manual: Hold a session that passes the gate until an operator approves it.

    Returns:
        The id of the session, which may be active, held or rejected.
    """

    def store_session(session: Session, parent_id: int | None, decision: GateDecision) -> int:
        with registry.write() as db:
            return admit_session(
                db,
                session,
                model.identity,
                parent_id=parent_id,
                fresh=fresh,
                decision=decision,
                reason=reason,
            )

    session_id, _ = train_and_evaluate(
        registry,
        model,
        domain,
        samples,
        fresh=fresh,
        normal=normal,
        progress=progress,
        store_session=store_session,
        manual=manual,
    )
    return session_id


def train_and_evaluate(
    registry: Registry,
    model: Model,
    domain: str,
    samples: Sequence[Sample],
    *,
    fresh: bool,
    normal: str | None,
    progress: FractionCallback | None,
    store_session: StoreSession,
    manual: bool = False,
) -> tuple[int, GateDecision]:
    """Train a session, run the gate, and return the id from `store_session` with the gate's decision.

    If `store_session` raises `ParentChangedError`, training is repeated on the domain's new active session.
    See `learn_session` for the other parameters.
    """
    with registry.read() as db:
        domain = queries.get_domain_spelling(db, normalize_name(domain))
    labels, groups = list_labels_and_groups(samples)
    while True:
        parent = None if fresh else queries.load_parent(registry, domain)
        parent_session = parent.session if parent else None
        _check_labels(labels, parent_session, normal)
        session = model.train_session(
            domain,
            samples,
            labels=labels,
            groups=groups,
            normal=normal,
            parent=parent_session,
            progress=progress,
        )
        evidence = collect_evidence(
            session,
            samples,
            parent=parent_session,
            load_active_sessions=partial(queries.load_active_sessions, registry),
            create_predictor=partial(_create_predictor, model),
            batch_size=model.batch_size,
        )
        decision = checks.evaluate_gate(evidence, manual=manual)
        try:
            return store_session(session, parent.id if parent else None, decision), decision
        except ParentChangedError:
            continue


def check_batch_size(
    registry: Registry, domain: str, labels: Iterable[str], *, fresh: bool = False, normal: str | None = None
) -> None:
    """Raise `SpromptsError` if the batch is too small, or if `normal` names no class. It needs no model."""
    parent = None if fresh else queries.load_parent(registry, normalize_name(domain))
    _check_labels(labels, parent.session if parent else None, normal)


def format_inactive_session(session_id: int, domain: str, status: str, reason: str | None) -> str:
    """Return the message for a session that the gate has held or rejected."""
    return (
        f"Session {session_id} ({domain}) is {status}: {reason}; "
        f"`sprompts sessions approve {session_id}` activates it."
    )


def _create_predictor(model: Model, sessions: Mapping[int, Session]) -> Predictor:
    """Return a function that classifies with `sessions`, leaving the model's active sessions unchanged."""
    snapshot = model.build_snapshot(sessions)
    return lambda images: model.predict(images, snapshot=snapshot)


def _check_labels(labels: Iterable[str], parent: Session | None, normal: str | None) -> None:
    if reason := queries.check_batch_size(Counter(map(get_name_key, labels)), parent, normal):
        raise SpromptsError(f"The batch cannot be learned: {reason.rstrip('.')}.")
