"""Projects the routing centroids of the active sessions onto a plane, for the status page."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load as load_tensors

from sprompts.core.tensor_keys import get_routing_keys, list_routing_resolutions
from sprompts.errors import CorruptSessionError
from sprompts.storage.registry import Registry
from sprompts.storage.sessions.queries import load_sessions
from sprompts.storage.sessions.revisions import get_current_revision


class MapPoint(NamedTuple):
    """One centroid, with coordinates in [-1, 1]."""

    x: float
    y: float
    member_count: int


@dataclass(frozen=True)
class MapSession:
    id: int
    domain: str
    points: Sequence[MapPoint]


@dataclass(frozen=True)
class CentroidMap:
    revision: int
    explained_variance: float | None
    """The fraction of the variance that the two axes retain. None if there is no session."""
    sessions: Sequence[MapSession]

    def to_json(self) -> dict[str, Any]:
        sessions = [
            {"id": session.id, "domain": session.domain, "points": [list(point) for point in session.points]}
            for session in self.sessions
        ]
        return {"revision": self.revision, "kept": self.explained_variance, "sessions": sessions}


class _SessionCentroids(NamedTuple):
    domain: str
    centroids: np.ndarray  # [centroid_count, width]
    member_counts: list[int]


class CentroidMapBuilder:
    """Loads each session once, and projects once for each revision. Not thread-safe."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._centroids_by_id: Mapping[int, _SessionCentroids] = {}
        self._map: CentroidMap | None = None

    def get_current_map(self) -> CentroidMap:
        revision = get_current_revision(self._registry)
        if self._map is None or self._map.revision != revision.number:
            self._centroids_by_id = {
                session_id: centroids
                for session_id in revision.session_ids
                if (centroids := self._centroids_by_id.get(session_id) or self._load_centroids(session_id))
            }
            self._map = _build_map(revision.number, self._centroids_by_id)
        return self._map

    def _load_centroids(self, session_id: int) -> _SessionCentroids | None:
        """Return None for a corrupt session, which the predictors report."""
        try:
            session = load_sessions(self._registry, [session_id])[session_id]
            tensors = load_tensors(session.tensors)
            # Only centroids of one resolution are comparable, and every session has the same resolutions.
            keys = get_routing_keys(min(list_routing_resolutions(tensors)))
        except CorruptSessionError, SafetensorError, ValueError:
            return None
        centroids = tensors[keys.centroids].astype(np.float32)
        return _SessionCentroids(session.domain, centroids, tensors[keys.member_counts].tolist())


def project_points(points: np.ndarray) -> tuple[np.ndarray, float]:
    """Project `points` [count, width] onto their first two principal axes.

    Returns the coordinates [count, 2] and the fraction of the variance that they retain.

    >>> coordinates, explained_variance = project_points(np.array([[0.0, 0, 7], [0, 3, 11]]))
    >>> float(np.linalg.norm(coordinates[0] - coordinates[1]).round(6)), round(explained_variance, 6)
    (5.0, 1.0)
    """
    centered = points - points.mean(0)
    variances, axes = np.linalg.eigh(centered.T @ centered)  # In ascending order of variance.
    coordinates = centered @ axes[:, :-3:-1]  # [count, 2]
    # The sign of an axis is arbitrary. Fixing it by the oldest centroid makes the map seldom flip.
    coordinates *= np.where(coordinates[0] > 0, -1, 1)
    total_variance = variances.sum()
    explained_variance = min(1.0, float(variances[-2:].sum() / total_variance)) if total_variance > 0 else 1.0
    return coordinates, explained_variance


def _build_map(revision: int, centroids_by_id: Mapping[int, _SessionCentroids]) -> CentroidMap:
    if not centroids_by_id:
        return CentroidMap(revision, explained_variance=None, sessions=[])
    all_centroids = np.concatenate([session.centroids for session in centroids_by_id.values()])
    coordinates, explained_variance = project_points(all_centroids)
    normalized = coordinates / (np.abs(coordinates).max() or 1)
    coordinate_pairs = iter(normalized.astype(float).round(4).tolist())
    sessions = []
    for session_id, session in centroids_by_id.items():
        points = [MapPoint._make((*next(coordinate_pairs), count)) for count in session.member_counts]
        sessions.append(MapSession(session_id, session.domain, points))
    return CentroidMap(revision, explained_variance, sessions)
