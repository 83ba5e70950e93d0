"""Builds the recipes of a `one-pass` session, and fits a head under each."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import batched

import torch
from torch import Tensor

from sprompts.backbones.loading import Backbone
from sprompts.backbones.split_vit import FEATURE_VECTOR_COUNT
from sprompts.core.options import Options
from sprompts.core.session_details import HeadConfig
from sprompts.gate.checks import is_significantly_above_chance
from sprompts.inference.class_statistics import ClassStatistics
from sprompts.inference.patch_features import PATCH_LAYER_COUNT, PatchCentroids
from sprompts.methods.one_pass.candidate import Candidate, Recipe
from sprompts.methods.one_pass.sample_encoder import SampleEncoder
from sprompts.training import ridge
from sprompts.training.context import TrainingContext
from sprompts.training.patch_clustering import PatchClustering, sample_patches
from sprompts.training.tensor_store import TensorStore

MAX_HEAD_BYTES = 560_000
"""A head with many classes reads fewer features, which bounds the size of a session."""
MAX_COMPARED_SAMPLES = 300
"""Recipes are compared on this many samples, so that a rejected one costs little for a large batch."""
FINAL_VECTOR_COUNT = 2
"""The leading features, the class token and the last mean patch, which describe an image's subject."""
PATCH_DISTANCE_WEIGHT = 0.25
"""The variance of the patch distances in the ridge fit, relative to that of the pooled features."""


@dataclass(frozen=True, kw_only=True)
class HeadFitter:
    """The parts of training that are the same for every recipe."""

    backbone: Backbone
    context: TrainingContext
    groups: Tensor
    """The group of each sample, by sample index."""
    options: Options
    batch_size: int

    @property
    def head_width(self) -> int:
        """The number of pooled features that a head may read within `MAX_HEAD_BYTES` of fp16 weights."""
        width = self.backbone.vit.width
        bytes_per_vector = 2 * width * len(self.context.classes)
        return width * min(FEATURE_VECTOR_COUNT, max(1, MAX_HEAD_BYTES // bytes_per_vector))

    @property
    def reads_all_pooled_features(self) -> bool:
        return self.head_width == FEATURE_VECTOR_COUNT * self.backbone.vit.width

    @property
    def _compared_indices(self) -> list[int]:
        return self.context.fit_indices[:MAX_COMPARED_SAMPLES]

    def build_pooled_recipe(self, encoder: SampleEncoder) -> Recipe:
        """Return the recipe that reads only the pooled features of `encoder`."""
        return Recipe(encoder, None, encoder.get_leading_features(len(self._compared_indices)))

    def build_patch_recipe(self, encoder: SampleEncoder) -> Recipe:
        """Return the recipe that also reads patch features, under centroids of this batch's patches."""
        with self._store_patches(encoder) as patch_store:
            reference_index = self.context.normal_index
            if reference_index is None:
                all_rows = range(len(self._compared_indices))
                recipe = self._cluster_patches(encoder, patch_store, all_rows, None)
                labels = self.context.labels[self._compared_indices]
                statistics = ClassStatistics.create_empty(
                    len(self.context.classes), PATCH_LAYER_COUNT, labels.device
                )
                distances = recipe.leading_features[:, -PATCH_LAYER_COUNT:].cpu()
                reference_index = select_reference_class(statistics.add_samples(distances, labels))
            return self._cluster_patches(encoder, patch_store, self._list_class_rows(reference_index), None)

    def inherit_patch_recipe(
        self, encoder: SampleEncoder, previous: PatchCentroids, reference_index: int | None
    ) -> tuple[Recipe, Tensor]:
        """Return a recipe that builds on the centroids `previous`, and the leading features under those.

        The patches of the class `reference_index` are merged into the recipe's centroids, unless it is None.
        """
        with self._store_patches(encoder) as patch_store:
            unchanged = self._cluster_patches(encoder, patch_store, [], previous)
            rows = [] if reference_index is None else self._list_class_rows(reference_index)
            recipe = self._cluster_patches(encoder, patch_store, rows, previous) if rows else unchanged
        return recipe, unchanged.leading_features

    def encode_fit_samples(self, recipe: Recipe) -> Tensor:
        """Return all features of `context.fit_indices` under `recipe`."""
        indices = self.context.fit_indices
        if recipe.patch_clustering is None:
            return recipe.encoder.get_leading_features(len(indices))
        other_indices = indices[len(recipe.leading_features) :]
        return torch.cat([recipe.leading_features, *self._iterate_features(recipe, other_indices)])

    def select_head_features(self, recipe: Recipe, features: Tensor) -> Tensor:
        """Return the leading columns of `features` that a head under `recipe` may read."""
        return features if recipe.patch_clustering else features[:, : self.head_width]

    def fit_candidate(
        self,
        recipe: Recipe,
        previous_statistics: ClassStatistics | None,
        *,
        fit_features: Tensor | None = None,
        config: HeadConfig | None = None,
        select_config: bool = True,
        validation_mask: Tensor | None = None,
    ) -> Candidate:
        """Fit a head under `recipe`.

        Args:
            recipe: Supplies the features.
            previous_statistics: The statistics of the domain's earlier batches, under `recipe`.
            fit_features: The result of `encode_fit_samples`, to fit all samples. If None, only the samples
                that recipes are compared on are fitted.
            config: The only configuration to consider. None means all.
            select_config, validation_mask: As in `ridge.fit_head`.
        """

        def encode_batches(indices: list[int]) -> Iterator[Tensor]:
            return (
                self.select_head_features(recipe, batch) for batch in self._iterate_features(recipe, indices)
            )

        features = self.select_head_features(
            recipe, recipe.leading_features if fit_features is None else fit_features
        )
        samples = self.context.collect_samples(
            features, self.groups, previous_statistics, None if fit_features is None else encode_batches
        )
        width = self.backbone.vit.width
        widths = [features.shape[1]]
        if recipe.patch_clustering is None:
            widths += [width, min(FINAL_VECTOR_COUNT * width, features.shape[1])]
        configs = ridge.list_head_configs(widths, include_zero_shot=self.backbone.has_text_tower)
        if features.shape[1] == FEATURE_VECTOR_COUNT * width:
            # Where textures or strokes decide the class, the final vectors only add noise.
            full_configs = [config for config in configs if config.width == features.shape[1]]
            configs += [replace(config, skipped_width=FINAL_VECTOR_COUNT * width) for config in full_configs]
        reads_patches = (config or configs[0]).width > FEATURE_VECTOR_COUNT * width
        fit = samples.fit_head(
            [config] if config else configs,
            zero_shot_head=self._build_zero_shot_head(features),
            validation_mask=validation_mask,
            select_config=select_config,
            feature_weights=self._get_patch_feature_weights() if reads_patches else None,
        )
        return Candidate(recipe, samples, fit)

    def recognizes_subject(self, candidate: Candidate) -> bool:
        """Return whether `candidate` reads only the final vectors, and is significantly above chance.

        Such a candidate gains little from prompts or from a further step in resolution.
        """
        reads_final_vectors = candidate.fit.config.width <= FINAL_VECTOR_COUNT * self.backbone.vit.width
        return reads_final_vectors and self.is_above_chance(candidate)

    def is_above_chance(self, candidate: Candidate) -> bool:
        """Return whether the held-out predictions of `candidate` are strong evidence against guessing."""
        predictions = candidate.fit.get_held_out_predictions()
        rows = self.context.build_validation_rows(predictions, None, candidate.samples.groups)
        return is_significantly_above_chance(rows)

    def get_inherited_config(self, recipe: Recipe) -> HeadConfig:
        """Return the parent's configuration, for a batch that is too small to select one."""
        parent = self.context.parent
        assert parent is not None
        max_width = self.select_head_features(recipe, recipe.leading_features).shape[1]
        return replace(
            parent.head_config,
            width=min(max_width, parent.head_config.width),
            skipped_width=parent.head_config.skipped_width if parent.head_config.width <= max_width else 0,
            zero_shot_class_count=parent.head_config.zero_shot_class_count or len(parent.head.bias),
        )

    @contextmanager
    def _store_patches(self, encoder: SampleEncoder) -> Iterator[TensorStore]:
        """Yield the patches of the compared samples."""
        with TensorStore(self.options.scratch, self.context.device) as patch_store:
            encoder.store_leading_patches(len(self._compared_indices), patch_store)
            yield patch_store

    def _list_class_rows(self, class_index: int) -> list[int]:
        """Return the rows of one class among the compared samples."""
        return (self.context.labels[self._compared_indices] == class_index).nonzero()[:, 0].tolist()

    def _cluster_patches(
        self,
        encoder: SampleEncoder,
        patch_store: TensorStore,
        rows: Sequence[int],
        previous: PatchCentroids | None,
    ) -> Recipe:
        """Return the recipe whose centroids cluster `previous` and the patches at `rows` of `patch_store`."""
        groups = self.groups[self._compared_indices]
        samples = [sample_patches(patch_store[row], len(rows), self.context.generator) for row in rows]
        clustering = PatchClustering.fit(samples, groups[list(rows)], previous)
        patch_features = [
            clustering.compute_held_out_features(patch_store.stack_rows(batch), groups[list(batch)])
            for batch in batched(range(len(groups)), self.batch_size)
        ]
        pooled_features = encoder.get_leading_features(len(groups))
        return Recipe(encoder, clustering, torch.cat([pooled_features, torch.cat(patch_features)], dim=1))

    def _iterate_features(self, recipe: Recipe, indices: Sequence[int]) -> Iterator[Tensor]:
        clustering = recipe.patch_clustering
        start = 0
        for features, _, patches in recipe.encoder.iterate_encodings(indices, with_patches=bool(clustering)):
            if clustering and patches is not None:
                groups = self.groups[list(indices[start : start + len(features)])]
                features = torch.cat([features, clustering.compute_held_out_features(patches, groups)], dim=1)
            start += len(features)
            yield features

    def _get_patch_feature_weights(self) -> Tensor:
        width = self.backbone.vit.width
        block_widths = torch.tensor(
            [FEATURE_VECTOR_COUNT * width, PATCH_LAYER_COUNT * width, PATCH_LAYER_COUNT]
        )
        block_weights = torch.tensor([1, 1, PATCH_DISTANCE_WEIGHT])
        return (block_weights / block_widths).repeat_interleave(block_widths).to(self.context.device)

    def _build_zero_shot_head(self, features: Tensor) -> Tensor | None:
        """Return weights [ViT width, classes] that approximate CLIP's logits, or None for other models.

        CLIP's logits are cosines. Dividing by the batch's mean norm instead of each image's makes them linear
        in the features, so they can be added to the head.
        """
        text_encoder = self.backbone.text_encoder
        if text_encoder is None:
            return None
        projection = text_encoder.image_projection
        mean_norm = (features[:, : self.backbone.vit.width] @ projection).norm(dim=1).mean()
        class_embeddings = text_encoder.get_class_embeddings(self.context.classes)
        return projection @ class_embeddings.T * text_encoder.logit_scale / mean_norm


def select_reference_class(statistics: ClassStatistics) -> int:
    """Return the frequent class with the smallest patch distances, the last features of `statistics`."""
    distances = statistics.means[:, -PATCH_LAYER_COUNT:].sum(1)
    is_frequent = statistics.counts >= statistics.counts.max() / 4
    return int(distances.where(is_frequent, torch.inf).argmin())
