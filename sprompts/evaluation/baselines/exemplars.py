"""A replay buffer of encoded images from earlier domains, stored in a baseline's state."""

from dataclasses import replace

import torch

from sprompts.evaluation.baselines.base import MEMORY_PREFIX
from sprompts.evaluation.cache.workspace import TensorDict
from sprompts.training.context import TrainingContext

FILES_KEY = f"{MEMORY_PREFIX}files"
BYTE_COUNTS_KEY = f"{MEMORY_PREFIX}byte_counts"
LABELS_KEY = f"{MEMORY_PREFIX}labels"


def select_exemplars(context: TrainingContext, max_count: int) -> TensorDict:
    """Return the state entries for up to `max_count` random images, balanced over the labels."""
    if not max_count:
        return {}
    shuffled = torch.randperm(len(context), generator=context.generator)
    rank_in_class = torch.empty_like(shuffled)
    for label in context.labels.unique():
        has_label = context.labels[shuffled] == label
        rank_in_class[has_label] = torch.arange(int(has_label.sum()))
    indices = shuffled[rank_in_class.argsort(stable=True)[:max_count]]
    files = [context.read_image(index) for index in indices.tolist()]
    return {
        FILES_KEY: torch.frombuffer(bytearray().join(files), dtype=torch.uint8),
        BYTE_COUNTS_KEY: torch.tensor([len(file) for file in files]),
        LABELS_KEY: context.labels[indices],
    }


def append_exemplars(context: TrainingContext, state: TensorDict) -> TrainingContext:
    """Return `context` with the exemplars of `state`, if any, after its images."""
    if FILES_KEY not in state:
        return context
    exemplar_files = state[FILES_KEY].cpu().split(state[BYTE_COUNTS_KEY].tolist())
    image_count = len(context)

    def read_image(index: int) -> bytes:
        if index < image_count:
            return context.read_image(index)
        return exemplar_files[index - image_count].numpy().tobytes()

    return replace(
        context, read_image=read_image, labels=torch.cat([context.labels, state[LABELS_KEY].cpu()])
    )
