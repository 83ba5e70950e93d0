"""The training loop that the baselines share: Adam with linear warm-up and cosine decay."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from sprompts.evaluation.baselines.base import Baseline
from sprompts.evaluation.cache.workspace import TensorDict
from sprompts.hardware.upload import upload_pixels
from sprompts.methods.two_pass.method import get_train_batch_size
from sprompts.training.context import TrainingContext

WARM_UP_FRACTION = 0.1

type LossFunction = Callable[[Tensor, Tensor], Tensor]
"""Takes pixels and the indices of those images in the training context, and returns their mean loss."""


@torch.enable_grad()
def train_parameters(
    baseline: Baseline,
    context: TrainingContext,
    parameters: TensorDict,
    compute_loss: LossFunction,
    add_penalty_gradients: Callable[[], None] | None = None,
) -> TensorDict:
    """Optimize `parameters` in place on the images of `context`, and return them detached.

    Parameters whose names start with `head` are not pretrained, so they use the setting `head-rate` instead
    of `learning-rate`. `add_penalty_gradients` is called before each optimizer step.
    """
    settings = baseline.settings
    batch_size = settings.get("batch") or get_train_batch_size(len(context))
    micro_batch_size = context.reduce_batch_size(baseline.micro_batch_size)
    step_count = settings["epochs"] * math.ceil(len(context) / batch_size)
    head_parameters = [tensor for name, tensor in parameters.items() if name.startswith("head")]
    other_parameters = [tensor for name, tensor in parameters.items() if not name.startswith("head")]
    parameter_groups = [
        {"params": other_parameters, "lr": settings["learning-rate"]},
        {"params": head_parameters, "lr": settings["head-rate"]},
    ]
    optimizer = torch.optim.Adam(parameter_groups, fused=True)

    def compute_rate_factor(step: int) -> float:
        warm_up = min(1, (step + 1) / (WARM_UP_FRACTION * step_count))
        return warm_up * (1 + math.cos(math.pi * step / step_count)) / 2

    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, compute_rate_factor)
    for _ in range(settings["epochs"]):
        for indices, pixels in _iterate_epoch(baseline, context, batch_size):
            micro_batches = zip(indices.split(micro_batch_size), pixels.split(micro_batch_size), strict=True)
            for micro_indices, micro_pixels in micro_batches:
                context.report_progress(scheduler.last_epoch / step_count)
                loss = compute_loss(micro_pixels, micro_indices.to(context.device))
                (loss * len(micro_indices) / len(indices)).backward()
            if add_penalty_gradients:
                with torch.no_grad():
                    add_penalty_gradients()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
    return {name: tensor.detach() for name, tensor in parameters.items()}


def _iterate_epoch(
    baseline: Baseline, context: TrainingContext, batch_size: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the indices and pixels of shuffled batches: random crops with `augment`, else center crops."""
    transforms = baseline.transforms
    order = torch.randperm(len(context), generator=context.generator)
    files = map(context.read_image, order.tolist())
    batches = baseline.decode_pool.prefetch_batches(
        transforms.decode_frame_and_center_crop, files, batch_size
    )
    for indices, batch in zip(order.split(batch_size), batches, strict=True):
        if baseline.options.augment:
            frames = (torch.tensor(frame, device=context.device) for frame, _ in batch)
            yield (
                indices,
                torch.stack([transforms.sample_random_crop(frame, context.generator) for frame in frames]),
            )
        else:
            yield indices, upload_pixels([center_crop for _, center_crop in batch], context.device)
