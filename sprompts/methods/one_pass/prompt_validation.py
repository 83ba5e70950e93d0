"""Decides whether a session's prompts are worth tuning, and on which groups of images they are validated."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sprompts.methods.one_pass.candidate import MIN_VALIDATION_COUNT, Candidate
from sprompts.methods.one_pass.head_fitter import HeadFitter

VALIDATION_FRACTION = 0.15
MAX_VALIDATION_COUNT = 400
# With `Options.epochs` unset, prompts are tuned only if the baseline has MIN_ERROR_COUNT errors, and either
# a balanced error rate of HIGH_ERROR_RATE or one that implies MIN_VALIDATION_ERROR_COUNT validation errors.
MIN_ERROR_COUNT = 10
HIGH_ERROR_RATE = 0.1
MIN_VALIDATION_ERROR_COUNT = 6
MIN_VALIDATION_GROUP_COUNT = 30
"""Fewer groups cannot show that prompts help."""


def select_prompt_validation_rows(fitter: HeadFitter, baseline: Candidate) -> Tensor | None:
    """Return the rows of `baseline` to hold out while prompts are tuned, or None if that is not worthwhile.

    Prompts overfit where the baseline is nearly perfect, and few validation errors cannot detect that.
    """
    context = fitter.context
    groups = fitter.groups
    epochs = fitter.options.epochs
    if not context.is_representative or epochs == 0 or baseline.recipe.patch_clustering:
        return None
    count = min(MAX_VALIDATION_COUNT, max(MIN_VALIDATION_COUNT, round(VALIDATION_FRACTION * len(context))))
    held_out_groups = _select_groups(groups, context.fit_indices, count)
    mask = torch.isin(baseline.samples.groups, held_out_groups.to(context.device))
    held_out_count = int(torch.isin(groups, held_out_groups).sum())
    if len(context) < max(3 * count, 2 * held_out_count) or not (baseline.fit.valid_mask & mask).any():
        return None
    if epochs is not None:
        return mask
    min_error_rate = min(HIGH_ERROR_RATE, MIN_VALIDATION_ERROR_COUNT / count)
    is_worthwhile = (
        len(held_out_groups) >= MIN_VALIDATION_GROUP_COUNT
        and baseline.get_error_mask().sum() >= MIN_ERROR_COUNT
        and baseline.compute_balanced_error_rate() >= min_error_rate
        and not fitter.recognizes_subject(baseline)
    )
    return mask if is_worthwhile else None


def _select_groups(groups: Tensor, indices: Sequence[int], sample_count: int) -> Tensor:
    """Return the groups of the leading `indices` that first have `sample_count` of those samples together."""
    ordered_groups = torch.tensor(list(dict.fromkeys(groups[list(indices)].tolist())))
    cumulative_counts = groups[list(indices)].bincount()[ordered_groups].cumsum(0)
    return ordered_groups[: int((cumulative_counts < sample_count).sum()) + 1]
