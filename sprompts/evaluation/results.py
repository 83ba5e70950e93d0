"""The metrics of one evaluated method, which `--json` prints and the report displays.

Accuracies and other fractions range from 0 to 1. They are means over the seeds and, unless stated otherwise,
are measured after the last session. The keys that each `to_json` writes are public and must not change.
"""

from collections.abc import Mapping
from dataclasses import dataclass

type Interval = tuple[float, float]
"""The lower and upper bound of a 95% confidence interval."""

type SettingValue = str | float | bool | None


@dataclass(frozen=True)
class DomainMetrics:
    """The metrics of a domain that has test images."""

    domain: str
    unseen: bool
    """Whether the domain is only tested, never learned."""
    test_image_count: int
    accuracy: float
    accuracy_interval: Interval
    precision: float
    """The mean over the domain's classes."""
    accuracy_when_learned: float | None
    routing_accuracy: float | None

    def to_json(self) -> dict[str, object]:
        return {
            "domain": self.domain,
            "unseen": self.unseen,
            "test_images": self.test_image_count,
            "accuracy": self.accuracy,
            "accuracy_interval": self.accuracy_interval,
            "precision": self.precision,
            "accuracy_when_learned": self.accuracy_when_learned,
            "routing_accuracy": self.routing_accuracy,
        }


@dataclass(frozen=True)
class SessionMetrics:
    """The cost of learning one domain, and the accuracy immediately afterward."""

    domain: str
    train_image_count: int
    learn_seconds: float
    parameters_added: int
    bytes_added: int
    seen_accuracy: float | None
    """The mean over the domains learned so far."""
    unseen_accuracy: float | None
    """The mean over the domains that are never learned."""

    def to_json(self) -> dict[str, object]:
        return {
            "domain": self.domain,
            "train_images": self.train_image_count,
            "learn_seconds": self.learn_seconds,
            "parameters_added": self.parameters_added,
            "bytes_added": self.bytes_added,
            "seen_accuracy": self.seen_accuracy,
            "unseen_accuracy": self.unseen_accuracy,
        }


@dataclass(frozen=True)
class AblationMetrics:
    """The metrics of the same trained sessions under the routing rule `name`."""

    name: str
    accuracy: float
    accuracy_interval: Interval
    routing_accuracy: float | None
    unseen_accuracy: float | None

    def to_json(self) -> dict[str, object]:
        return {
            "name": self.name,
            "accuracy": self.accuracy,
            "accuracy_interval": self.accuracy_interval,
            "routing_accuracy": self.routing_accuracy,
            "unseen_accuracy": self.unseen_accuracy,
        }


@dataclass(frozen=True)
class AccuracyGap:
    """The accuracy of `best_method` minus that of another method, paired on the same images."""

    best_method: str
    difference: float
    interval: Interval

    def to_json(self) -> dict[str, object]:
        return {"method": self.best_method, "gap": self.difference, "interval": self.interval}


@dataclass(frozen=True)
class EmbeddingPoint:
    """A test image in the t-SNE embedding of a method's features."""

    x: float
    y: float
    domain: str
    label: str

    def to_json(self) -> dict[str, object]:
        return {"x": self.x, "y": self.y, "domain": self.domain, "label": self.label}


@dataclass(frozen=True)
class GalleryExample:
    """A test image with its true and predicted label and domain."""

    path: str
    domain: str
    label: str
    predicted_label: str
    routed_domain: str

    def to_json(self) -> dict[str, object]:
        return {
            "path": self.path,
            "domain": self.domain,
            "label": self.label,
            "answer": self.predicted_label,
            "routed_to": self.routed_domain,
        }


@dataclass(frozen=True)
class Gallery:
    """The test images that had one kind of outcome with the first seed."""

    image_count: int
    examples: list[GalleryExample]
    """A random sample of those images."""

    def to_json(self) -> dict[str, object]:
        return {"count": self.image_count, "examples": [example.to_json() for example in self.examples]}


@dataclass(frozen=True)
class MethodMetrics:
    """All metrics of one method.

    The scored domains are the learned domains that have test images or, if there are none, the unseen ones.
    """

    method: str
    backbone: str
    device: str
    settings: Mapping[str, SettingValue]
    accuracy: float
    """The mean over the scored domains."""
    accuracy_interval: Interval
    accuracy_min: float
    accuracy_max: float
    accuracy_by_seed: list[float]
    precision: float
    precision_min: float
    precision_max: float
    pooled_accuracy: float
    """The mean over the images of the scored domains."""
    pooled_interval: Interval
    forgetting: float | None
    """The mean over domains of the accuracy when learned minus the final accuracy."""
    unseen_accuracy: float | None
    routing_accuracy: float | None
    """None for a method that does not route."""
    calibration_error: float
    learn_seconds: float
    images_per_second: float
    gap_to_best: AccuracyGap | None
    """None for the most accurate method."""
    domains: list[DomainMetrics]
    sessions: list[SessionMetrics]
    accuracy_matrix: list[list[float]]
    """A row for each of `sessions` and a column for each of `domains`."""
    routing_confusion: list[list[float]] | None
    """A row for each of `domains`, with the fraction of its images routed to each of `sessions`."""
    ablations: list[AblationMetrics]
    embedding: list[EmbeddingPoint]
    misrouted_but_correct: Gallery | None
    """Images that were routed to another domain's session and still classified correctly."""
    routed_but_incorrect: Gallery | None
    """Images that were routed to their domain's session and still misclassified."""

    def to_json(self) -> dict[str, object]:
        return {
            "method": self.method,
            "backbone": self.backbone,
            "device": self.device,
            "settings": dict(self.settings),
            "accuracy": self.accuracy,
            "accuracy_interval": self.accuracy_interval,
            "accuracy_min": self.accuracy_min,
            "accuracy_max": self.accuracy_max,
            "accuracy_by_seed": self.accuracy_by_seed,
            "precision": self.precision,
            "precision_min": self.precision_min,
            "precision_max": self.precision_max,
            "pooled_accuracy": self.pooled_accuracy,
            "pooled_interval": self.pooled_interval,
            "forgetting": self.forgetting,
            "unseen_accuracy": self.unseen_accuracy,
            "routing_accuracy": self.routing_accuracy,
            "calibration_error": self.calibration_error,
            "learn_seconds": self.learn_seconds,
            "images_per_second": self.images_per_second,
            "behind_best": self.gap_to_best and self.gap_to_best.to_json(),
            "domains": [domain.to_json() for domain in self.domains],
            "sessions": [session.to_json() for session in self.sessions],
            "accuracy_matrix": self.accuracy_matrix,
            "routing_confusion": self.routing_confusion,
            "ablations": [ablation.to_json() for ablation in self.ablations],
            "embedding": [point.to_json() for point in self.embedding],
            "misrouted_but_right": self.misrouted_but_correct and self.misrouted_but_correct.to_json(),
            "routed_right_but_wrong": self.routed_but_incorrect and self.routed_but_incorrect.to_json(),
        }
