"""Memoizes passes of the frozen backbone, per image, behind the interfaces that the methods call."""

import hashlib
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional as F

from sprompts.backbones.loading import Backbone
from sprompts.backbones.split_vit import FEATURE_VECTOR_COUNT, SplitVit
from sprompts.backbones.vit import Vit
from sprompts.evaluation.cache.fingerprints import compute_fingerprint, fingerprint_backbone_source
from sprompts.inference.patch_features import PATCH_LAYER_COUNT

type ForwardPass = Callable[[Tensor, Tensor | None], Tensor]
"""Maps inputs [images, ...] and optional prompts [images, ...] to outputs [images, ...]."""


class CacheBackend(Protocol):
    """Stores the output of a pass for one image under a digest of its input and prompt."""

    def get_row(self, key: bytes) -> Tensor | None: ...

    def put_rows(self, keys: Sequence[bytes], rows: Tensor, compute_seconds: float) -> None:
        """Store one of `rows` under each of `keys`. `compute_seconds` is the time of the whole pass."""


class MemoryBackend:
    """Holds outputs on their device."""

    def __init__(self) -> None:
        self._rows: dict[bytes, Tensor] = {}

    def get_row(self, key: bytes) -> Tensor | None:
        return self._rows.get(key)

    def put_rows(self, keys: Sequence[bytes], rows: Tensor, compute_seconds: float) -> None:
        self._rows.update(zip(keys, rows, strict=True))


class SqliteBackend:
    """Stores fp32 feature vectors on disk, for all methods and seeds with the same `backbone_fingerprint`."""

    def __init__(self, database: sqlite3.Connection, backbone_fingerprint: str, device: torch.device) -> None:
        self._database = database
        self._key_prefix = bytes.fromhex(backbone_fingerprint)
        self._device = device
        self.saved_seconds = 0.0
        """The total time that it took to compute the rows that `get_row` has returned."""
        database.execute("PRAGMA journal_mode = WAL")
        database.execute("PRAGMA synchronous = NORMAL")
        database.execute(
            "CREATE TABLE IF NOT EXISTS features (key BLOB PRIMARY KEY, vector BLOB, seconds REAL)"
        )

    def get_row(self, key: bytes) -> Tensor | None:
        query = "SELECT vector, seconds FROM features WHERE key = ?"
        record = self._database.execute(query, (self._key_prefix + key,)).fetchone()
        if record is None:
            return None
        vector, compute_seconds = record
        self.saved_seconds += compute_seconds
        return torch.frombuffer(bytearray(vector), dtype=torch.float32).to(self._device)

    def put_rows(self, keys: Sequence[bytes], rows: Tensor, compute_seconds: float) -> None:
        records = [
            (self._key_prefix + key, row.tobytes(), compute_seconds / len(keys))
            for key, row in zip(keys, rows.cpu().numpy(), strict=True)
        ]
        with self._database:
            self._database.executemany("INSERT OR IGNORE INTO features VALUES (?, ?, ?)", records)


class FeatureCache:
    """Caches the passes of `backbone`.

    Full passes without a prompt are stored in `database`. All other passes are cached only inside
    `enable_memory_cache`, so training always runs them, with gradients.
    """

    def __init__(self, database: sqlite3.Connection, backbone: Backbone) -> None:
        self._vit = backbone.vit
        self.backbone_fingerprint = _fingerprint_backbone(backbone)
        self._disk_backend = SqliteBackend(database, self.backbone_fingerprint, backbone.vit.hardware.device)
        self._is_disk_enabled = True
        self._memory_backend: MemoryBackend | None = None

    def encode_images(self, pixels: Tensor, prompts: Tensor | None = None) -> Tensor:
        """Return `backbone.vit(pixels, prompts)`, computing only the images that miss the cache."""
        if prompts is not None:
            return self.run_with_memory_cache(self._vit, pixels, prompts)
        return _run_cached(self._disk_backend if self._is_disk_enabled else None, self._vit, pixels, None)

    def run_with_memory_cache(self, forward: ForwardPass, inputs: Tensor, prompts: Tensor | None) -> Tensor:
        """Return `forward(inputs, prompts)`, through the memory cache if that is enabled.

        The key does not include `forward`, so different passes must not take identical inputs.
        """
        return _run_cached(self._memory_backend, forward, inputs, prompts)

    def read_clock(self) -> float:
        """Return a monotonic time in seconds, to which each disk hit adds the time that it saved.

        A method timed with this clock does not appear faster because an earlier one filled the cache.
        """
        return time.perf_counter() + self._disk_backend.saved_seconds

    @contextmanager
    def enable_memory_cache(self) -> Iterator[None]:
        """Cache prompted and partial passes until the block ends. `prompts` must have a row per image."""
        self._memory_backend = MemoryBackend()
        try:
            yield
        finally:
            self._memory_backend = None

    @contextmanager
    def disable_disk_cache(self) -> Iterator[None]:
        """Compute every unprompted pass until the block ends, for measuring throughput."""
        self._is_disk_enabled = False
        try:
            yield
        finally:
            self._is_disk_enabled = True


class CachedSplitVit(SplitVit):
    """A `SplitVit` that runs both groups of blocks through the memory cache of `cache`."""

    def __init__(self, vit: Vit, cache: FeatureCache) -> None:
        super().__init__(vit)
        self._cache = cache

    def run_shared_blocks(self, pixels: Tensor) -> Tensor:
        forward = super().run_shared_blocks
        return self._cache.run_with_memory_cache(lambda inputs, _: forward(inputs), pixels, None)

    def run_prompted_blocks(self, tokens: Tensor, prompts: Tensor | None) -> Tensor:
        return self._cache.run_with_memory_cache(super().run_prompted_blocks, tokens, prompts)

    def run_prompted_blocks_with_patches(
        self, tokens: Tensor, prompts: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        forward = super().run_prompted_blocks_with_patches

        def run_flattened(flat_tokens: Tensor, prompts: Tensor | None) -> Tensor:
            features, patches = forward(flat_tokens[:, 1:].view(-1, *tokens.shape[1:]).contiguous(), prompts)
            return torch.cat([features, patches.flatten(1)], dim=1)

        # The leading zero distinguishes the key from that of `run_prompted_blocks`.
        outputs = self._cache.run_with_memory_cache(run_flattened, F.pad(tokens.flatten(1), (1, 0)), prompts)
        features, patches = outputs.tensor_split([FEATURE_VECTOR_COUNT * self.vit.width], dim=1)
        return features, patches.unflatten(1, (PATCH_LAYER_COUNT, -1, self.vit.width))


def _fingerprint_backbone(backbone: Backbone) -> str:
    """Identify the weights, the device, the precision and, for a local backbone, its configuration files."""
    source_fingerprint = fingerprint_backbone_source(backbone.name)
    return compute_fingerprint(source_fingerprint, backbone.digest, backbone.vit.hardware.name)


def _run_cached(
    backend: CacheBackend | None, forward: ForwardPass, inputs: Tensor, prompts: Tensor | None
) -> Tensor:
    if backend is None:
        return forward(inputs, prompts)
    keys = _compute_keys(inputs, prompts)
    rows = {index: row for index, key in enumerate(keys) if (row := backend.get_row(key)) is not None}
    missing_indices = [index for index in range(len(keys)) if index not in rows]
    if missing_indices:
        start_time = time.perf_counter()
        outputs = forward(inputs[missing_indices], None if prompts is None else prompts[missing_indices])
        if outputs.is_cuda:
            torch.cuda.synchronize(outputs.device)
        compute_seconds = time.perf_counter() - start_time
        backend.put_rows([keys[index] for index in missing_indices], outputs, compute_seconds)
        rows.update(zip(missing_indices, outputs, strict=True))
    return torch.stack([rows[index] for index in range(len(keys))])


def _compute_keys(inputs: Tensor, prompts: Tensor | None) -> list[bytes]:
    input_digests = _hash_rows(inputs)
    if prompts is None:
        return input_digests
    # A session without prompts gets zeros in a batch with one that has prompts, so zeros mean no prompt.
    nonzero_flags = prompts.flatten(1).any(1).tolist()
    return [
        input_digest + prompt_digest if is_nonzero else input_digest
        for input_digest, prompt_digest, is_nonzero in zip(
            input_digests, _hash_rows(prompts), nonzero_flags, strict=True
        )
    ]


def _hash_rows(rows: Tensor) -> list[bytes]:
    return [hashlib.sha256(row).digest() for row in rows.cpu().contiguous().view(torch.uint8).numpy()]
