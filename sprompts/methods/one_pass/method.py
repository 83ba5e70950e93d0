"""`one-pass`: routes halfway through the backbone, then finishes the same pass with the session's prompts."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain

import torch
from torch import Tensor

from sprompts.backbones.loading import Backbone
from sprompts.backbones.split_vit import FEATURE_VECTOR_COUNT, SplitVit
from sprompts.backbones.vit import Vit
from sprompts.core.identity import ModelIdentity
from sprompts.core.options import Options
from sprompts.data.loaded_image import LoadedImage
from sprompts.inference.encoder import Encoding, ImagePreparer
from sprompts.inference.patch_features import get_patch_feature_width
from sprompts.inference.session_weights import ResolutionLayout, SessionLayout
from sprompts.inference.snapshot import RevisionSnapshot
from sprompts.methods.base import Method
from sprompts.methods.one_pass.prompt_tuning import PROMPT_LENGTH
from sprompts.methods.one_pass.resolutions import Resolutions
from sprompts.methods.one_pass.trainer import SHARED_BLOCKS_PROGRESS, SessionTrainer
from sprompts.training.context import TrainingContext, TrainingResult
from sprompts.training.grouping import find_groups
from sprompts.training.tensor_store import TensorStore

PROBE_COUNT = 60
"""The number of images that select a session's routing resolution and fit its centroids at the other one."""
MAX_UPSCALING = 1.1
"""A session may use a resolution up to this multiple of the longer side of its larger images."""


class OnePass(Method):
    """The default method. Thumbnails and photos each have a resolution and, in a pair, their own backbone.

    Args:
        backbone: The frozen encoders.
        options: `speed` selects the resolutions.
        create_split_vit: Returns what runs the two halves of a ViT. A subclass can cache or observe them.
    """

    def __init__(
        self, backbone: Backbone, options: Options, *, create_split_vit: Callable[[Vit], SplitVit] = SplitVit
    ) -> None:
        super().__init__(backbone, options)
        self._thumbnail_backbone = backbone.thumbnail_backbone or backbone
        self.resolutions = Resolutions.from_backbones(self._thumbnail_backbone.vit, self.vit, options.speed)
        thumbnail, photo, details = self.resolutions
        self._split_vits = dict.fromkeys((photo, *details), create_split_vit(self.vit))
        self._split_vits[thumbnail] = create_split_vit(self._thumbnail_backbone.vit)

    @staticmethod
    def allows_int8(options: Options) -> bool:
        return options.speed != "exact"

    def describe_preprocessing(self) -> str:
        return f"whole frame at {self.resolutions.photo} px, thumbnails at {self.resolutions.thumbnail} px"

    def get_identity(self) -> ModelIdentity:
        return replace(super().get_identity(), speed=self.options.speed)

    def get_backbone(self, resolution: int) -> Backbone:
        return self._thumbnail_backbone if resolution == self.resolutions.thumbnail else self.backbone

    def get_session_layout(self) -> SessionLayout:
        width = self.vit.width
        full_width = FEATURE_VECTOR_COUNT * width
        resolutions = {
            resolution: ResolutionLayout(
                routing_resolution=min(resolution, self.resolutions.photo),
                prompt_shapes={None, split_vit.get_prompt_shape(PROMPT_LENGTH)},
                # Only the class token transfers between photos. Thumbnails differ in lower-level features.
                shared_width=full_width if resolution < self.resolutions.photo else width,
            )
            for resolution, split_vit in self._split_vits.items()
        }
        return SessionLayout(
            resolutions=resolutions,
            centroid_width=2 * width,
            head_widths=range(width, full_width + 1, width),
            patch_head_width=full_width + get_patch_feature_width(width),
        )

    def get_image_preparer(self, snapshot: RevisionSnapshot) -> ImagePreparer:
        return self.pixel_loader.get_load_function([self.resolutions.photo, *snapshot.tables])

    def select_routing_resolution(self, image: LoadedImage, snapshot: RevisionSnapshot) -> int:
        resolution = self.resolutions.select_by_size(image.width, image.height)
        return (
            resolution
            if resolution in snapshot.routers
            else max(snapshot.routers, default=self.resolutions.photo)
        )

    def start_pass(self, pixels: Tensor) -> Tensor:
        return self._split_vits[pixels.shape[1]].run_shared_blocks(pixels)

    def get_routing_features(self, state: Tensor, resolution: int) -> Tensor:
        return self._split_vits[resolution].get_routing_features(state)

    def finish_pass(
        self, state: Tensor, resolution: int, prompts: Tensor | None, with_patches: bool
    ) -> Encoding:
        split_vit = self._split_vits[resolution]
        patches = None
        if with_patches:
            features, patches = split_vit.run_prompted_blocks_with_patches(state, prompts)
        else:
            features = split_vit.run_prompted_blocks(state, prompts)
        return Encoding(features, split_vit.get_novelty_features(features), patches)

    def compute_routing_features(self, context: TrainingContext) -> Tensor:
        probes = self._load_probes(context)
        resolution = self._select_session_routing_resolution(context, probes.values())
        return self._compute_routing_features(context, probes, resolution, range(len(context)))

    def train_session(self, context: TrainingContext) -> TrainingResult:
        probes = self._load_probes(context)
        resolution = self._select_session_routing_resolution(context, probes.values())
        with TensorStore(self.options.scratch, self.device) as token_store:
            feature_batches = []
            encoded_count = 0
            for tokens in self._iterate_shared_tokens(context, probes, resolution, range(len(context))):
                context.report_progress(SHARED_BLOCKS_PROGRESS * encoded_count / len(context))
                encoded_count += len(tokens)
                token_store.extend(tokens.bfloat16())
                feature_batches.append(self.get_routing_features(tokens, resolution).half().cpu())
            features = torch.cat(feature_batches)
            routing_centroids = {
                resolution: context.fit_routing_centroids(features[context.stratified_indices], resolution)
            }
            for other_resolution in {self.resolutions.thumbnail, self.resolutions.photo} - {resolution}:
                other_features = self._compute_routing_features(
                    context, probes, other_resolution, list(probes)
                )
                routing_centroids[other_resolution] = context.fit_routing_centroids(
                    other_features, other_resolution
                )

            trainer = SessionTrainer(
                backbone=self.get_backbone(resolution),
                split_vit=self._split_vits[resolution],
                layout=self.get_session_layout(),
                context=context,
                groups=find_groups(features, context.labels, context.group_names, context.fit_indices),
                resolution=resolution,
                token_store=token_store,
                covers_parent=context.covers_parent(features[context.fit_indices], resolution),
                detail_resolutions=self._list_detail_resolutions(resolution, probes.values()),
                get_token_source=lambda detail: partial(self._iterate_shared_tokens, context, probes, detail),
                options=self.options,
                batch_size=context.reduce_batch_size(self.batch_size),
            )
            return trainer.train_session(routing_centroids)

    def _select_session_routing_resolution(
        self, context: TrainingContext, probes: Collection[LoadedImage]
    ) -> int:
        """Return the parent's, or else the thumbnail resolution if 90% of `probes` are thumbnails."""
        thumbnail, photo, _ = self.resolutions
        if context.parent:
            return min(context.parent.resolution, photo)
        photo_count = sum(
            self.resolutions.select_by_size(probe.width, probe.height) == photo for probe in probes
        )
        return photo if photo_count > len(probes) / 10 else thumbnail

    def _list_detail_resolutions(self, routing_resolution: int, probes: Collection[LoadedImage]) -> list[int]:
        """Return the higher resolutions that the upper quartile of `probes` has enough pixels for."""
        if routing_resolution != self.resolutions.photo:
            return []
        lengths = sorted(max(probe.width, probe.height) for probe in probes)
        max_resolution = MAX_UPSCALING * lengths[3 * len(lengths) // 4]
        return [resolution for resolution in self.resolutions.details if resolution <= max_resolution]

    def _load_probes(self, context: TrainingContext) -> dict[int, LoadedImage]:
        """Load up to `PROBE_COUNT` samples, and return them by sample index in ascending order."""
        indices = sorted(context.stratified_indices[:PROBE_COUNT])
        load_image = self.pixel_loader.get_load_function([self.resolutions.photo])
        batch_size = context.reduce_batch_size(self.batch_size)
        batches = self.prefetch_batches(load_image, map(context.read_image, indices), batch_size)
        return dict(zip(indices, chain.from_iterable(batches), strict=True))

    def _compute_routing_features(
        self,
        context: TrainingContext,
        probes: Mapping[int, LoadedImage],
        resolution: int,
        indices: Sequence[int],
    ) -> Tensor:
        token_batches = self._iterate_shared_tokens(context, probes, resolution, indices)
        return torch.cat([self.get_routing_features(tokens, resolution).cpu() for tokens in token_batches])

    def _iterate_shared_tokens(
        self,
        context: TrainingContext,
        probes: Mapping[int, LoadedImage],
        resolution: int,
        indices: Sequence[int],
    ) -> Iterator[Tensor]:
        """Yield the shared blocks' output for the samples at `indices` in batches, reusing `probes`."""
        load_file = self.pixel_loader.get_load_function([self.resolutions.photo, resolution])

        def load_sample(image: LoadedImage | bytes) -> LoadedImage:
            return image if isinstance(image, LoadedImage) else load_file(image)

        images = (probes.get(index) or context.read_image(index) for index in indices)
        for batch in self.prefetch_batches(load_sample, images, context.reduce_batch_size(self.batch_size)):
            yield self.start_pass(self.pixel_loader.stack_pixels(batch, resolution))
