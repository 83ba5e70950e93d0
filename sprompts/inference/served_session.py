"""A session as one revision serves it: its own weights, and what the other domains add to them."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

from sprompts.core.names import get_name_key
from sprompts.core.prediction import ANOMALY_LABEL
from sprompts.core.session import Session
from sprompts.inference.head import Head
from sprompts.inference.session_weights import SessionWeights
from sprompts.inference.sharing import SharedHeads


@dataclass(frozen=True, eq=False)
class ServedSession:
    """The heads and labels of one session."""

    session: Session
    weights: SessionWeights
    shared_heads: SharedHeads | None = None
    foreign_names: Sequence[str] = ()
    """The spelling of each of `shared_heads.foreign_keys`."""

    @cached_property
    def head_columns(self) -> list[int]:
        """The head's columns sorted by name key, so that sessions with equal classes can add logits."""
        keys = [get_name_key(name) for name in self.session.classes]
        return sorted(range(len(keys)), key=keys.__getitem__)

    @cached_property
    def class_names(self) -> list[str]:
        """In the order of `head_columns`."""
        return [self.session.classes[column] for column in self.head_columns]

    @property
    def ensemble_key(self) -> Hashable:
        """Equal for the sessions of one resolution that have the same classes and read the same features."""
        if self.weights.prompts is not None or self.weights.patch_centroids is not None:
            return self
        return tuple(map(get_name_key, self.class_names))

    @property
    def routed_head(self) -> Head:
        return self.shared_heads.head if self.shared_heads else self.weights.head

    @property
    def foreign_head(self) -> Head | None:
        return self.shared_heads.foreign_head if self.shared_heads and self.foreign_names else None

    @property
    def anomaly_head(self) -> Head | None:
        return self.weights.anomaly_model.head if self.weights.anomaly_model else None

    def list_heads(self) -> list[Head]:
        heads = (self.weights.head, self.routed_head, self.foreign_head, self.anomaly_head)
        return [head for head in heads if head is not None]

    def assign_columns(
        self, class_count: int, foreign_count: int
    ) -> tuple[list[str | None], tuple[int, int]]:
        """Lay out `class_count` own classes, `foreign_count` foreign classes and `anomaly`, in that order.

        Returns:
            The label of each column or None, and the columns of the normal class and of `anomaly`. The latter
            is that of a class with this name, if there is one.
        """
        labels: list[str | None] = [None] * (class_count + foreign_count + 1)
        labels[: len(self.class_names)] = self.class_names
        labels[class_count : class_count + len(self.foreign_names)] = self.foreign_names
        normal_class = self.session.details.normal_class
        if normal_class is None:
            return labels, (0, len(labels) - 1)
        keys = [label and get_name_key(label) for label in labels]
        if ANOMALY_LABEL not in keys:
            labels[-1] = ANOMALY_LABEL
            keys[-1] = ANOMALY_LABEL
        return labels, (keys.index(get_name_key(normal_class)), keys.index(ANOMALY_LABEL))
