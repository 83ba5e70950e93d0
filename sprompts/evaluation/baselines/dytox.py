"""DyTox (Douillard et al. 2022): shared blocks, then a task-attention block with one token per domain.

Each domain is a task. It adds a token and a head, and those of earlier tasks are frozen. A class gets its
highest score over all heads. Unlike in the paper, a batch norm precedes each head: after six blocks the
embeddings of different images are so similar that, without it, a short run stays at chance accuracy.
"""

import math
import sqlite3
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from sprompts.backbones.vit import Vit
from sprompts.evaluation.baselines.base import Baseline, Classifier, ClassifierOutput, apply_linear_head
from sprompts.evaluation.baselines.exemplars import append_exemplars, select_exemplars
from sprompts.evaluation.baselines.trainable_vit import build_vit, create_vit_parameters
from sprompts.evaluation.baselines.training_loop import train_parameters
from sprompts.evaluation.cache.workspace import TensorDict
from sprompts.evaluation.method_specs import MIN_BATCH_NORM_SIZE, MethodSpec
from sprompts.training.context import TrainingContext

SHARED_BLOCK_COUNT = 5
DIVERGENCE_LOSS_WEIGHT = 0.1
BATCH_NORM_MOMENTUM = 0.2
_DIVERGENCE_HEAD = "head.divergence"
"""An auxiliary head that exists only during training."""


class DyTox(Baseline):
    default_settings: ClassVar[Mapping[str, float]] = {
        "epochs": 10,
        "head-rate": 1e-3,
        "learning-rate": 1e-5,
        "exemplars": 0,
    }

    def __init__(self, spec: MethodSpec, feature_database: sqlite3.Connection) -> None:
        super().__init__(spec, feature_database)
        # The pretrained block after the shared ones initializes the task-attention block.
        tower = self.pretrained_weights.tower
        truncated_tower = replace(tower, blocks=tower.blocks[: SHARED_BLOCK_COUNT + 1])
        self.pretrained_weights = replace(self.pretrained_weights, tower=truncated_tower)

    def train_domain(self, context: TrainingContext, state: TensorDict) -> TensorDict:
        head_sizes = _get_head_sizes(state)
        task = len(head_sizes)
        frozen_output_count = sum(head_sizes)
        output_count = frozen_output_count + len(context.classes)
        # From here on, a label is an index into the concatenated outputs of all heads.
        context = append_exemplars(replace(context, labels=frozen_output_count + context.labels), state)
        labels = context.labels.to(self.device)
        parameters = create_vit_parameters(self.pretrained_weights, context, state)
        parameters |= self._create_task_parameters(context, task)
        running_statistics: TensorDict = {}
        teacher = build_vit(self.pretrained_weights, state, self.hardware) if state else None

        def compute_loss(pixels: Tensor, indices: Tensor) -> Tensor:
            current_state = state | parameters
            vit = build_vit(self.pretrained_weights, current_state, self.hardware)
            embeddings = compute_task_embeddings(vit, pixels, current_state)
            current_state |= _update_batch_norm(embeddings[-1], task, running_statistics)
            logits = compute_task_logits(embeddings, current_state)
            targets = F.one_hot(labels[indices], output_count).float()
            classification_loss = F.binary_cross_entropy_with_logits(logits, targets)
            if teacher is None:
                return classification_loss
            teacher_logits = compute_task_logits(compute_task_embeddings(teacher, pixels, state), state)
            distillation_loss = F.binary_cross_entropy_with_logits(
                logits[:, :frozen_output_count], teacher_logits.sigmoid()
            )
            # The new token must separate its classes from each other and from class 0: all earlier tasks.
            normalized = _normalize_embedding(embeddings[-1], task, current_state)
            divergence_logits = apply_linear_head(normalized, current_state, _DIVERGENCE_HEAD)
            divergence_labels = (labels[indices] - frozen_output_count + 1).clamp_min(0)
            divergence_loss = F.cross_entropy(divergence_logits, divergence_labels)
            mixed_loss = classification_loss.lerp(distillation_loss, frozen_output_count / output_count)
            return mixed_loss + DIVERGENCE_LOSS_WEIGHT * divergence_loss

        trained = train_parameters(self, context, parameters, compute_loss)
        trained = {name: tensor for name, tensor in trained.items() if not name.startswith(_DIVERGENCE_HEAD)}
        return state | trained | running_statistics | select_exemplars(context, self.settings["exemplars"])

    def create_classifier(self, state: TensorDict, classes: Sequence[str]) -> Classifier:
        vit = build_vit(self.pretrained_weights, state, self.hardware)
        head_sizes = _get_head_sizes(state)

        def classify_pixels(pixels: Tensor) -> ClassifierOutput:
            embeddings = compute_task_embeddings(vit, pixels, state)
            scores_by_task = compute_task_logits(embeddings, state).sigmoid().split(head_sizes, 1)
            padded = [F.pad(scores, (0, len(classes) - scores.shape[1])) for scores in scores_by_task]
            return ClassifierOutput(torch.stack(padded).amax(0), torch.cat(embeddings, dim=1))

        return classify_pixels

    def _create_task_parameters(self, context: TrainingContext, task: int) -> TensorDict:
        width = self.vit.width
        class_count = len(context.classes)
        initial = {
            f"token.{task}": 0.02 * torch.randn(width, generator=context.generator),
            f"head.{task}.weight": torch.zeros(width, class_count),
            f"head.{task}.bias": torch.full((class_count,), -math.log(class_count)),
            f"{_DIVERGENCE_HEAD}.weight": torch.zeros(width, class_count + 1),
            f"{_DIVERGENCE_HEAD}.bias": torch.zeros(class_count + 1),
        }
        return {name: context.create_parameter(tensor) for name, tensor in initial.items()}


def compute_task_embeddings(vit: Vit, pixels: Tensor, state: TensorDict) -> list[Tensor]:
    """Return, for each task, its token's output [images, width] after attending to the patch tokens."""
    *shared_blocks, task_attention_block = vit.blocks
    tokens = vit.embed_pixels(pixels)
    for block in shared_blocks:
        tokens = block(tokens)
    embeddings = []
    for task in range(_count_tasks(state)):
        task_token = state[f"token.{task}"].to(tokens.dtype).expand(len(tokens), 1, -1)
        task_input = torch.cat([task_token, tokens[:, vit.prefix_length :]], dim=1)
        task_output = task_attention_block(task_input, output_token_count=1)
        embeddings.append(vit.final_norm(task_output[:, 0]).float())
    return embeddings


def compute_task_logits(embeddings: Sequence[Tensor], state: TensorDict) -> Tensor:
    """Return the concatenated logits of all heads, given one embedding per task."""
    logits = [
        apply_linear_head(_normalize_embedding(embedding, task, state), state, f"head.{task}")
        for task, embedding in enumerate(embeddings)
    ]
    return torch.cat(logits, dim=1)


def _count_tasks(state: TensorDict) -> int:
    return sum(name.startswith("token.") for name in state)


def _get_head_sizes(state: TensorDict) -> list[int]:
    return [len(state[f"head.{task}.bias"]) for task in range(_count_tasks(state))]


def _update_batch_norm(embedding: Tensor, task: int, running_statistics: TensorDict) -> TensorDict:
    """Return the mean and standard deviation of this batch, and add them to `running_statistics`.

    Inference uses `running_statistics`, and so does a batch smaller than `MIN_BATCH_NORM_SIZE`.
    """
    if running_statistics and len(embedding) < MIN_BATCH_NORM_SIZE:
        return running_statistics
    std = (embedding.var(0, correction=0).mean(0, keepdim=True) + 1e-6).sqrt()
    batch_statistics = {f"mean.{task}": embedding.mean(0), f"std.{task}": std}
    for name, value in batch_statistics.items():
        running_statistics[name] = (
            running_statistics.get(name, value).lerp(value, BATCH_NORM_MOMENTUM).detach()
        )
    return batch_statistics


def _normalize_embedding(embedding: Tensor, task: int, state: TensorDict) -> Tensor:
    return (embedding - state[f"mean.{task}"]) / state[f"std.{task}"]
