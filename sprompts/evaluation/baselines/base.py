"""The base class of the baselines, and the linear head that most of them use."""

import sqlite3
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from sprompts.backbones.loading import load_pretrained_weights
from sprompts.core.progress import FractionCallback
from sprompts.data.decode_pool import DecodePool
from sprompts.evaluation.cache.feature_cache import FeatureCache
from sprompts.evaluation.cache.workspace import TensorDict
from sprompts.evaluation.method_specs import MethodSpec, get_augmentation_settings
from sprompts.hardware.allocator import retain_freed_memory
from sprompts.hardware.device import select_hardware
from sprompts.hardware.upload import upload_pixels
from sprompts.methods.base import get_default_batch_size
from sprompts.training.context import TrainingContext
from sprompts.training.transforms import CropTransforms

MEMORY_PREFIX = "memory."
"""Marks a tensor in a state that only later training reads. It counts as bytes but not as parameters."""


class ClassifierOutput(NamedTuple):
    scores: Tensor  # [images, classes], from 0 to 1
    features: Tensor  # [images, width]: the input of the head


type Classifier = Callable[[Tensor], ClassifierOutput]
"""Classifies pixels [images, resolution, resolution, 3]."""


class Baseline(ABC):
    """A method whose learned state is a dict of tensors, so that a run can be checkpointed and resumed.

    Call `feature_cache.encode_images` instead of `vit` for a full pass of the frozen backbone: its results
    are stored in `feature_database` and shared with the other methods.
    """

    default_settings: ClassVar[Mapping[str, float]] = {}
    needs_groups: ClassVar[bool] = False
    """Whether it validates on its training images, so that `context.group_names` must join related ones."""

    def __init__(self, spec: MethodSpec, feature_database: sqlite3.Connection) -> None:
        options = spec.options
        self.options = options
        self.hardware = select_hardware(options.device, options.precision, allow_int8=False).without_int8()
        self.device = self.hardware.device
        pretrained = load_pretrained_weights(options.backbone_name)
        self.pretrained_weights = pretrained.vision
        self.backbone = pretrained.build_backbone(self.hardware)
        retain_freed_memory()
        self.vit = self.backbone.vit
        self.feature_cache = FeatureCache(feature_database, self.backbone)
        self.settings: dict[str, Any] = {**self.default_settings, **spec.settings}
        if "epochs" in self.settings:
            self.settings |= get_augmentation_settings(options)
        self.batch_size = options.batch_size or get_default_batch_size(self.hardware)
        """The number of images in an inference pass."""
        self.micro_batch_size = 64 if self.hardware.is_cuda else 16
        """The number of images whose activations are held at once in training."""
        self.transforms = CropTransforms(self.vit.preprocessing, mirror=bool(options.mirror))
        self.decode_pool = DecodePool(torch.get_num_threads())

    @abstractmethod
    def train_domain(self, context: TrainingContext, state: TensorDict) -> TensorDict:
        """Return the state after training on one more domain.

        `state` is empty for the first domain, and must not be modified. `context.classes` lists the classes
        of all domains so far, and a class keeps its index.
        """

    @abstractmethod
    def create_classifier(self, state: TensorDict, classes: Sequence[str]) -> Classifier:
        """Return the classifier of `state`, which has a score for each of `classes`."""

    def decode_center_crops(self, files: Iterable[bytes]) -> Iterator[Tensor]:
        """Yield the center crops of `files` on the device, in batches of `batch_size`."""
        batches = self.decode_pool.prefetch_batches(
            self.transforms.decode_center_crop, files, self.batch_size
        )
        return (upload_pixels(batch, self.device) for batch in batches)

    def compute_frozen_features(
        self, context: TrainingContext, progress: FractionCallback
    ) -> Iterator[Tensor]:
        """Yield the frozen backbone's features of the training images, in order, in batches."""
        files = map(context.read_image, range(len(context)))
        for batch_index, pixels in enumerate(self.decode_center_crops(files)):
            progress(batch_index * self.batch_size / len(context))
            yield self.feature_cache.encode_images(pixels)

    def create_head_parameters(self, context: TrainingContext, state: TensorDict) -> TensorDict:
        """Return a trainable copy of the linear head in `state`, padded with zeros for new classes."""
        weight = state.get("head.weight", torch.zeros(self.vit.width, 0))
        bias = state.get("head.bias", torch.zeros(0))
        padding = (0, len(context.classes) - len(bias))
        return {
            "head.weight": context.create_parameter(F.pad(weight, padding)),
            "head.bias": context.create_parameter(F.pad(bias, padding)),
        }


def apply_linear_head(features: Tensor, state: TensorDict, head_name: str = "head") -> Tensor:
    """Return the logits of the head whose tensors in `state` are named `<head_name>.weight` and `.bias`."""
    return torch.addmm(state[f"{head_name}.bias"], features, state[f"{head_name}.weight"])
