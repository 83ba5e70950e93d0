"""The tensors that one session predicts with, and their serialization."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from safetensors.torch import load, save
from torch import Tensor

from sprompts.core import tensor_keys
from sprompts.core.session import Session
from sprompts.core.session_details import HeadConfig, ServingConfig
from sprompts.errors import SpromptsError
from sprompts.inference.class_statistics import ClassStatistics
from sprompts.inference.head import Head
from sprompts.inference.patch_features import PATCH_LAYER_COUNT, PatchCentroids
from sprompts.routing.clustering import CentroidSet


class ResolutionLayout(NamedTuple):
    """What is valid for a session that classifies at one resolution."""

    routing_resolution: int
    """The resolution at which the session's own images are routed."""
    prompt_shapes: Collection[tuple[int, ...] | None]
    """Includes None if a session may have no prompts."""
    shared_width: int = 0
    """The number of leading features whose statistics the session may share."""


class SessionLayout(NamedTuple):
    """The tensor shapes that are valid for the sessions of one method on one backbone."""

    resolutions: Mapping[int, ResolutionLayout]
    centroid_width: int
    head_widths: Collection[int]
    """Without patch features, in ascending order."""
    patch_head_width: int = 0
    """The width of a head that also reads the patch features, or 0 if the method has none."""

    @property
    def routing_resolutions(self) -> set[int]:
        return {layout.routing_resolution for layout in self.resolutions.values()}


class AnomalyModel(NamedTuple):
    """Scores how abnormal an image is, from its patch features."""

    head: Head
    """One column: the logarithm of `anomaly_score`."""
    normal_statistics: ClassStatistics
    """Of the patch features of the normal images, as one class. A child session builds on them."""
    threshold: Tensor  # [1]: where `anomaly_score` is 1, in standard deviations of the normal images


class SharedKnowledge(NamedTuple):
    """What a session contributes to the other domains, and how sure it is of its own predictions."""

    statistics: ClassStatistics
    margin: Tensor  # [1]: the mean held-out logit of the true class, above that of the other classes


@dataclass(frozen=True, kw_only=True)
class SessionWeights:
    """A session's prompts, heads and centroids."""

    resolution: int
    """The width and height, in pixels, at which the session classifies images."""
    prompts: Tensor | None
    head: Head
    head_config: HeadConfig
    routing_centroids: Mapping[int, CentroidSet]
    """One set for each resolution at which an image may be routed."""
    novelty_centroids: CentroidSet | None = None
    """Centroids of features from a later block. If None, novelty is measured on the routing features."""
    patch_centroids: PatchCentroids | None = None
    """None unless a head reads patch features."""
    anomaly_model: AnomalyModel | None = None
    """None unless the session has a normal class."""
    shared: SharedKnowledge | None = None
    """None if the session neither helps other domains nor is helped by them."""

    @classmethod
    def from_session(cls, session: Session, device: torch.device, layout: SessionLayout) -> Self:
        """Load and validate the weights of `session`. All but the `CentroidSet`s are on `device`.

        Raises:
            SafetensorError: `session.tensors` cannot be parsed.
            KeyError: A tensor is missing.
            ValueError, TypeError: A value is not finite, or a shape does not match `layout`.
        """
        tensors = load(session.tensors)
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise ValueError("it contains values that are not finite")

        def has_any(prefix: str) -> bool:
            return any(key.startswith(prefix) for key in tensors)

        def read_tensor(key: str) -> Tensor:
            return tensors[key].to(device, torch.float32)

        novelty_centroids = None
        if any(key in tensors for key in tensor_keys.NOVELTY_KEYS):
            novelty_centroids = CentroidSet.from_tensors(tensors, tensor_keys.NOVELTY_KEYS)
        patch_centroids = None
        if has_any(tensor_keys.PATCH_PREFIX):
            patch_centroids = PatchCentroids(
                read_tensor(tensor_keys.PATCH_CENTROIDS), read_tensor(tensor_keys.PATCH_MEMBER_COUNTS)
            )
        anomaly_model = None
        if (normal_class := session.details.normal_class) is not None:
            if normal_class not in session.classes:
                raise ValueError(f"its normal class {normal_class!r} is none of its classes")
            anomaly_model = AnomalyModel(
                Head(read_tensor(tensor_keys.ANOMALY_WEIGHT), read_tensor(tensor_keys.ANOMALY_BIAS)),
                ClassStatistics.from_tensors(tensors, device, tensor_keys.ANOMALY_PREFIX),
                read_tensor(tensor_keys.ANOMALY_THRESHOLD),
            )
        shared = None
        if has_any(tensor_keys.SHARED_PREFIX):
            shared = SharedKnowledge(
                ClassStatistics.from_tensors(tensors, device, tensor_keys.SHARED_PREFIX),
                read_tensor(tensor_keys.SHARED_MARGIN),
            )
        serving_config = session.details.require_serving()
        weights = cls(
            resolution=serving_config.resolution,
            prompts=tensors[tensor_keys.PROMPTS].to(device) if tensor_keys.PROMPTS in tensors else None,
            head=Head(read_tensor(tensor_keys.HEAD_WEIGHT), read_tensor(tensor_keys.HEAD_BIAS)),
            head_config=serving_config.head,
            routing_centroids={
                resolution: CentroidSet.from_tensors(tensors, tensor_keys.get_routing_keys(resolution))
                for resolution in tensor_keys.list_routing_resolutions(tensors)
            },
            novelty_centroids=novelty_centroids,
            patch_centroids=patch_centroids,
            anomaly_model=anomaly_model,
            shared=shared,
        )
        if not (weights._matches_layout(layout, len(session.classes)) and weights._has_valid_patches(layout)):
            raise ValueError("its tensors have the wrong shapes")
        if shared:
            shared_width = layout.resolutions[weights.resolution].shared_width
            shared.statistics.check_tensors(len(session.classes), [shared_width])
            if (shared.statistics.counts < 1).any():  # The class means of other domains would become NaN.
                raise ValueError("its shared statistics have a class without images")
        return weights

    @property
    def serving_config(self) -> ServingConfig:
        """The part of these weights that is stored in `Session.details`."""
        return ServingConfig(resolution=self.resolution, head=self.head_config)

    def serialize(self) -> bytes:
        """Return the safetensors data for `Session.tensors`. Raises `SpromptsError` for non-finite values."""
        tensors = {tensor_keys.HEAD_WEIGHT: self.head.weight, tensor_keys.HEAD_BIAS: self.head.bias}
        for resolution, centroid_set in self.routing_centroids.items():
            tensors |= centroid_set.to_tensors(tensor_keys.get_routing_keys(resolution))
        if self.novelty_centroids is not None:
            tensors |= self.novelty_centroids.to_tensors(tensor_keys.NOVELTY_KEYS)
        if self.prompts is not None:
            tensors[tensor_keys.PROMPTS] = self.prompts.half()
        if self.patch_centroids is not None:
            tensors[tensor_keys.PATCH_CENTROIDS] = self.patch_centroids.centroids.half()
            tensors[tensor_keys.PATCH_MEMBER_COUNTS] = self.patch_centroids.member_counts
        if self.anomaly_model is not None:
            tensors[tensor_keys.ANOMALY_WEIGHT] = self.anomaly_model.head.weight
            tensors[tensor_keys.ANOMALY_BIAS] = self.anomaly_model.head.bias
            tensors[tensor_keys.ANOMALY_THRESHOLD] = self.anomaly_model.threshold
            tensors |= self.anomaly_model.normal_statistics.to_tensors(tensor_keys.ANOMALY_PREFIX)
        if self.shared is not None:
            statistics = self.shared.statistics._replace(means=self.shared.statistics.means.half())
            tensors |= statistics.to_tensors(tensor_keys.SHARED_PREFIX)
            tensors[tensor_keys.SHARED_MARGIN] = self.shared.margin
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise SpromptsError("Training diverged; try a lower learning rate.")
        return save({key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()})

    def _matches_layout(self, layout: SessionLayout, class_count: int) -> bool:
        prompt_shape = None if self.prompts is None else tuple(self.prompts.shape)
        centroid_sets = list(self.routing_centroids.values())
        if self.novelty_centroids is not None:
            centroid_sets.append(self.novelty_centroids)
        head_width = len(self.head.weight)
        return (
            self.resolution in layout.resolutions
            and self.routing_centroids.keys() == layout.routing_resolutions
            and prompt_shape in layout.resolutions[self.resolution].prompt_shapes
            and (
                head_width in layout.head_widths
                or (self.patch_centroids is not None and head_width == layout.patch_head_width)
            )
            and self.head.weight.shape[1:] == self.head.bias.shape == (class_count,)
            and all(centroid_set.has_valid_shapes(layout.centroid_width) for centroid_set in centroid_sets)
            and (self.shared is None or self.shared.margin.shape == (1,))
        )

    def _has_valid_patches(self, layout: SessionLayout) -> bool:
        """Return whether the patch centroids and the anomaly model, which reads them, fit `layout`."""
        if self.patch_centroids is None:
            return self.anomaly_model is None
        centroids, member_counts = self.patch_centroids
        if anomaly_model := self.anomaly_model:
            anomaly_model.normal_statistics.check_tensors(
                1, [layout.patch_head_width - max(layout.head_widths)]
            )
        return (
            layout.patch_head_width > 0
            and member_counts.ndim == 2
            and len(member_counts) == PATCH_LAYER_COUNT
            and centroids.shape == (*member_counts.shape, min(layout.head_widths))
            and bool((member_counts > 0).any(1).all() and (member_counts >= 0).all())
            and (
                anomaly_model is None
                or (
                    anomaly_model.head.weight.shape == (layout.patch_head_width, 1)
                    and anomaly_model.head.bias.shape == anomaly_model.threshold.shape == (1,)
                )
            )
        )
