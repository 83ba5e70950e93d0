"""The inputs of a run: one method with one seed on one evaluation set."""

from dataclasses import dataclass, replace
from functools import cached_property

from sprompts.core.progress import ProgressCallback
from sprompts.evaluation.cache.fingerprints import compute_fingerprint, fingerprint_labeled_files
from sprompts.evaluation.cache.workspace import Workspace
from sprompts.evaluation.evaluation_set import EvaluationSet
from sprompts.evaluation.method_specs import MethodSpec
from sprompts.evaluation.speed import timing


@dataclass(frozen=True)
class DatasetFingerprints:
    """Fingerprints of the images, labels and groups, computed on first use and shared by all runs."""

    evaluation_set: EvaluationSet

    @cached_property
    def train_by_step(self) -> list[str]:
        normal_class = self.evaluation_set.normal_class
        return [
            compute_fingerprint(domain.name, normal_class, fingerprint_labeled_files(domain.train))
            for domain in self.evaluation_set.learned_domains
        ]

    @cached_property
    def test(self) -> str:
        files_fingerprint = fingerprint_labeled_files(self.evaluation_set.files)
        return compute_fingerprint(self.evaluation_set.domain_slices, files_fingerprint)


@dataclass(frozen=True)
class RunContext:
    """Everything that a runner needs. The seed is `spec.options.seed`."""

    spec: MethodSpec
    evaluation_set: EvaluationSet
    fingerprints: DatasetFingerprints
    workspace: Workspace
    progress: ProgressCallback

    def fingerprint_configuration(self, backbone_fingerprint: str) -> str:
        """Return a fingerprint of everything that the results depend on, except the images."""
        options = replace(self.spec.options, scratch=None)
        return compute_fingerprint(self.spec.kind, backbone_fingerprint, self.spec.settings, options)

    def estimate_throughput(self, predict: timing.PredictFunction, batch_size: int) -> float:
        """Return the images per second of `predict` on a few batches of test images from all domains."""
        files = self.evaluation_set.read_evenly_spaced_images(timing.ESTIMATE_BATCH_COUNT * batch_size)
        return timing.estimate_throughput(predict, files, batch_size)
