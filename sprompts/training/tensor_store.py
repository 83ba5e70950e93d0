"""An append-only list of tensors, one for each training image, that is backed by a temporary file."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

import torch
from torch import Tensor

GPU_MEMORY_DIVISOR = 8
"""On a GPU, the first rows stay on the device, up to its free memory divided by this."""


class _FileRow(NamedTuple):
    """The location and type of a row in the file."""

    offset: int
    shape: torch.Size
    dtype: torch.dtype


class TensorStore:
    """A context manager that stores rows in an unlinked file, which is freed even if the process is killed.

    Args:
        directory: Where the file is created. None selects the system's temporary directory.
        device: The device of the rows that are read back.
    """

    def __init__(self, directory: Path | None, device: torch.device) -> None:
        self._file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115 (closed by __exit__)
        self._device = device
        free_gpu_bytes = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0
        self._remaining_gpu_bytes = free_gpu_bytes // GPU_MEMORY_DIVISOR
        self._rows: list[Tensor | _FileRow] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._rows.clear()
        self._file.close()

    def __getitem__(self, index: int) -> Tensor:
        row = self._rows[index]
        if isinstance(row, Tensor):
            return row
        tensor = torch.empty(row.shape, dtype=row.dtype)
        os.preadv(self._file.fileno(), [tensor.view(torch.uint8).numpy().data], row.offset)
        return tensor.to(self._device)

    def extend(self, rows: Tensor) -> None:
        """Append each slice of `rows` along its first dimension."""
        self._remaining_gpu_bytes -= rows.nbytes
        if self._remaining_gpu_bytes >= 0:
            self._rows.extend(rows.to(self._device))
            return
        start_offset = self._file.tell()
        row_bytes = rows[0].nbytes
        self._file.write(rows.cpu().contiguous().view(torch.uint8).numpy().data)
        self._file.flush()
        self._rows.extend(
            _FileRow(start_offset + index * row_bytes, rows.shape[1:], rows.dtype)
            for index in range(len(rows))
        )

    def stack_rows(self, indices: Sequence[int]) -> Tensor:
        """Return the rows at `indices`, which must have the same shape, as one tensor."""
        return torch.stack([self[index] for index in indices])
