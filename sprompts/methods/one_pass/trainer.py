"""Trains a `one-pass` session: selects its recipe, tunes its prompts, fits its heads and assembles it."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from sprompts.backbones.loading import Backbone
from sprompts.backbones.split_vit import SplitVit
from sprompts.core.gate_decision import ValidationRow
from sprompts.core.options import Options
from sprompts.core.session_details import ValidationMetrics
from sprompts.gate.checks import is_significantly_above_chance
from sprompts.inference.class_statistics import ClassStatistics
from sprompts.inference.session_weights import AnomalyModel, SessionLayout, SessionWeights, SharedKnowledge
from sprompts.methods.one_pass.anomaly_fitter import AnomalyFitter, detect_outliers, label_outliers
from sprompts.methods.one_pass.candidate import MIN_VALIDATION_COUNT, Candidate, Recipe
from sprompts.methods.one_pass.head_fitter import HeadFitter
from sprompts.methods.one_pass.prompt_tuning import tune_prompts
from sprompts.methods.one_pass.prompt_validation import select_prompt_validation_rows
from sprompts.methods.one_pass.recipe_selection import RecipeSelector
from sprompts.methods.one_pass.sample_encoder import SampleEncoder, TokenSource, read_stored_tokens
from sprompts.routing.clustering import CentroidSet, fit_centroids
from sprompts.training import ridge
from sprompts.training.context import TrainingContext, TrainingResult
from sprompts.training.tensor_store import TensorStore

NOVELTY_RADIUS_QUANTILE = 0.93
"""The fraction of a session's own images that are not novel. A higher one would miss some new styles."""
MAX_SHARED_VALUES = 140_000
"""Bounds the class means that a session shares, and separately its scatter directions."""
DEFAULT_MARGIN = 4.0
"""The margin of a session that has no held-out prediction."""
MIN_PROMPT_LOSS_REDUCTION = 0.1
"""Tuned prompts must lower the validation loss by this fraction. Less may be noise, and they may overfit."""

# The overall progress at the end of each stage. Encoding with the tuned prompts takes the remainder.
SHARED_BLOCKS_PROGRESS = 0.2
BASELINE_PROGRESS = 0.6
PROMPT_TUNING_PROGRESS = 0.9


class SessionTrainer:
    """Trains one session from a batch whose routing features are known.

    Args:
        backbone: The backbone of `resolution`.
        split_vit: Runs that backbone.
        layout: What a session may be.
        context: The batch.
        groups: The group of each sample, by sample index.
        resolution: The resolution at which the session's images are routed.
        token_store: The output of the shared blocks at `resolution`, by sample index.
        covers_parent: Whether the batch has every kind of image that the parent has.
        detail_resolutions: The higher resolutions that may be tried, in ascending order.
        get_token_source: Returns the source of the shared blocks' output at a higher resolution.
        options: The training options.
        batch_size: Images per forward pass.
    """

    def __init__(
        self,
        *,
        backbone: Backbone,
        split_vit: SplitVit,
        layout: SessionLayout,
        context: TrainingContext,
        groups: Tensor,
        resolution: int,
        token_store: TensorStore,
        covers_parent: bool,
        detail_resolutions: Sequence[int],
        get_token_source: Callable[[int], TokenSource],
        options: Options,
        batch_size: int,
    ) -> None:
        self._fitter = HeadFitter(
            backbone=backbone, context=context, groups=groups, options=options, batch_size=batch_size
        )
        self._split_vit = split_vit
        self._layout = layout
        self._context = context
        self._routing_resolution = resolution
        self._token_store = token_store
        self._covers_parent = covers_parent
        self._detail_resolutions = detail_resolutions
        self._get_token_source = get_token_source
        self._options = options
        self._progress = SHARED_BLOCKS_PROGRESS
        self._stage_end = BASELINE_PROGRESS

    def train_session(self, routing_centroids: Mapping[int, CentroidSet]) -> TrainingResult:
        """Select a recipe, fit the heads to all samples, and return a session with `routing_centroids`."""
        context = self._context
        selector = RecipeSelector(self._fitter, self._create_encoder, self._routing_resolution)
        is_photo_session = self._routing_resolution == max(self._layout.routing_resolutions)
        # Another recipe has features only for the kinds of image in this batch, and would forget the others.
        may_compare = is_photo_session and context.is_representative and self._covers_parent
        recipe = selector.select_recipe(self._detail_resolutions, may_compare=may_compare)
        features = self._fitter.encode_fit_samples(recipe)
        best = self._fitter.fit_candidate(
            recipe,
            selector.map_parent_statistics(recipe),
            fit_features=features,
            config=None if context.can_select_head_config else self._fitter.get_inherited_config(recipe),
            # The loss of a single class is 0 under every configuration.
            select_config=context.can_select_head_config and len(context.classes) > 1,
        )
        predictions = best.fit.get_held_out_predictions()
        metrics = ValidationMetrics(accuracy=_compute_accuracy(predictions, best.samples.labels))
        validation_mask = None
        if recipe.encoder.resolution == self._routing_resolution:
            validation_mask = select_prompt_validation_rows(self._fitter, best)
        if validation_mask is not None and (tuned := self._tune_prompts(selector, best, validation_mask)):
            # The prompts were trained on other rows and selected on these, which must be significant.
            tuned_predictions = tuned.fit.get_held_out_predictions().where(
                validation_mask, ridge.NO_PREDICTION
            )
            metrics = ValidationMetrics(
                accuracy=_compute_accuracy(tuned_predictions, tuned.samples.labels),
                prompts_tuned=True,
                accuracy_before_prompts=metrics.accuracy,
            )
            if is_significantly_above_chance(self._build_rows(tuned, tuned_predictions, None)):
                predictions = tuned_predictions
            best = tuned
            features = self._fitter.encode_fit_samples(tuned.recipe)

        statistics = best.samples.compute_total_statistics()
        anomaly_model = None
        if context.normal_index is not None:
            anomaly_model, predictions = self._fit_anomaly_model(best, statistics, predictions)
            metrics = ValidationMetrics(accuracy=_compute_accuracy(predictions, best.samples.labels))
        clustering = best.recipe.patch_clustering
        weights = SessionWeights(
            resolution=best.recipe.encoder.resolution,
            prompts=best.recipe.encoder.prompts,
            head=best.fit.head,
            head_config=best.fit.config,
            routing_centroids=routing_centroids,
            novelty_centroids=self._fit_novelty_centroids(best.recipe, features),
            patch_centroids=clustering.centroids if clustering else None,
            anomaly_model=anomaly_model,
            shared=self._extract_shared_knowledge(best, statistics),
        )
        parent_predictions = self._predict_with_parent(selector.parent_features, best.samples.labels)
        return TrainingResult(
            weights=weights,
            statistics=statistics,
            validation_rows=self._build_rows(best, predictions, parent_predictions),
            validation_metrics=metrics,
        )

    def _create_encoder(self, resolution: int, prompts: Tensor | None) -> SampleEncoder:
        if resolution == self._routing_resolution:
            token_source = read_stored_tokens(self._token_store, self._fitter.batch_size)
        else:
            token_source = self._get_token_source(resolution)
        order = self._context.stratified_indices
        return SampleEncoder(self._split_vit, resolution, prompts, token_source, order, self._report_step)

    def _report_step(self, image_count: int) -> None:
        """Approach the end of the stage, whose number of passes is not known in advance."""
        self._context.report_progress(self._progress)
        self._progress += (self._stage_end - self._progress) * min(1, image_count / len(self._context)) / 2

    def _predict_with_parent(self, features: Tensor | None, labels: Tensor) -> Tensor | None:
        """Return the parent's predictions for the leading samples' `features`, with its outliers labeled."""
        context = self._context
        parent = context.parent
        if parent is None or features is None:
            return None
        predictions = parent.head(features).argmax(1)
        if parent.anomaly_model is None or context.parent_normal_index is None:
            return predictions
        is_outlier = detect_outliers(parent.anomaly_model, features)
        return label_outliers(
            predictions,
            is_outlier,
            labels[: len(features)],
            context.parent_normal_index,
            len(context.classes),
        )

    def _tune_prompts(
        self, selector: RecipeSelector, baseline: Candidate, validation_mask: Tensor
    ) -> Candidate | None:
        """Return a candidate with tuned prompts, or None unless it beats `baseline` on `validation_mask`."""
        context = self._context
        samples = baseline.samples
        is_held_out = torch.isin(self._fitter.groups, samples.groups[validation_mask].cpu()).tolist()
        prompts = tune_prompts(
            split_vit=self._split_vit,
            context=context,
            token_store=self._token_store,
            train_indices=[index for index in context.stratified_indices if not is_held_out[index]],
            validation_indices=[index for index in context.fit_indices if is_held_out[index]],
            initial_features=samples.features[~validation_mask, : baseline.fit.config.width],
            initial_labels=samples.labels[~validation_mask],
            options=self._options,
            report_progress=context.create_stage_reporter(BASELINE_PROGRESS, PROMPT_TUNING_PROGRESS),
        )
        if prompts is None:
            return None
        self._progress = PROMPT_TUNING_PROGRESS
        self._stage_end = 1.0
        recipe = self._fitter.build_pooled_recipe(self._create_encoder(self._routing_resolution, prompts))
        # The few validation samples select only the scale. Selecting more would bias the loss toward prompts.
        tuned = self._fitter.fit_candidate(
            recipe,
            selector.map_parent_statistics(recipe),
            fit_features=self._fitter.encode_fit_samples(recipe),
            config=baseline.fit.config,
            validation_mask=validation_mask,
        )
        max_loss = (1 - MIN_PROMPT_LOSS_REDUCTION) * baseline.compute_loss(validation_mask)
        return tuned if tuned.compute_loss(validation_mask) < max_loss else None

    def _fit_anomaly_model(
        self, candidate: Candidate, statistics: ClassStatistics, predictions: Tensor
    ) -> tuple[AnomalyModel, Tensor]:
        """Return the anomaly model, and the held-out `predictions` with the outliers labeled."""
        context = self._context
        parent = context.parent
        assert context.normal_index is not None
        has_parent_features = (
            parent
            and context.normal_index == context.parent_normal_index
            and parent.resolution == candidate.recipe.encoder.resolution
        )
        fitter = AnomalyFitter(
            samples=candidate.samples,
            normal_index=context.normal_index,
            pooled_width=max(self._layout.head_widths),
            previous=parent.anomaly_model if parent and has_parent_features else None,
        )
        predictions = label_outliers(
            predictions,
            fitter.find_held_out_outliers(),
            candidate.samples.labels,
            context.normal_index,
            len(context.classes),
        )
        return fitter.fit_model(statistics), predictions

    def _extract_shared_knowledge(
        self, candidate: Candidate, statistics: ClassStatistics
    ) -> SharedKnowledge | None:
        """Return None for features that other sessions do not have, or for too many classes."""
        width = self._layout.resolutions[candidate.recipe.encoder.resolution].shared_width
        class_count = len(statistics.counts)
        if candidate.recipe.encoder.prompts is not None or class_count * width > MAX_SHARED_VALUES:
            return None
        parent = self._context.parent
        margin = candidate.compute_margin()
        if parent and parent.shared and not self._context.can_select_head_config:
            margin = parent.shared.margin
        shared_statistics = statistics.resize(class_count, width).truncate_rank(MAX_SHARED_VALUES // width)
        return SharedKnowledge(
            shared_statistics, torch.tensor([DEFAULT_MARGIN]) if margin is None else margin
        )

    def _fit_novelty_centroids(self, recipe: Recipe, features: Tensor) -> CentroidSet | None:
        """Return the novelty centroids, or None if neither the parent nor the batch can provide them."""
        parent = self._context.parent
        encoder = recipe.encoder
        # The parent's centroids are valid only for its own prompts and resolution.
        has_parent_features = (
            parent and parent.prompts is encoder.prompts and parent.resolution == encoder.resolution
        )
        previous = parent.novelty_centroids if parent and has_parent_features else None
        if previous is None and not self._context.is_representative:
            return None
        return fit_centroids(
            self._split_vit.get_novelty_features(features[:, : max(self._layout.head_widths)]),
            self._context.device,
            previous=previous,
            radius_quantile=NOVELTY_RADIUS_QUANTILE,
        )

    def _build_rows(
        self, candidate: Candidate, predictions: Tensor, parent_predictions: Tensor | None
    ) -> list[ValidationRow]:
        return self._context.build_validation_rows(predictions, parent_predictions, candidate.samples.groups)


def _compute_accuracy(predictions: Tensor, labels: Tensor) -> float | None:
    """Return the accuracy of the held-out `predictions`, or None for fewer than `MIN_VALIDATION_COUNT`."""
    is_correct = (predictions == labels)[predictions != ridge.NO_PREDICTION]
    return float(is_correct.float().mean()) if len(is_correct) >= MIN_VALIDATION_COUNT else None
