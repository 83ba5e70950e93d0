"""The sessions of one revision, loaded for inference."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from safetensors import SafetensorError

from sprompts.core.names import get_name_key
from sprompts.core.session import Session
from sprompts.errors import CorruptSessionError
from sprompts.inference.served_session import ServedSession
from sprompts.inference.session_table import SessionTable
from sprompts.inference.session_weights import SessionLayout, SessionWeights
from sprompts.inference.sharing import SharingMember, build_shared_heads
from sprompts.routing.router import Router


class SessionInfo(NamedTuple):
    """What the host needs to turn a session's output into a prediction."""

    session_id: int
    domain: str
    resolution: int
    routing_resolution: int
    labels: Sequence[str | None]
    """The label of each output column, or None for padding."""
    foreign_labels: Collection[str]
    has_normal_class: bool
    has_novelty_centroids: bool
    novelty_radius: float
    """Of the novelty centroids, or else of the routing centroids."""


@dataclass(frozen=True, eq=False, kw_only=True)
class RevisionSnapshot:
    """An immutable set of loaded sessions. A batch in progress keeps its snapshot when the revision changes.

    `sessions` and `weights` are keyed by session id. Tensors identify a session by its index in `infos`.
    """

    revision: int
    sessions: Mapping[int, Session]
    weights: Mapping[int, SessionWeights]
    """On the CPU."""
    infos: Sequence[SessionInfo]
    """In ascending order of session id."""
    indices_by_domain: Mapping[str, int]
    """Keyed by the domain's name key."""
    routers: Mapping[int, Router]
    """One router over all sessions for each resolution that some session's images are routed at."""
    tables: Mapping[int, SessionTable]
    """The sessions that classify at each resolution."""

    @classmethod
    def from_sessions(
        cls,
        sessions: Mapping[int, Session],
        revision: int,
        device: torch.device,
        layout: SessionLayout,
        base: "RevisionSnapshot | None" = None,
    ) -> Self:
        """Load `sessions` onto `device`. Those that the snapshot `base` has loaded are not parsed again.

        Raises:
            CorruptSessionError: A session cannot be loaded, or does not match `layout`.
        """
        weights = {
            session_id: (
                base.weights[session_id]
                if base and base.sessions.get(session_id) is session
                else _load_weights(session_id, session, layout)
            )
            for session_id, session in sorted(sessions.items())
        }
        served_sessions = _share_between_sessions(sessions, weights, layout)
        entries_by_resolution: dict[int, dict[int, ServedSession]] = defaultdict(dict)
        for index, served in enumerate(served_sessions.values()):
            entries_by_resolution[served.weights.resolution][index] = served
        tables = {}
        labels: dict[int, list[str | None]] = {}
        for resolution, entries in entries_by_resolution.items():
            tables[resolution], table_labels = SessionTable.from_sessions(entries, len(sessions), device)
            labels |= table_labels
        infos = [
            _describe_session(session_id, served, labels[index], layout)
            for index, (session_id, served) in enumerate(served_sessions.items())
        ]
        return cls(
            revision=revision,
            sessions=dict(sessions),
            weights=weights,
            infos=infos,
            indices_by_domain={get_name_key(info.domain): index for index, info in enumerate(infos)},
            routers={
                resolution: Router(
                    [loaded.routing_centroids[resolution] for loaded in weights.values()], device
                )
                for resolution in {info.routing_resolution for info in infos}
            },
            tables=tables,
        )

    def find_session_index(self, domain: str) -> int | None:
        """Return the index of the session for `domain` in any spelling, or None if it has none."""
        return self.indices_by_domain.get(get_name_key(domain))

    def find_session_id(self, domain: str) -> int | None:
        """Return the id of the session for `domain` in any spelling, or None if it has none."""
        index = self.find_session_index(domain)
        return None if index is None else self.infos[index].session_id


def _load_weights(session_id: int, session: Session, layout: SessionLayout) -> SessionWeights:
    try:
        return SessionWeights.from_session(session, torch.device("cpu"), layout)
    except (SafetensorError, ValueError, LookupError, TypeError) as error:
        cause = str(error) if type(error) is ValueError else repr(error)
        raise CorruptSessionError(session_id, cause) from None


def _share_between_sessions(
    sessions: Mapping[int, Session], weights: Mapping[int, SessionWeights], layout: SessionLayout
) -> dict[int, ServedSession]:
    """Return the served sessions in the order of `weights`. Those with one routing resolution share."""
    members: dict[int, dict[int, SharingMember]] = defaultdict(dict)
    names_by_key: dict[str, str] = {}
    for session_id, session_weights in weights.items():
        if session_weights.shared:
            classes = sessions[session_id].classes
            keys = [get_name_key(name) for name in classes]
            names_by_key = dict(zip(keys, classes, strict=True)) | names_by_key
            routing_resolution = layout.resolutions[session_weights.resolution].routing_resolution
            members[routing_resolution][session_id] = SharingMember(session_weights, keys)
    served_sessions = {
        session_id: ServedSession(sessions[session_id], weights[session_id]) for session_id in weights
    }
    for resolution_members in members.values():
        for session_id, heads in build_shared_heads(resolution_members).items():
            foreign_names = [names_by_key[key] for key in heads.foreign_keys]
            served_sessions[session_id] = ServedSession(
                sessions[session_id], weights[session_id], heads, foreign_names
            )
    return served_sessions


def _describe_session(
    session_id: int, served: ServedSession, labels: Sequence[str | None], layout: SessionLayout
) -> SessionInfo:
    weights = served.weights
    routing_resolution = layout.resolutions[weights.resolution].routing_resolution
    centroid_set = weights.novelty_centroids or weights.routing_centroids[routing_resolution]
    return SessionInfo(
        session_id=session_id,
        domain=served.session.domain,
        resolution=weights.resolution,
        routing_resolution=routing_resolution,
        labels=labels,
        foreign_labels=frozenset(served.foreign_names),
        has_normal_class=weights.anomaly_model is not None,
        has_novelty_centroids=weights.novelty_centroids is not None,
        novelty_radius=max(1e-9, float(centroid_set.radius)),
    )
