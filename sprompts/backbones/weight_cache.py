"""Stores verified weights, so that a later process maps them into memory without importing their library.

The cache is an optimization only: a file that is missing, stale or corrupt is a miss, and a failed write is
ignored. It is part of the Hugging Face cache, so it shares the volume of the weights that it derives from.
"""

import dataclasses
import hashlib
import json
import logging
import os
import shutil
import tempfile
import time
import zlib
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import constants as hub_constants
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file
from torch import Tensor

from sprompts.backbones import weights
from sprompts.backbones.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

CHECKSUM_CHUNK_BYTES = 2**18
CHECKSUM_PAGE_BYTES = 2**12
MIN_FREE_BYTES = 2**30
"""The disk space that a write must leave, since the registry may be on the same disk."""
ABANDONED_WRITE_SECONDS = 3600
"""The age at which a temporary directory is assumed to belong to a process that was killed."""

_STORED_TYPES: dict[str, Any] = {
    stored_type.__name__: stored_type
    for stored_type in (
        Tokenizer,
        weights.Affine,
        weights.AttentionPoolWeights,
        weights.BlockWeights,
        weights.Preprocessing,
        weights.TextWeights,
        weights.TowerWeights,
        weights.VisionWeights,
    )
}
"""The only classes that reading a file constructs."""


class WeightCache:
    """The cached values of the backbone `name`, each in a file named `KEY.CHECKSUM.safetensors`."""

    def __init__(self, name: str) -> None:
        name_digest = hashlib.sha256(os.fsencode(name)).hexdigest()[:32]
        self.directory = Path(hub_constants.HF_ASSETS_CACHE) / "sprompts" / name_digest

    def read_value(self, key: str) -> Any:
        """Return the value that this version of the code wrote for `key`, or None.

        Its tensors are private memory maps of the file.
        """
        try:
            for path in self.directory.glob(f"{key}.*.safetensors"):
                with safe_open(path, "pt") as file:
                    metadata = file.metadata() or {}
                    code_fingerprint, structure = json.loads(metadata["value"])
                    if code_fingerprint == _fingerprint_code() and path.name == _get_file_name(key, path):
                        return _decode_value(structure, file)
        except (OSError, SafetensorError, ValueError, LookupError, TypeError, RuntimeError) as error:
            logger.debug("The cached %s in %s cannot be read: %r", key, self.directory, error)
        return None

    def write_value(self, key: str, value: Any) -> bool:
        """Replace the value of `key` atomically, and return whether that succeeded.

        `value` is a tree of tensors, JSON values and the classes of `sprompts.backbones.weights`.
        """
        tensors: list[Tensor] = []
        metadata = {"value": json.dumps([_fingerprint_code(), _encode_value(value, tensors)])}
        arrays = {str(index): tensor.contiguous().numpy() for index, tensor in enumerate(tensors)}
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
            self._remove_abandoned_writes()
            byte_count = sum(array.nbytes for array in arrays.values())
            if shutil.disk_usage(self.directory).free < byte_count + MIN_FREE_BYTES:
                return False
            with tempfile.TemporaryDirectory(prefix="writing-", dir=self.directory) as temporary_directory:
                temporary_path = Path(temporary_directory) / key
                save_file(arrays, temporary_path, metadata)
                # The checksum also detects a file that a power failure left incomplete.
                path = temporary_path.replace(self.directory / _get_file_name(key, temporary_path))
            for stale_path in set(self.directory.glob(f"{key}.*.safetensors")) - {path}:
                stale_path.unlink(missing_ok=True)
        except (OSError, SafetensorError) as error:
            logger.debug("The %s cannot be cached in %s: %r", key, self.directory, error)
            return False
        return True

    def _remove_abandoned_writes(self) -> None:
        for path in self.directory.glob("writing-*"):
            with suppress(FileNotFoundError):  # Its writer has just finished.
                if time.time() - path.stat().st_mtime > ABANDONED_WRITE_SECONDS:
                    shutil.rmtree(path)


def _get_file_name(key: str, path: Path) -> str:
    """Return the name that the file at `path` must have. Reading it in chunks maps none of its pages."""
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(CHECKSUM_CHUNK_BYTES):
            if len(chunk) == CHECKSUM_CHUNK_BYTES:
                # Summing each page first is several times faster than a CRC of every byte.
                pages = np.frombuffer(chunk, np.uint64).reshape(len(chunk) // CHECKSUM_PAGE_BYTES, -1)
                chunk = pages.sum(1).tobytes()
            checksum = zlib.crc32(chunk, checksum)
    return f"{key}.{checksum:08x}.safetensors"


@cache
def _fingerprint_code() -> str:
    """Identify the libraries and the source of this package, which includes the stored field names."""
    digest = hashlib.sha256(repr([version(name) for name in ("torch", "timm", "open_clip_torch")]).encode())
    for path in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _encode_value(value: Any, tensors: list[Tensor]) -> Any:
    """Return `value` as JSON, where a list is a type name and its content. Appends to `tensors`."""
    type_name = type(value).__name__
    if isinstance(value, Tensor):
        tensors.append(value)
        return ["Tensor", str(len(tensors) - 1)]
    if isinstance(value, dict):
        return {key: _encode_value(item, tensors) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [type_name, [_encode_value(item, tensors) for item in value]]
    if dataclasses.is_dataclass(value):
        items = [getattr(value, field.name) for field in dataclasses.fields(value)]
        return [type_name, [_encode_value(item, tensors) for item in items]]
    return value


def _decode_value(structure: Any, file: Any) -> Any:
    """Invert `_encode_value`, with the tensors of the open safetensors `file`."""
    match structure:
        case ["Tensor", key]:
            return file.get_tensor(key)
        case [type_name, encoded_items]:
            items = [_decode_value(item, file) for item in encoded_items]
            if type_name in ("list", "tuple"):
                return items if type_name == "list" else tuple(items)
            return _STORED_TYPES[type_name](*items)
        case dict():
            return {key: _decode_value(item, file) for key, item in structure.items()}
    return structure
