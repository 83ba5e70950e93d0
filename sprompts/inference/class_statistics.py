"""The statistics of a domain's features that a later batch builds on. They hold no per-image feature."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from safetensors.torch import load, save
from torch import Tensor
from torch.nn import functional as F

from sprompts.core import tensor_keys

MAX_SCATTER_RANK = 384
MIN_SAMPLES_PER_RANK = 5
"""If the rank equaled the sample count, the features of single images could be recovered."""
MAX_MAGNITUDE = 1e15
"""Sums of the squares of larger values could overflow fp32."""


class ClassStatistics(NamedTuple):
    """The count and mean of each class, and a low-rank approximation of the within-class scatter matrix."""

    counts: Tensor  # [classes]
    means: Tensor  # [classes, width]
    scatter_factor: Tensor  # [rank, width]: scatter_factor.T @ scatter_factor approximates the scatter matrix
    residual_scatter: Tensor  # [width]: the diagonal of the scatter that `scatter_factor` omits

    @classmethod
    def create_empty(cls, class_count: int, width: int, device: torch.device) -> "ClassStatistics":
        """Return the statistics of zero samples."""
        return cls(
            counts=torch.zeros(class_count, device=device),
            means=torch.zeros(class_count, width, device=device),
            scatter_factor=torch.zeros(0, width, device=device),
            residual_scatter=torch.zeros(width, device=device),
        )

    @classmethod
    def from_tensors(
        cls, tensors: Mapping[str, Tensor], device: torch.device, prefix: str = ""
    ) -> "ClassStatistics":
        """Read the statistics under `prefix` onto `device`, in fp32. Raises `KeyError` for a missing key."""
        return cls(
            counts=tensors[prefix + tensor_keys.STATISTICS_COUNTS].to(device, torch.float32),
            means=tensors[prefix + tensor_keys.STATISTICS_MEANS].to(device, torch.float32),
            scatter_factor=tensors[prefix + tensor_keys.STATISTICS_SCATTER_FACTOR].to(device, torch.float32),
            residual_scatter=tensors[prefix + tensor_keys.STATISTICS_RESIDUAL_SCATTER].to(
                device, torch.float32
            ),
        )

    def to_tensors(self, prefix: str = "") -> dict[str, Tensor]:
        """Return the tensors to store, with keys that start with `prefix`."""
        return {
            prefix + tensor_keys.STATISTICS_COUNTS: self.counts,
            prefix + tensor_keys.STATISTICS_MEANS: self.means,
            prefix + tensor_keys.STATISTICS_SCATTER_FACTOR: self.scatter_factor.half(),
            prefix + tensor_keys.STATISTICS_RESIDUAL_SCATTER: self.residual_scatter,
        }

    @classmethod
    def deserialize(cls, data: bytes, device: torch.device) -> "ClassStatistics":
        """Load the safetensors `data` of `Session.statistics` onto `device`, in fp32."""
        return cls.from_tensors(load(data), device)

    def serialize(self) -> bytes:
        """Return the safetensors data for `Session.statistics`."""
        return save({key: tensor.cpu().contiguous() for key, tensor in self.to_tensors().items()})

    def check_tensors(self, class_count: int, allowed_widths: list[int]) -> None:
        """Raise `ValueError` for wrong shapes, values out of range, or negative counts or variances."""
        width = self.residual_scatter.numel()
        if not (
            width in allowed_widths
            and self.counts.shape == (class_count,)
            and self.means.shape == (class_count, width)
            and self.scatter_factor.shape[1:] == self.residual_scatter.shape == (width,)
        ):
            raise ValueError("its statistics have the wrong shapes")
        if not all(tensor.isfinite().all() for tensor in self) or (self.counts < 0).any():
            raise ValueError("its statistics contain non-finite values or negative counts")
        if any((tensor.abs() > MAX_MAGNITUDE).any() for tensor in self) or (self.residual_scatter < 0).any():
            raise ValueError(f"its statistics contain values above {MAX_MAGNITUDE:g} or negative variances")

    def resize(self, class_count: int, width: int) -> "ClassStatistics":
        """Return a copy with empty classes added up to `class_count`, and the first `width` features only."""
        added_class_count = class_count - len(self.counts)
        return ClassStatistics(
            counts=F.pad(self.counts, (0, added_class_count)),
            means=F.pad(self.means[:, :width], (0, 0, 0, added_class_count)),
            scatter_factor=self.scatter_factor[:, :width],
            residual_scatter=self.residual_scatter[:width],
        )

    def truncate_rank(self, rank: int) -> "ClassStatistics":
        """Return a copy with the `rank` main directions of the scatter, and the diagonal of the rest."""
        scatter_factor = _reduce_rank(self.scatter_factor, rank)
        omitted_scatter = (self.scatter_factor.square().sum(0) - scatter_factor.square().sum(0)).clamp_min(0)
        return self._replace(
            scatter_factor=scatter_factor, residual_scatter=self.residual_scatter + omitted_scatter
        )

    def compute_deviations(self, directions: Tensor) -> Tensor:
        """Return the within-class standard deviation along each column of `directions` [width, count]."""
        return self.compute_deviation_coordinates(directions).norm(dim=0)

    def compute_deviation_coordinates(self, directions: Tensor) -> Tensor:
        """Map the columns of `directions` linearly, so that their norms are their standard deviations."""
        rows = torch.cat(
            [self.scatter_factor @ directions, self.residual_scatter.sqrt()[:, None] * directions]
        )
        return rows / (self.counts - 1).clamp_min(0).sum().clamp_min(1).sqrt()

    def add_samples(self, features: Tensor, labels: Tensor) -> "ClassStatistics":
        """Return statistics that also cover `features` [images, width], whose class indices are `labels`."""
        added_counts = labels.bincount(minlength=len(self.counts)).float()
        added_sums = torch.zeros_like(self.means).index_add_(0, labels, features)
        added_means = added_sums / added_counts.clamp_min(1)[:, None]
        counts = self.counts + added_counts
        mean_differences = added_means - self.means
        added_fractions = added_counts / counts.clamp_min(1)
        # Pooling two groups of one class adds the scatter between the two groups' means.
        between_group_rows = mean_differences * (self.counts * added_fractions).sqrt()[:, None]
        has_both_groups = self.counts * added_counts > 0
        rows = torch.cat(
            [self.scatter_factor, features - added_means[labels], between_group_rows[has_both_groups]]
        )
        rank = min(MAX_SCATTER_RANK, int(counts.sum()) // MIN_SAMPLES_PER_RANK)
        scatter_factor = _reduce_rank(rows, rank)
        omitted_scatter = (rows.square().sum(0) - scatter_factor.square().sum(0)).clamp_min(0)
        return ClassStatistics(
            counts=counts,
            means=self.means + added_fractions[:, None] * mean_differences,
            scatter_factor=scatter_factor,
            residual_scatter=self.residual_scatter + omitted_scatter,
        )

    def map_features(self, source: Tensor, target: Tensor) -> "ClassStatistics":
        """Return these statistics under the affine map that best takes features `source` to `target`.

        The arguments, [images, width], are the same images' features before and after a change of the
        session's recipe. Features that only `target` has are predicted from the others.
        """
        added_width = target.shape[1] - source.shape[1]
        if added_width < 0:
            return self.resize(len(self.counts), target.shape[1]).map_features(
                source[:, :added_width], target
            )
        added_scatter = target.var(0, correction=0)[source.shape[1] :] * self.counts.sum()
        source, means, scatter_factor = (
            F.pad(rows, (0, added_width)) for rows in (source, self.means, self.scatter_factor)
        )
        source_mean = source.mean(0)
        centered_source = source - source_mean
        mean_shift = (target - source).mean(0)
        kernel = centered_source @ centered_source.T
        kernel += (0.1 * kernel.diagonal().mean() + 1e-6) * torch.eye(len(kernel), device=kernel.device)
        coefficients = torch.linalg.solve(kernel, target - source - mean_shift)  # [images, width]
        return self._replace(
            means=means + mean_shift + (means - source_mean) @ centered_source.T @ coefficients,
            scatter_factor=scatter_factor + scatter_factor @ centered_source.T @ coefficients,
            residual_scatter=torch.cat([self.residual_scatter, added_scatter]),
        )


def _reduce_rank(rows: Tensor, rank: int) -> Tensor:
    """Return `rank` combinations of `rows` that retain as much of `rows.T @ rows` as possible."""
    normalized = rows / rows.norm(dim=0).clamp_min(1e-6)  # No feature is preferred for its scale alone.
    _, eigenvectors = torch.linalg.eigh((normalized @ normalized.T).double())
    return eigenvectors.flip(1)[:, :rank].T.float() @ rows
