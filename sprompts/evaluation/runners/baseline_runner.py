"""Runs a baseline: a single model that every domain updates, so it is tested after each step."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from sprompts.data.labeled_files import LabeledFile, read_image_file
from sprompts.errors import SpromptsError
from sprompts.evaluation.baselines.base import MEMORY_PREFIX, Baseline, Classifier
from sprompts.evaluation.baselines.dytox import DyTox
from sprompts.evaluation.baselines.ewc import Ewc
from sprompts.evaluation.baselines.finetune import Finetune
from sprompts.evaluation.baselines.l2p import L2p
from sprompts.evaluation.baselines.lwf import Lwf
from sprompts.evaluation.baselines.ridge import Ridge
from sprompts.evaluation.baselines.shared_prompts import SharedPrompts
from sprompts.evaluation.baselines.zero_shot import ZeroShot
from sprompts.evaluation.cache.workspace import TensorDict
from sprompts.evaluation.datasets.splitting import group_files
from sprompts.evaluation.group_finder import GroupFinder
from sprompts.evaluation.run_output import RunOutput
from sprompts.evaluation.runners.context import RunContext
from sprompts.hardware.out_of_memory import retry_on_out_of_memory
from sprompts.training.context import TrainingContext

BASELINES: dict[str, type[Baseline]] = {
    "zero-shot": ZeroShot,
    "ridge": Ridge,
    "finetune": Finetune,
    "ewc": Ewc,
    "lwf": Lwf,
    "l2p": L2p,
    "dytox": DyTox,
    "shared-prompts": SharedPrompts,
}

_SEED_STRIDE = 1_000_003
"""The difference between the generator seeds of consecutive steps."""


class BaselineRunner:
    """Trains, tests and times the baseline of `context`.

    Each step has two stages in the workspace: a checkpoint of the baseline's state, and its test results.
    """

    def __init__(self, context: RunContext) -> None:
        self._context = context
        self._evaluation_set = context.evaluation_set
        self._workspace = context.workspace
        self._baseline = BASELINES[context.spec.kind](context.spec, context.workspace.feature_database)
        self._feature_cache = self._baseline.feature_cache
        self._group_finder = GroupFinder(context.spec.options, lambda: context.workspace, context.progress)
        self._configuration_key = context.fingerprint_configuration(self._feature_cache.backbone_fingerprint)

    def run(self) -> RunOutput:
        fingerprints = self._context.fingerprints
        step_count = len(self._evaluation_set.learned_domains)
        stages = []
        for step in range(step_count):
            key = [self._configuration_key, fingerprints.train_by_step, fingerprints.test, step]
            stages.append(self._workspace.load_or_compute(key, partial(self._test_step, step)))
            # A checkpoint of a fine-tuned backbone takes hundreds of megabytes.
            self._workspace.delete_stage(self._get_checkpoint_key(step - 1))
        self._workspace.delete_stage(self._get_checkpoint_key(step_count - 1))
        return RunOutput(
            backbone=self._baseline.backbone.name,
            device=self._baseline.hardware.name,
            settings=self._baseline.settings,
            predictions=torch.stack([stage["predictions"] for stage in stages]).numpy(),
            confidences=stages[-1]["confidences"].numpy(),
            session_ids=None,
            features=stages[-1]["features"].numpy(),
            ablations={},
            images_per_second=float(stages[-1]["images_per_second"]),
            learn_seconds=[float(stage["learn_seconds"]) for stage in stages],
            parameter_counts=[int(stage["parameter_count"]) for stage in stages],
            byte_counts=[int(stage["byte_count"]) for stage in stages],
        )

    def _get_checkpoint_key(self, step: int) -> list[object]:
        return [self._configuration_key, self._context.fingerprints.train_by_step[: step + 1], "checkpoint"]

    def _load_or_train_state(self, step: int) -> tuple[TensorDict, Tensor]:
        """Return the baseline's state after `step`, on its device, and the seconds that the step took."""
        checkpoint_key = self._get_checkpoint_key(step)
        checkpoint = self._workspace.load_or_compute(checkpoint_key, partial(self._train_step, step))
        learn_seconds = checkpoint.pop("learn_seconds")
        state = {name: tensor.to(self._baseline.device) for name, tensor in checkpoint.items()}
        return state, learn_seconds

    def _train_step(self, step: int) -> TensorDict:
        """Train on the domain of `step`, and return the checkpoint."""
        domain = self._evaluation_set.learned_domains[step]
        previous_state = self._load_or_train_state(step - 1)[0] if step else {}
        labels = self._evaluation_set.get_class_indices(file.label for file in domain.train)
        seed = self._context.spec.options.seed + _SEED_STRIDE * step
        group_names = self._find_group_names(domain.train) if self._baseline.needs_groups else []

        def train_domain(batch_size_divisor: int) -> TensorDict:
            training_context = TrainingContext(
                read_image=lambda index: read_image_file(domain.train[index].path),
                labels=torch.from_numpy(labels),
                classes=self._evaluation_set.classes_by_step[step],
                group_names=group_names,
                device=self._baseline.device,
                generator=torch.Generator().manual_seed(seed),
                report_progress=partial(self._context.progress, f"learning {domain.name}"),
                batch_size_divisor=batch_size_divisor,
            )
            return self._baseline.train_domain(training_context, previous_state)

        start_time = self._feature_cache.read_clock()
        state = retry_on_out_of_memory(train_domain, self._baseline.micro_batch_size)
        state = {name: tensor.cpu() for name, tensor in state.items()}
        return state | {"learn_seconds": torch.tensor(self._feature_cache.read_clock() - start_time)}

    def _find_group_names(self, files: Sequence[LabeledFile]) -> list[str]:
        groups = group_files(files, self._group_finder.find_groups)
        names_by_file = {file: str(index) for index, group in enumerate(groups) for file in group.files}
        return [names_by_file[file] for file in files]

    def _test_step(self, step: int) -> TensorDict:
        """Return the predictions and costs after `step` and, for the last step, the throughput."""
        state, learn_seconds = self._load_or_train_state(step)
        classify = self._baseline.create_classifier(state, self._evaluation_set.classes_by_step[step])
        stage = self._classify_test_images(classify, step)
        if step == len(self._evaluation_set.learned_domains) - 1:
            stage["images_per_second"] = torch.tensor(self._measure_throughput(classify))
        parameters = [tensor for name, tensor in state.items() if not name.startswith(MEMORY_PREFIX)]
        return stage | {
            "learn_seconds": learn_seconds,
            "parameter_count": torch.tensor(sum(tensor.numel() for tensor in parameters)),
            "byte_count": torch.tensor(sum(tensor.nbytes for tensor in state.values())),
        }

    def _classify_test_images(self, classify: Classifier, step: int) -> TensorDict:
        evaluation_set = self._evaluation_set
        image_count = len(evaluation_set.files)
        stage_name = f"testing after {evaluation_set.learned_domains[step].name}"
        confidences = []
        predictions = []
        embedded_features = []
        offset = 0
        for pixels in self._baseline.decode_center_crops(evaluation_set.read_images(range(image_count))):
            self._context.progress(stage_name, offset / image_count)
            output = classify(pixels)
            scores = output.scores.cpu()
            if not scores.isfinite().all():
                self._workspace.delete_stage(self._get_checkpoint_key(step))
                raise SpromptsError("Training diverged; try a lower learning rate.")
            top_scores, top_classes = scores.max(1)
            confidences.append(top_scores)
            predictions.append(top_classes)
            embedding_mask = evaluation_set.embedding_mask[offset : offset + len(pixels)]
            embedded_features.append(output.features.cpu()[embedding_mask])
            offset += len(pixels)
        return {
            "confidences": torch.cat(confidences),
            "predictions": torch.cat(predictions),
            "features": torch.cat(embedded_features),
        }

    def _measure_throughput(self, classify: Classifier) -> float:
        def predict_images(files: Sequence[bytes]) -> list[Tensor]:
            return [classify(pixels).scores.cpu() for pixels in self._baseline.decode_center_crops(files)]

        with self._feature_cache.disable_disk_cache():
            return self._context.estimate_throughput(predict_images, self._baseline.batch_size)
