"""The inference interface of a method, and the pass from pixels to top classes that is built on it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from sprompts.backbones.loading import Backbone
from sprompts.backbones.text_encoder import TextEncoder
from sprompts.data.loaded_image import LoadedImage
from sprompts.inference.pixel_loader import PixelLoader
from sprompts.inference.session_table import SessionTable
from sprompts.inference.snapshot import RevisionSnapshot
from sprompts.routing.router import Router, Routes

TOP_CLASS_COUNT = 5

type ImagePreparer = Callable[[bytes], LoadedImage]
"""Validates and decodes an image file. It is picklable and imports no torch."""


class Encoding(NamedTuple):
    """The output of the backbone under a session's prompts."""

    features: Tensor  # [images, width]
    novelty_features: Tensor | None = None
    patches: Tensor | None = None  # [images, layers, patches, width]


class PassResult(NamedTuple):
    """The tensors of one pass. Serving copies only `output` to the host."""

    output: Tensor
    """[images, columns]: the session index and the distance. With a table, then the novelty distance, the
    logarithm of the anomaly score, `TOP_CLASS_COUNT` scores and as many column indices."""
    routes: Routes
    features: Tensor | None


class Encoder(ABC):
    """Decodes, routes and classifies images on a frozen `backbone`."""

    def __init__(self, backbone: Backbone) -> None:
        self.backbone = backbone
        self.vit = backbone.vit
        self.device = backbone.vit.hardware.device

    @cached_property
    def pixel_loader(self) -> PixelLoader:
        """The loader for the device, which checks its fast paths on first use."""
        return PixelLoader(self.device)

    @cached_property
    def text_encoder(self) -> TextEncoder | None:
        """The backbone's text tower, if any, which loads on first use."""
        return self.backbone.text_encoder

    def get_backbone(self, resolution: int) -> Backbone:
        """Return the backbone that encodes images at `resolution`."""
        return self.backbone

    @abstractmethod
    def get_image_preparer(self, snapshot: RevisionSnapshot) -> ImagePreparer:
        """Return the fastest preparer for `snapshot`. Its results must be valid for any snapshot."""

    @abstractmethod
    def select_routing_resolution(self, image: LoadedImage, snapshot: RevisionSnapshot) -> int:
        """Return a key of `snapshot.routers`, or the resolution for zero-shot if there is none."""

    @abstractmethod
    def start_pass(self, pixels: Tensor) -> Tensor:
        """Run what precedes routing on `pixels` [images, resolution, resolution, 3], and return its state."""

    @abstractmethod
    def get_routing_features(self, state: Tensor, resolution: int) -> Tensor:
        """Map the result of `start_pass` to the features that are routed, [images, width]."""

    @abstractmethod
    def finish_pass(
        self, state: Tensor, resolution: int, prompts: Tensor | None, with_patches: bool
    ) -> Encoding:
        """Continue from the result of `start_pass`, with each image's `prompts`."""

    def run_pass(
        self,
        pixels: Tensor,
        flags: Tensor,
        router: Router | None,
        table: SessionTable | None,
    ) -> PassResult:
        """Route and classify a batch. This only launches tensor operations, and never waits for the device.

        Args:
            pixels: [images, resolution, resolution, 3].
            flags: [images, 2]: the index of the image's session or `NOT_FORCED`, and 1 if the request named
                its domain or else 0.
            router: For this resolution. If None, no index may be `NOT_FORCED`.
            table: For this resolution. If None, the images are only routed.
        """
        resolution = pixels.shape[1]
        forced_indices = flags[:, 0]
        is_named = flags[:, 1].bool()
        state = self.start_pass(pixels)
        if router is None:
            routes = Routes.from_session_indices(forced_indices)
        else:
            routes = router.find_routes(self.get_routing_features(state, resolution), forced_indices)
        session_indices = routes.session_indices[:, 0]
        columns = [session_indices.float(), routes.distances]
        if table is None:
            return PassResult(torch.stack(columns, dim=1), routes, None)

        entries = table.entry_indices[session_indices]
        prompts = None if table.prompts is None else table.prompts[entries]
        features, novelty_features, patches = self.finish_pass(
            state, resolution, prompts, with_patches=table.patch_centroids is not None
        )
        if patches is not None:
            features = table.append_patch_features(features, patches, entries)
        novelty_distances = routes.distances
        if novelty_features is not None and table.novelty_centroids is not None:
            novelty_distances = table.compute_novelty_distances(novelty_features, entries)
        log_probabilities, log_anomaly_scores = table.compute_log_probabilities(features, routes, is_named)
        padded = F.pad(log_probabilities, (0, TOP_CLASS_COUNT), value=-torch.inf)
        top_log_probabilities, top_columns = padded.topk(TOP_CLASS_COUNT)
        scalars = torch.stack([*columns, novelty_distances, log_anomaly_scores], dim=1)
        output = torch.cat([scalars, top_log_probabilities.exp(), top_columns.float()], dim=1)
        return PassResult(output, routes, features)
