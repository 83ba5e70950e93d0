"""Selects the features and the resolution of a `one-pass` session on held-out groups of images."""

from collections.abc import Callable, Sequence

from torch import Tensor

from sprompts.core.names import get_name_key
from sprompts.core.prediction import ANOMALY_LABEL
from sprompts.errors import SpromptsError
from sprompts.inference.class_statistics import ClassStatistics
from sprompts.methods.one_pass.candidate import Candidate, Recipe
from sprompts.methods.one_pass.head_fitter import HeadFitter, select_reference_class
from sprompts.methods.one_pass.sample_encoder import SampleEncoder
from sprompts.training.context import MIN_REPRESENTATIVE_CLASS_COUNT

# A costlier recipe is tried only if the best so far has this balanced error rate and this many errors.
MIN_ERROR_RATE = 0.04
MIN_RECIPE_ERROR_COUNT = 2
MIN_SUBJECT_ERROR_RATE = 0.1
"""Below this, a head that recognizes the subject gets patch features only along with a higher resolution."""
MIN_PATCH_LOSS_REDUCTION = 0.1
MIN_RESOLUTION_LOSS_REDUCTION = 0.08
MIN_DEFECT_GROUP_COUNT = 10
"""With fewer groups of abnormal images, validation cannot show what resolution the defects need."""
MIN_NORMAL_COUNT = 5
"""Fewer images of a new normal class cannot calibrate a threshold."""

type EncoderFactory = Callable[[int, Tensor | None], SampleEncoder]
"""Returns an encoder of the batch for a resolution and prompts."""


class RecipeSelector:
    """Starts from the parent's recipe or the cheapest, and keeps each costlier one that validates better.

    Args:
        fitter: Builds and fits the recipes.
        create_encoder: Supplies their encoders.
        routing_resolution: The resolution of the cheapest recipe.

    Attributes:
        inherited: The recipe whose features the parent's statistics describe.
        parent_features: Of the leading samples, as the parent computes them. None without a parent.
    """

    def __init__(self, fitter: HeadFitter, create_encoder: EncoderFactory, routing_resolution: int) -> None:
        self._fitter = fitter
        self._create_encoder = create_encoder
        self._context = context = fitter.context
        self._has_normal_centroids = False
        self.parent_features: Tensor | None = None
        self._check_normal_class()
        parent = context.parent
        if parent is None:
            self.inherited = fitter.build_pooled_recipe(create_encoder(routing_resolution, None))
            return
        encoder = create_encoder(parent.resolution, parent.prompts)
        if parent.patch_centroids is None:
            self.inherited = fitter.build_pooled_recipe(encoder)
            self.parent_features = fitter.encode_fit_samples(self.inherited)
            return
        reference_index = context.parent_normal_index
        if reference_index is None:
            assert context.parent_statistics is not None
            reference_index = select_reference_class(context.parent_statistics)
        self._has_normal_centroids = context.normal_index == reference_index
        keeps_reference = self._has_normal_centroids or context.normal_index is None
        if not keeps_reference:
            self._check_known_classes()
        self.inherited, self.parent_features = fitter.inherit_patch_recipe(
            encoder, parent.patch_centroids, reference_index if keeps_reference else None
        )

    def select_recipe(self, detail_resolutions: Sequence[int], *, may_compare: bool) -> Recipe:
        """Try patch features, and then each higher resolution while small cues may remain to be found.

        Args:
            detail_resolutions: The higher resolutions that may be tried, in ascending order.
            may_compare: If false, the inherited recipe changes only as far as a normal class requires.
        """
        encoder = self.inherited.encoder
        resolutions = [resolution for resolution in detail_resolutions if resolution > encoder.resolution]
        recipe = self.inherited
        if self._context.normal_index is not None and not self._has_normal_centroids:
            if may_compare and resolutions and self._count_abnormal_groups() < MIN_DEFECT_GROUP_COUNT:
                return self._fitter.build_patch_recipe(self._create_encoder(resolutions[-1], encoder.prompts))
            recipe = self._fitter.build_patch_recipe(encoder)
        if not may_compare:
            return recipe

        best = self._fit_candidate(recipe)
        is_nearly_solved = (
            best.compute_balanced_error_rate() < MIN_SUBJECT_ERROR_RATE
            and self._fitter.recognizes_subject(best)
        )
        if _has_errors(best) and not is_nearly_solved and not recipe.patch_clustering:
            best = self._select_features(encoder)
        for resolution in resolutions:
            if not _has_errors(best):
                break
            candidate = self._select_features(self._create_encoder(resolution, encoder.prompts))
            # On a few groups, one of several losses near chance is lower by noise alone.
            if self._fitter.is_above_chance(candidate):
                best = _select_candidate(best, candidate, MIN_RESOLUTION_LOSS_REDUCTION)
            if self._fitter.recognizes_subject(candidate):
                break
        return best.recipe

    def map_parent_statistics(self, recipe: Recipe) -> ClassStatistics | None:
        """Map the parent's statistics from the features of the inherited recipe to those of `recipe`."""
        statistics = self._context.parent_statistics
        if statistics is None or recipe is self.inherited:
            return statistics
        source = self._fitter.select_head_features(self.inherited, self.inherited.leading_features)
        source = source[:, : statistics.means.shape[1]]
        target = self._fitter.select_head_features(recipe, recipe.leading_features)
        return statistics.resize(len(self._context.classes), source.shape[1]).map_features(source, target)

    def _fit_candidate(self, recipe: Recipe) -> Candidate:
        return self._fitter.fit_candidate(recipe, self.map_parent_statistics(recipe))

    def _select_features(self, encoder: SampleEncoder) -> Candidate:
        """Return the better of the candidates with and without patch features that the session may have."""
        fitter = self._fitter
        if self._context.normal_index is not None:
            return self._fit_candidate(fitter.build_patch_recipe(encoder))
        if not fitter.reads_all_pooled_features:
            return self._fit_candidate(fitter.build_pooled_recipe(encoder))
        with_patches = self._fit_candidate(fitter.build_patch_recipe(encoder))
        pooled = self._fit_candidate(fitter.build_pooled_recipe(encoder))
        return _select_candidate(pooled, with_patches, MIN_PATCH_LOSS_REDUCTION)

    def _check_normal_class(self) -> None:
        context = self._context
        if context.normal_index in (None, context.parent_normal_index):
            return
        name = context.classes[context.normal_index]
        if get_name_key(name) == ANOMALY_LABEL:
            raise SpromptsError(f"The normal class cannot be {name!r}, which is the label of its outliers.")
        normal_count = int((context.labels == context.normal_index).sum())
        if normal_count < MIN_NORMAL_COUNT:
            raise SpromptsError(
                f"The batch makes {name!r} the normal class, so it needs at least {MIN_NORMAL_COUNT} images "
                f"of that class, and has {normal_count}."
            )

    def _check_known_classes(self) -> None:
        """Raise unless the batch can map every known class's patch features to new patch centroids."""
        context = self._context
        assert context.normal_index is not None
        if missing_classes := context.list_underrepresented_classes():
            raise SpromptsError(
                f"The batch makes {context.classes[context.normal_index]!r} the normal class, which changes "
                f"the features of all classes, so it needs {MIN_REPRESENTATIVE_CLASS_COUNT} images of "
                f"{missing_classes[0]!r} too. With `fresh`, it would replace the earlier batches instead."
            )

    def _count_abnormal_groups(self) -> int:
        return len(self._fitter.groups[self._context.labels != self._context.normal_index].unique())


def _has_errors(candidate: Candidate) -> bool:
    error_count = int(candidate.get_error_mask().sum())
    return error_count >= MIN_RECIPE_ERROR_COUNT and candidate.compute_balanced_error_rate() >= MIN_ERROR_RATE


def _select_candidate(cheaper: Candidate, costlier: Candidate, min_loss_reduction: float) -> Candidate:
    max_loss = (1 - min_loss_reduction) * cheaper.compute_loss()
    return costlier if costlier.compute_loss() < max_loss else cheaper
