"""Collects the gate's evidence. Training supplies most of it, so few images are classified again."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import batched, islice, zip_longest

from sprompts.core.gate_decision import ClassHistory, ValidationRow
from sprompts.core.names import deduplicate_names, get_name_key
from sprompts.core.prediction import ANOMALY_LABEL, Prediction
from sprompts.core.session import Sample, Session
from sprompts.errors import CorruptSessionError, SpromptsError
from sprompts.gate.checks import check_regression
from sprompts.gate.evidence import GateEvidence, OverlappingSession, group_by_label, select_held_out_rows

MAX_CLASSIFIED_IMAGES = 200
"""Limits the images that are classified in each step of the collection."""
MIN_OVERLAP_FRACTION = 0.1
"""A candidate that would receive this fraction of a domain's requests must agree with its session."""
MAX_OVERLAPPING_SESSIONS = 3
INITIAL_IMAGES_PER_CLASS = 3
MAX_IMAGES_PER_CLASS = 12
"""An overlapping session classifies this many images of a class if it gets most of the initial ones wrong."""

type Predictor = Callable[[list[bytes]], Sequence[Prediction | SpromptsError]]
"""Returns a prediction or an error for each image."""
type PredictorFactory = Callable[[Mapping[int, Session]], Predictor]
"""Returns a predictor that routes among exactly the given sessions, by id."""


class _RowClassifier:
    """Fills in `active_label` by classifying the images of the candidate's batch with other sessions."""

    def __init__(
        self,
        candidate: Session,
        samples: Sequence[Sample],
        create_predictor: PredictorFactory,
        batch_size: int,
    ) -> None:
        self._samples = samples
        self._create_predictor = create_predictor
        self._batch_size = batch_size
        self._candidate_classes_by_key = {get_name_key(name): name for name in _list_labels(candidate)}

    def has_class(self, name: str) -> bool:
        """Return whether the candidate has the class `name`, in any spelling."""
        return get_name_key(name) in self._candidate_classes_by_key

    def get_candidate_spelling(self, name: str) -> str:
        return self._candidate_classes_by_key.get(get_name_key(name), name)

    def classify_rows(
        self, sessions: Mapping[int, Session], rows: Sequence[ValidationRow]
    ) -> list[ValidationRow]:
        """Return `rows` with the predictions of `sessions`. A row whose prediction fails is omitted."""
        predict = self._create_predictor(sessions)
        classified_rows = []
        for batch in batched(rows, self._batch_size):
            results = predict([self._samples[row.sample_index].image for row in batch])
            for row, result in zip(batch, results, strict=True):
                if isinstance(result, Prediction):
                    classified_rows.append(
                        row._replace(active_label=self.get_candidate_spelling(result.label))
                    )
        return classified_rows


def collect_evidence(
    candidate: Session,
    samples: Sequence[Sample],
    *,
    parent: Session | None,
    load_active_sessions: Callable[[], Mapping[int, Session]],
    create_predictor: PredictorFactory,
    batch_size: int,
) -> GateEvidence:
    """Compare a newly trained session with the active sessions.

    Args:
        candidate: The new session, with its `validation_rows`.
        samples: The batch that `candidate` was trained on.
        parent: The session that `candidate` builds on, if any.
        load_active_sessions: Returns the active sessions by id.
        create_predictor: Called only if images must be classified by active sessions.
        batch_size: The number of images per call of a predictor.
    """
    rows = candidate.validation_rows
    if not rows:
        return GateEvidence(len(candidate.classes), (), _get_class_history(parent))
    active_sessions = dict(load_active_sessions())
    classifier = _RowClassifier(candidate, samples, create_predictor, batch_size)
    while True:
        try:
            return _compare_with_active_sessions(candidate, parent, rows, active_sessions, classifier)
        except CorruptSessionError as error:  # It serves no requests, and must not block other domains.
            del active_sessions[error.session_id]


def _compare_with_active_sessions(
    candidate: Session,
    parent: Session | None,
    rows: Sequence[ValidationRow],
    active_sessions: Mapping[int, Session],
    classifier: _RowClassifier,
) -> GateEvidence:
    """Raises `CorruptSessionError` if one of `active_sessions` must classify images and cannot be loaded."""
    overlaps = _estimate_overlaps(candidate, parent, active_sessions)
    # If there is a parent, training has already recorded its predictions in the rows.
    if parent is None and overlaps:
        loadable_sessions = {session_id: active_sessions[session_id] for session_id in overlaps}
        rows = _add_active_labels(rows, loadable_sessions, classifier)

    domain_key = get_name_key(candidate.domain)
    overlapping_ids = [
        session_id
        for session_id, overlap in overlaps.items()
        if overlap >= MIN_OVERLAP_FRACTION and get_name_key(active_sessions[session_id].domain) != domain_key
    ]
    overlapping_ids.sort(key=overlaps.__getitem__, reverse=True)
    overlapping_sessions = [
        _compare_with_session(session_id, active_sessions[session_id], overlaps[session_id], rows, classifier)
        for session_id in overlapping_ids[:MAX_OVERLAPPING_SESSIONS]
    ]
    normal_class = candidate.details.normal_class
    return GateEvidence(
        class_count=len(candidate.classes),
        rows=rows,
        parent_history=_get_class_history(parent),
        overlapping_sessions=overlapping_sessions,
        has_normal_class=normal_class is not None,
        inherits_normal_class=bool(parent and normal_class and parent.details.normal_class == normal_class),
    )


def _list_labels(session: Session) -> Sequence[str]:
    """Return the labels that `session` alone can predict."""
    if session.details.normal_class is None:
        return session.classes
    return deduplicate_names([*session.classes, ANOMALY_LABEL])


def _get_class_history(session: Session | None) -> ClassHistory:
    gate_state = session.details.gate if session else None
    metrics = gate_state.decision.metrics if gate_state else None
    return metrics.class_history if metrics else {}


def _estimate_overlaps(
    candidate: Session, parent: Session | None, active_sessions: Mapping[int, Session]
) -> dict[int, float]:
    """Return the fraction of each session's requests that `candidate` would receive, beyond its parent's.

    A corrupt session is omitted, so that it does not block the training of other domains.
    """
    from sprompts.routing.overlap import create_overlap_estimator  # Imports torch.

    estimate_candidate_overlap = create_overlap_estimator(candidate)
    estimate_parent_overlap = create_overlap_estimator(parent) if parent else None
    overlaps = {}
    for session_id, session in active_sessions.items():
        with suppress(CorruptSessionError):
            overlap = estimate_candidate_overlap(session_id, session)
            if estimate_parent_overlap:
                overlap -= estimate_parent_overlap(session_id, session)
            overlaps[session_id] = overlap
    return overlaps


def _add_active_labels(
    rows: Sequence[ValidationRow], active_sessions: Mapping[int, Session], classifier: _RowClassifier
) -> Sequence[ValidationRow]:
    """Add the active sessions' predictions to a class-balanced subset of `rows`.

    Nothing is classified if `check_regression` would pass even against perfect predictions.
    """
    groups = group_by_label(select_held_out_rows(rows))
    interleaved_rows = (row for round_rows in zip_longest(*groups.values()) for row in round_rows if row)
    subset = list(islice(interleaved_rows, MAX_CLASSIFIED_IMAGES))
    active_class_keys = {
        get_name_key(name) for session in active_sessions.values() for name in session.classes
    }
    best_case_rows = [
        row._replace(active_label=row.label if get_name_key(row.label) in active_class_keys else "")
        for row in subset
    ]
    if not check_regression(best_case_rows):
        return rows
    classified_rows = {row.sample_index: row for row in classifier.classify_rows(active_sessions, subset)}
    return [classified_rows.get(row.sample_index, row) for row in rows]


def _compare_with_session(
    session_id: int,
    session: Session,
    overlap_fraction: float,
    rows: Sequence[ValidationRow],
    classifier: _RowClassifier,
) -> OverlappingSession:
    """Classify a few images of each shared class with `session`, then more of those that it gets wrong."""
    class_history = {
        classifier.get_candidate_spelling(name): counts
        for name, counts in _get_class_history(session).items()
    }
    groups = group_by_label(row for row in rows if row.label in class_history)
    initial_rows = [row for class_rows in groups.values() for row in class_rows[:INITIAL_IMAGES_PER_CLASS]]
    classified_rows = classifier.classify_rows({session_id: session}, initial_rows[:MAX_CLASSIFIED_IMAGES])
    misclassified_labels = [
        label
        for label, class_rows in group_by_label(classified_rows).items()
        if sum(row.active_label != label for row in class_rows) > len(class_rows) / 2
    ]
    additional_rows = [
        row
        for label in misclassified_labels
        for row in groups[label][INITIAL_IMAGES_PER_CLASS:MAX_IMAGES_PER_CLASS]
    ]
    classified_rows += classifier.classify_rows(
        {session_id: session}, additional_rows[:MAX_CLASSIFIED_IMAGES]
    )
    labels = _list_labels(session)
    return OverlappingSession(
        domain=session.domain,
        overlap_fraction=overlap_fraction,
        missing_classes=[name for name in labels if not classifier.has_class(name)],
        class_count=len(labels),
        class_history=class_history,
        rows=classified_rows,
    )
