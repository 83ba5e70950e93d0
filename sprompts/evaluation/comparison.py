"""Compares methods on a dataset. This is `sprompts evaluate` without dataset loading and output."""

import gc
import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from sprompts.backbones import open_clip_loader
from sprompts.backbones.sources import resolve_backbone_name
from sprompts.core.batch_limits import check_batch_size
from sprompts.core.progress import ProgressCallback
from sprompts.errors import SpromptsError
from sprompts.evaluation.cache.workspace import Workspace
from sprompts.evaluation.datasets.dataset import Dataset
from sprompts.evaluation.evaluation_set import NO_INDEX, EvaluationSet
from sprompts.evaluation.method_specs import METHOD_KINDS, MethodSpec
from sprompts.evaluation.metrics.aggregation import compute_metrics
from sprompts.evaluation.results import MethodMetrics
from sprompts.evaluation.run_output import RunOutput
from sprompts.evaluation.runners.baseline_runner import BaselineRunner
from sprompts.evaluation.runners.context import DatasetFingerprints, RunContext
from sprompts.evaluation.runners.session_runner import SessionRunner
from sprompts.hardware.openmp import release_openmp_threads

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Comparison:
    results: list[MethodMetrics]
    failures: dict[str, str]
    """The error message of each method that failed, by method name."""


@release_openmp_threads()
def compare_methods(
    dataset: Dataset,
    specs: Sequence[MethodSpec],
    workspace: Workspace,
    *,
    routing_rules: Sequence[str] = (),
    seed_count: int = 1,
    include_embeddings: bool = True,
    progress: ProgressCallback = lambda stage, fraction: None,
) -> Comparison:
    """Train and test each method on `dataset`. A method that fails does not stop the others.

    Args:
        dataset: The domains to learn, in order, and to test on.
        specs: The methods to compare.
        workspace: Caches each finished stage, so that an interrupted comparison resumes.
        routing_rules: The ablations to apply to each routing method, such as `vote` or `centroids=3`.
        seed_count: The number of runs per method, with seeds from 0.
        include_embeddings: Whether to compute t-SNE embeddings, which takes seconds per method.
        progress: Receives the current stage and its completed fraction.

    Raises:
        SpromptsError: If a method cannot run on its backbone or on `dataset`.
    """
    _check_compatibility(dataset, specs)
    evaluation_set = EvaluationSet(dataset)
    fingerprints = DatasetFingerprints(evaluation_set)
    if "oracle" in routing_rules and (evaluation_set.session_ids == NO_INDEX).all():
        logger.warning("Skipping the routing rule oracle: no learned domain has test images.")
        routing_rules = [rule for rule in routing_rules if rule != "oracle"]

    def run_method(spec: MethodSpec, seed: int) -> RunOutput:
        run_name = f"{spec.name}, seed {seed}" if seed_count > 1 else spec.name
        options = replace(spec.options, seed=seed, scratch=workspace.directory)
        context = RunContext(
            spec=replace(spec, options=options),
            evaluation_set=evaluation_set,
            fingerprints=fingerprints,
            workspace=workspace,
            progress=lambda stage, fraction: progress(f"{run_name}: {stage}", fraction),
        )
        context.progress("loading", 0)
        gc.collect()  # Free any backbone that a reference cycle retains before another is loaded.
        if METHOD_KINDS[spec.kind].uses_routing:
            return SessionRunner(context, routing_rules).run()
        return BaselineRunner(context).run()

    outputs = {}
    failures = {}
    for spec in specs:
        try:
            outputs[spec.name] = [run_method(spec, seed) for seed in range(seed_count)]
        except SpromptsError as error:
            failures[spec.name] = str(error)
    progress("Computing metrics", 0)
    results = compute_metrics(evaluation_set, outputs, include_embeddings=include_embeddings)
    return Comparison(results, failures)


def check_backbones(specs: Sequence[MethodSpec]) -> None:
    """Raise `SpromptsError` if a method cannot run on its backbone. No weights are loaded."""
    for spec in specs:
        backbone_name = spec.options.backbone_name
        if METHOD_KINDS[spec.kind].needs_text_tower and not open_clip_loader.is_known_model(
            resolve_backbone_name(backbone_name)
        ):
            raise SpromptsError(f"Method {spec.kind} needs a CLIP backbone, which {backbone_name} is not.")


def _check_compatibility(dataset: Dataset, specs: Sequence[MethodSpec]) -> None:
    """Fail before any training, instead of after the hours that earlier methods may take."""
    check_backbones(specs)
    for spec in specs:
        if not METHOD_KINDS[spec.kind].uses_routing:
            continue
        for domain in dataset.learned:
            class_counts = Counter(file.label for file in domain.train)
            if reason := check_batch_size(
                class_counts, normal_class=spec.select_normal_class(dataset.normal_class)
            ):
                raise SpromptsError(f"Method {spec.kind} cannot learn {domain.name!r}: {reason}.")
