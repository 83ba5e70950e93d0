"""Tests a CUDA device, and explains why one cannot be used."""

import ctypes
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch

PCI_DEVICES_DIRECTORY = Path("/sys/bus/pci/devices")
DEVICE_FILES_DIRECTORY = Path("/dev")
_NVIDIA_VENDOR_ID = "0x10de"
_DISPLAY_CONTROLLER_CLASS = "0x03"


@dataclass(frozen=True, kw_only=True)
class CudaEnvironment:
    """What the machine and the installed torch provide. CUDA versions are (major, minor)."""

    has_gpu: bool
    torch_cuda_version: tuple[int, int] | None
    """None if torch was built without CUDA."""
    driver_cuda_version: tuple[int, int] | None
    """The latest version that the driver supports, or None if no driver is installed."""
    visible_devices: str | None
    """The value of `CUDA_VISIBLE_DEVICES`."""

    @classmethod
    def from_machine(cls) -> Self:
        major, _, minor = (torch.version.cuda or "").partition(".")
        return cls(
            has_gpu=has_nvidia_gpu(),
            torch_cuda_version=(int(major), int(minor)) if major else None,
            driver_cuda_version=_read_driver_cuda_version(),
            visible_devices=os.environ.get("CUDA_VISIBLE_DEVICES"),
        )


def has_nvidia_gpu() -> bool:
    """Return whether the machine has an NVIDIA GPU. The PCI bus lists one even if it has no driver."""
    return any(DEVICE_FILES_DIRECTORY.glob("nvidia[0-9]*")) or any(
        (device / "vendor").read_text().startswith(_NVIDIA_VENDOR_ID)
        and (device / "class").read_text().startswith(_DISPLAY_CONTROLLER_CLASS)
        for device in PCI_DEVICES_DIRECTORY.glob("*")
    )


def explain_missing_cuda(environment: CudaEnvironment) -> str:
    """Return the cause and the remedy for `torch.cuda.is_available()` being false in `environment`."""
    required = environment.torch_cuda_version
    supported = environment.driver_cuda_version
    if not environment.has_gpu and supported is None:
        return "no NVIDIA GPU or driver was found on this machine"
    if required is None:
        return "the installed torch is a CPU-only build; install a CUDA build of torch and torchvision"
    if supported is None:
        return (
            "the NVIDIA driver (libcuda.so.1) is missing; install it, "
            "or start the container with GPU access through the NVIDIA Container Toolkit"
        )
    # A driver runs every minor version of its major version.
    if supported[0] < required[0]:
        return (
            f"the NVIDIA driver supports CUDA {supported[0]}.{supported[1]}, and torch needs CUDA "
            f"{required[0]}; update the driver, or install a torch built for CUDA {supported[0]}"
        )
    if environment.visible_devices is not None:
        return (
            f"CUDA_VISIBLE_DEVICES={environment.visible_devices!r} selects no usable GPU; unset or correct it"
        )
    return "the NVIDIA driver reports no usable GPU; check that `nvidia-smi` lists one"


def find_device_fault(device: torch.device) -> str | None:
    """Run a matrix product on the CUDA `device`. Return None if it is correct, and otherwise the cause."""
    capability = None
    try:
        capability = torch.cuda.get_device_capability(device)
        return None if _run_test_computation(device) else f"{device} computed a wrong result in its self-test"
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        architectures = torch.cuda.get_arch_list()
        if capability and not is_capability_supported(capability, architectures):
            return (
                f"{device} has compute capability {capability[0]}.{capability[1]}, and the installed torch "
                f"supports only {', '.join(architectures)}; install a torch built for this GPU"
            )
        first_line = str(error).strip().partition("\n")[0].rstrip(".")
        return f"{device} failed its self-test ({first_line})"


def is_capability_supported(capability: tuple[int, int], architectures: Sequence[str]) -> bool:
    """Return whether code for one of `architectures` runs on a GPU of the compute `capability`.

    Machine code (`sm_`) runs on later minor versions only, and PTX (`compute_`) on every later version.

    >>> [is_capability_supported(gpu, ["sm_75", "sm_80", "compute_120"]) for gpu in [(7, 0), (8, 9), (13, 0)]]
    [False, True, True]
    """
    for architecture in architectures:
        kind, _, number = architecture.partition("_")
        if kind in ("sm", "compute"):
            version = divmod(int(number.rstrip("af")), 10)
            if version <= capability and (kind == "compute" or version[0] == capability[0]):
                return True
    return False


def _run_test_computation(device: torch.device) -> bool:
    matrix = torch.ones(8, 8, device=device)
    return (matrix @ matrix).sum().item() == 8**3


def _read_driver_cuda_version() -> tuple[int, int] | None:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))  # 1000 * major + 10 * minor
    return (version.value // 1000, version.value % 1000 // 10) if version.value else None
