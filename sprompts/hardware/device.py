"""Selects the compute device, the precision and the kernels for them."""

import logging
import os
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from sprompts.core.options import Precision
from sprompts.errors import SpromptsError
from sprompts.hardware.gpu_diagnosis import (
    CudaEnvironment,
    explain_missing_cuda,
    find_device_fault,
    has_nvidia_gpu,
)
from sprompts.hardware.linear import FrozenLinear, Int8Linear, PackedLinear, PairedInt8Linear

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Hardware:
    """A device and the precision to use on it."""

    device: torch.device
    precision: Precision
    pack_weights: bool = True
    """Whether to pack floating-point weights for the CPU, which takes longer than a single pass saves."""

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the activations between layers."""
        return torch.bfloat16 if self.precision == "bf16" else torch.float32

    @property
    def attention_dtype(self) -> torch.dtype:
        """The dtype of queries, keys and values."""
        return torch.bfloat16 if self.precision == "int8" and supports_bf16(self.device) else self.dtype

    @property
    def name(self) -> str:
        """The device and the precision for display, such as `CPU, int8`."""
        return f"{torch.cuda.get_device_name(self.device) if self.is_cuda else 'CPU'}, {self.precision}"

    def without_int8(self) -> Self:
        """Return this hardware with fp32 instead of int8, for layers too small or sensitive to quantize."""
        return replace(self, precision="fp32") if self.precision == "int8" else self

    def cast_tensor(self, tensor: Tensor) -> Tensor:
        """Return `tensor` on the device, in the dtype of the activations."""
        return tensor.to(self.device, self.dtype)

    def create_linear(
        self, weight: Tensor, bias: Tensor, *, follows_activation: bool = False
    ) -> FrozenLinear:
        """Return the fastest `FrozenLinear` for this hardware. The arguments are that class's."""
        layer_class = self._select_linear_class()
        return layer_class(
            self.cast_tensor(weight), self.cast_tensor(bias), follows_activation=follows_activation
        )

    def _select_linear_class(self) -> type[FrozenLinear]:
        if self.precision == "int8":
            return Int8Linear if _cpu_supports_any("avx512_vnni", "avx_vnni") else PairedInt8Linear
        if not self.pack_weights or self.is_cuda or not _cpu_supports_any("avx512_f"):
            return FrozenLinear
        return PackedLinear if self.precision == "fp32" or supports_bf16(self.device) else FrozenLinear


CPU_FP32 = Hardware(torch.device("cpu"), "fp32", pack_weights=False)
"""The reference arithmetic, for passes that run once while a backbone loads."""


def select_hardware(
    device: str = "auto", precision: Precision = "auto", *, allow_int8: bool = True
) -> Hardware:
    """Resolve the `device` and `precision` settings.

    Args:
        device: `cpu`, `cuda`, `cuda:INDEX`, or `auto` for the first GPU that passes a self-test, or
            else the CPU, with a warning if the machine has a GPU.
        precision: `auto` selects the fastest precision that the device supports.
        allow_int8: Whether `auto` may select int8.

    Raises:
        SpromptsError: The device does not exist, fails its self-test, or does not support int8.
    """
    torch_device = _resolve_device(device)
    if precision == "int8" and not supports_int8(torch_device):
        raise SpromptsError("Precision int8 needs a CPU with AVX2 instructions; use auto, bf16 or fp32.")
    if precision != "auto":
        return Hardware(torch_device, precision)
    if allow_int8 and supports_int8(torch_device):
        return Hardware(torch_device, "int8")
    return Hardware(torch_device, "bf16" if supports_bf16(torch_device) else "fp32")


def check_device_process(device: torch.device, owner_process_id: int) -> None:
    """Raise `SpromptsError` if `device` is a GPU that was initialized before this process was forked."""
    if device.type == "cuda" and os.getpid() != owner_process_id:
        raise SpromptsError(
            f"A model on {device} cannot be used in a forked process; create it after the fork, "
            'start the process with `multiprocessing.get_context("spawn")`, or pass device="cpu".'
        )


def supports_bf16(device: torch.device) -> bool:
    """Return whether `device` has native bf16. Emulated bf16 is several times slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return _cpu_supports_any("avx512_bf16", "amx_bf16")


def supports_int8(device: torch.device) -> bool:
    """Return whether `device` can run the int8 kernels, which need a CPU with AVX2."""
    return device.type == "cpu" and _cpu_supports_any("avx2")


def _cpu_supports_any(*instruction_sets: str) -> bool:
    """Return whether oneDNN is available and the CPU has at least one of `instruction_sets`."""
    capabilities = torch.cpu.get_capabilities()
    return torch.backends.mkldnn.is_available() and any(capabilities.get(name) for name in instruction_sets)


def _resolve_device(name: str) -> torch.device:
    name = name.strip().lower()
    if name == "cpu":
        return torch.device("cpu")
    gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    gpu_names = [f"cuda:{index}" for index in range(gpu_count)]
    if name == "auto":
        return _select_working_device(gpu_names)
    indexed_name = "cuda:0" if name == "cuda" else name
    if indexed_name in gpu_names:
        fault = find_device_fault(torch.device(indexed_name))
    elif indexed_name.startswith("cuda:") and not gpu_names:
        fault = explain_missing_cuda(CudaEnvironment.from_machine())
    else:
        choices = ", ".join(["auto", "cpu", *gpu_names])
        raise SpromptsError(f"There is no device {name!r} on this machine; choose from {choices}.")
    if fault:
        raise SpromptsError(f"The device {name!r} cannot be used: {fault}.")
    return torch.device(indexed_name)


def _select_working_device(gpu_names: list[str]) -> torch.device:
    """Return the first of `gpu_names` that passes its self-test, or the CPU, and log each unused GPU."""
    for device in map(torch.device, gpu_names):
        fault = find_device_fault(device)
        if fault is None:
            return device
        logger.warning("A GPU is not used: %s.", fault)
    if not gpu_names and has_nvidia_gpu():
        logger.warning("The GPU is not used: %s.", explain_missing_cuda(CudaEnvironment.from_machine()))
    return torch.device("cpu")
