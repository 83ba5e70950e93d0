"""Encodes the samples of a training batch at one resolution, without repeating a pass."""

from collections.abc import Callable, Iterator, Sequence
from itertools import batched

import torch
from torch import Tensor

from sprompts.backbones.split_vit import SplitVit
from sprompts.inference.encoder import Encoding
from sprompts.training.tensor_store import TensorStore

type TokenSource = Callable[[Sequence[int]], Iterator[Tensor]]
"""Yields the shared blocks' output for the samples with the given indices, in batches."""


class SampleEncoder:
    """Runs the prompted blocks under fixed `prompts`, and keeps the results of the leading samples.

    Args:
        split_vit: The backbone of `resolution`.
        resolution: The resolution of the tokens of `iterate_tokens`.
        prompts: The session's prompts, or None.
        iterate_tokens: Supplies the shared blocks' output.
        order: All sample indices. A *leading* sample is one at the start of this order.
        report_step: Called before each batch. It raises an exception to cancel training.
    """

    def __init__(
        self,
        split_vit: SplitVit,
        resolution: int,
        prompts: Tensor | None,
        iterate_tokens: TokenSource,
        order: Sequence[int],
        report_step: Callable[[int], None],
    ) -> None:
        self.split_vit = split_vit
        self.resolution = resolution
        self.prompts = prompts
        self.iterate_tokens = iterate_tokens
        self._order = order
        self._report_step = report_step
        self._feature_batches: list[Tensor] = []
        self._encoded_count = 0

    def get_leading_features(self, count: int) -> Tensor:
        """Return the features of the first `count` samples, [count, width]."""
        for encoding in self.iterate_encodings(self._order[self._encoded_count : count], with_patches=False):
            self._keep_features(encoding.features)
        return torch.cat(self._feature_batches)[:count]

    def store_leading_patches(self, count: int, patch_store: TensorStore) -> None:
        """Append the patches of the first `count` samples to `patch_store`, and keep their features too."""
        has_features = self._encoded_count >= count
        if not has_features:
            self._feature_batches.clear()
            self._encoded_count = 0
        for features, _, patches in self.iterate_encodings(self._order[:count], with_patches=True):
            assert patches is not None
            if not has_features:
                self._keep_features(features)
            patch_store.extend(patches.half())

    def iterate_encodings(self, indices: Sequence[int], *, with_patches: bool) -> Iterator[Encoding]:
        """Yield the encodings of the samples at `indices`, in batches."""
        prompts = None if self.prompts is None else self.prompts[None]
        for tokens in self.iterate_tokens(indices):
            self._report_step(len(tokens))
            tokens = tokens.to(self.split_vit.vit.hardware.dtype)
            if with_patches:
                features, patches = self.split_vit.run_prompted_blocks_with_patches(tokens, prompts)
                yield Encoding(features, patches=patches)
            else:
                yield Encoding(self.split_vit.run_prompted_blocks(tokens, prompts))

    def _keep_features(self, features: Tensor) -> None:
        self._feature_batches.append(features)
        self._encoded_count += len(features)


def read_stored_tokens(token_store: TensorStore, batch_size: int) -> TokenSource:
    """Return a source that reads `token_store`, whose rows are in the order of the sample indices."""
    return lambda indices: map(token_store.stack_rows, batched(indices, batch_size))
