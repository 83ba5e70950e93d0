"""Tunes a session's prompts on the stored output of the shared blocks, running only the prompted blocks."""

import math
from collections.abc import Iterator
from itertools import batched

import torch
from torch import Tensor
from torch.nn import functional as F

from sprompts.backbones.split_vit import SplitVit
from sprompts.core.options import Options
from sprompts.core.progress import FractionCallback
from sprompts.core.session_details import HeadConfig
from sprompts.hardware.cuda_graph import CudaGraphRunner
from sprompts.inference.class_statistics import ClassStatistics
from sprompts.training import ridge
from sprompts.training.context import TrainingContext
from sprompts.training.tensor_store import TensorStore

PROMPT_LENGTH = 10
TRAIN_BATCH_SIZE = 16
LEARNING_RATE = 0.1
HEAD_LEARNING_RATE_FACTOR = 0.1
"""The head's learning rate divided by that of the prompts."""
WARMUP_FRACTION = 0.1
LABEL_SMOOTHING = 0.1
INITIAL_HEAD_PENALTY = 3.0
"""High, because a head that already fits every sample would give the prompts no gradient."""
PATCH_KEEP_FRACTION = 0.5
"""Each step keeps a random fraction of an image's patches, which halves the cost and reduces overfitting."""
EARLY_STOP_FRACTION = 0.25
"""With the default epochs, tuning stops here unless the validation loss is below its initial value."""
MAX_EARLY_STOP_IMAGES = 100


def get_default_epochs(sample_count: int) -> int:
    """Return 3 to 16 epochs. A small batch gets more, so that it has enough steps."""
    return min(16, max(3, round(200 / math.sqrt(sample_count))))


def tune_prompts(
    *,
    split_vit: SplitVit,
    context: TrainingContext,
    token_store: TensorStore,
    train_indices: list[int],
    validation_indices: list[int],
    initial_features: Tensor,
    initial_labels: Tensor,
    options: Options,
    report_progress: FractionCallback,
) -> Tensor | None:
    """Train prompts together with a temporary linear head. Return them in fp16, or None if stopped early.

    Args:
        split_vit: Runs the prompted blocks.
        context: The labels, the random generator and the parent.
        token_store: The output of the shared blocks, by sample index.
        train_indices: The samples to train on.
        validation_indices: The samples that decide whether to stop early.
        initial_features: Features [images, width] of some of those samples, which initialize the head.
        initial_labels: The class index of each row of `initial_features`.
        options: `epochs` and `learning_rate` override the defaults.
        report_progress: Receives the completed fraction of the steps.
    """
    vit = split_vit.vit
    width = initial_features.shape[1]
    class_count = len(context.classes)
    feature_mean = initial_features.mean(0)
    feature_scales = (initial_features.var(0) * width + 1e-6).sqrt()
    standardized_features = (initial_features - feature_mean) / feature_scales
    weight = context.create_parameter(_fit_initial_weight(standardized_features, initial_labels, class_count))
    bias = context.create_parameter(torch.zeros(class_count))
    prompts = context.create_parameter(_get_initial_prompts(split_vit, context))
    # Logit adjustment: adding the log prior in training yields logits that favor no frequent class.
    class_counts = context.labels[train_indices].bincount(minlength=class_count)
    log_prior = class_counts.clamp_min(1).log().to(context.device)

    is_cuda = context.device.type == "cuda"
    # The learning rates are tensors, so that a captured CUDA graph reads their current values.
    learning_rates = torch.zeros(2, device=context.device)
    parameter_groups = [
        {"params": [prompts], "lr": learning_rates[0]},
        {"params": [weight, bias], "lr": learning_rates[1]},
    ]
    optimizer = torch.optim.Adam(parameter_groups, betas=(0.9, 0.99), fused=True, capturable=is_cuda)
    micro_batch_size = context.reduce_batch_size(TRAIN_BATCH_SIZE)

    def run_step(tokens: Tensor, token_indices: Tensor, labels: Tensor, step_rates: Tensor) -> None:
        learning_rates.copy_(step_rates)
        optimizer.zero_grad()
        kept_tokens = tokens.gather(1, token_indices[..., None].expand(-1, -1, vit.width))
        kept_tokens = kept_tokens.to(vit.hardware.dtype)
        micro_batches = zip(kept_tokens.split(micro_batch_size), labels.split(micro_batch_size), strict=True)
        for micro_tokens, micro_labels in micro_batches:
            features = split_vit.run_prompted_blocks(micro_tokens, prompts[None])[:, :width]
            logits = (features - feature_mean) / feature_scales @ weight + bias
            loss = F.cross_entropy(logits + log_prior, micro_labels, label_smoothing=LABEL_SMOOTHING)
            (loss * (len(micro_labels) / TRAIN_BATCH_SIZE)).backward()
        optimizer.step()

    @torch.no_grad()
    def compute_validation_loss() -> float:
        indices = validation_indices[:MAX_EARLY_STOP_IMAGES]
        token_batches = (
            token_store.stack_rows(batch).to(vit.hardware.dtype)
            for batch in batched(indices, micro_batch_size)
        )
        features = torch.cat(
            [split_vit.run_prompted_blocks(tokens, prompts[None]) for tokens in token_batches]
        )
        logits = (features[:, :width] - feature_mean) / feature_scales @ weight + bias
        scales = torch.tensor(ridge.SCALES, device=context.device)[:, None, None] / 8
        return float(
            ridge.compute_balanced_loss(scales * logits, context.labels[indices].to(context.device)).min()
        )

    initial_loss = compute_validation_loss() if options.epochs is None else math.inf
    step_runner = CudaGraphRunner(run_step) if is_cuda else run_step
    epochs = options.epochs or get_default_epochs(len(train_indices))
    step_count = epochs * math.ceil(len(train_indices) / TRAIN_BATCH_SIZE)
    peak_rates = (options.learning_rate or LEARNING_RATE) * torch.tensor([1, HEAD_LEARNING_RATE_FACTOR])
    early_stop_step = round(EARLY_STOP_FRACTION * step_count) if options.epochs is None else None
    batches = _iterate_full_batches(train_indices, context.generator)
    for step in range(step_count):
        if step == early_stop_step and compute_validation_loss() >= initial_loss:
            return None
        indices = next(batches)
        report_progress(step / step_count)
        tokens = token_store.stack_rows(indices)
        token_indices = _sample_token_indices(tokens.shape[1], vit.prefix_length, context.generator)
        step_rates = _get_learning_rate_factor(step, step_count) * peak_rates
        step_runner(tokens, token_indices, context.labels[indices], step_rates)
    return prompts.detach().half()


def _fit_initial_weight(features: Tensor, labels: Tensor, class_count: int) -> Tensor:
    """Return a ridge head's weight [width, classes], scaled so that its logits have unit variance."""
    width = features.shape[1]
    empty_statistics = ClassStatistics.create_empty(class_count, width, features.device)
    config = HeadConfig(width=width, penalty=INITIAL_HEAD_PENALTY)
    head = ridge.fit_head(features, labels, empty_statistics, [config], select_config=False).head
    return head.weight.float() / head(features).std().clamp_min(1e-6)


def _get_initial_prompts(split_vit: SplitVit, context: TrainingContext) -> Tensor:
    """Return the parent's prompts, or random keys with zero values, which leave the features unchanged."""
    if context.parent and context.parent.prompts is not None:
        return context.parent.prompts
    block_count, _, *key_shape = split_vit.get_prompt_shape(PROMPT_LENGTH)
    keys = 0.5 * torch.randn(block_count, *key_shape, generator=context.generator)
    return torch.stack([keys, torch.zeros_like(keys)], dim=1)


def _get_learning_rate_factor(step: int, step_count: int) -> float:
    """Return the factor of a linear warmup followed by a linear decay."""
    warmup_factor = (step + 1) / (WARMUP_FRACTION * step_count)
    decay_factor = (step_count - step) / ((1 - WARMUP_FRACTION) * step_count)
    return min(warmup_factor, decay_factor, 1)


def _iterate_full_batches(indices: list[int], generator: torch.Generator) -> Iterator[list[int]]:
    """Yield shuffled epochs of `indices` forever. Every batch is full, as a CUDA graph needs fixed shapes."""
    pending_indices: list[int] = []
    while True:
        while len(pending_indices) < TRAIN_BATCH_SIZE:
            permutation = torch.randperm(len(indices), generator=generator).tolist()
            pending_indices = [indices[position] for position in permutation] + pending_indices
        yield [pending_indices.pop() for _ in range(TRAIN_BATCH_SIZE)]


def _sample_token_indices(token_count: int, prefix_length: int, generator: torch.Generator) -> Tensor:
    """Return indices [TRAIN_BATCH_SIZE, kept tokens]: the prefix tokens in order, then random patches."""
    sort_keys = torch.rand(TRAIN_BATCH_SIZE, token_count, generator=generator)
    sort_keys[:, :prefix_length] = torch.arange(-prefix_length, 0)
    kept_patch_count = math.ceil(PATCH_KEEP_FRACTION * (token_count - prefix_length))
    return sort_keys.argsort(1)[:, : prefix_length + kept_patch_count]
