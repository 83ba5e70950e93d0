"""Device selection. The GPUs here are simulated, by replacing functions of `torch.cuda`."""

import os
from dataclasses import replace

import pytest
import torch

from sprompts.errors import SpromptsError
from sprompts.hardware import gpu_diagnosis
from sprompts.hardware.device import check_device_process, select_hardware
from sprompts.hardware.gpu_diagnosis import CudaEnvironment, explain_missing_cuda, has_nvidia_gpu

WORKING_ENVIRONMENT = CudaEnvironment(
    has_gpu=True, torch_cuda_version=(13, 2), driver_cuda_version=(13, 0), visible_devices=None
)


@pytest.fixture
def add_pci_device(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_diagnosis, "PCI_DEVICES_DIRECTORY", tmp_path)
    monkeypatch.setattr(gpu_diagnosis, "DEVICE_FILES_DIRECTORY", tmp_path)

    def add_device(vendor, device_class):
        directory = tmp_path / f"{vendor}-{device_class}"
        directory.mkdir()
        (directory / "vendor").write_text(f"{vendor}\n")
        (directory / "class").write_text(f"{device_class}\n")

    return add_device


def simulate_gpus(monkeypatch, capabilities, errors):
    """Simulate one GPU for each of `capabilities`, whose computations raise `errors[index]` if present."""

    def run_test_computation(device):
        if device.index in errors:
            raise RuntimeError(errors[device.index])
        return True

    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(capabilities))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capabilities[device.index])
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80", "sm_90a", "compute_120"])
    monkeypatch.setattr(gpu_diagnosis, "_run_test_computation", run_test_computation)


def test_auto_selects_a_gpu_if_available_and_an_unknown_device_is_rejected():
    assert select_hardware("auto").is_cuda == torch.cuda.is_available()
    with pytest.raises(SpromptsError, match="cuda:99"):
        select_hardware("cuda:99")
    with pytest.raises(SpromptsError, match="no device 'tpu'"):
        select_hardware("tpu")


def test_the_test_computation_accepts_correct_arithmetic():
    assert gpu_diagnosis._run_test_computation(torch.device("cpu"))


@pytest.mark.parametrize(
    ("changes", "expected_cause"),
    [
        ({"has_gpu": False, "driver_cuda_version": None}, "no NVIDIA GPU or driver"),
        ({"torch_cuda_version": None}, "CPU-only build"),
        ({"driver_cuda_version": None}, "driver (libcuda.so.1) is missing"),
        ({"driver_cuda_version": (12, 4), "visible_devices": "0"}, "CUDA 12.4, and torch needs CUDA 13"),
        ({"visible_devices": ""}, "CUDA_VISIBLE_DEVICES=''"),
        ({}, "nvidia-smi"),
    ],
)
def test_missing_cuda_is_explained_by_its_cause(changes, expected_cause):
    assert expected_cause in explain_missing_cuda(replace(WORKING_ENVIRONMENT, **changes))


def test_auto_warns_about_a_cpu_only_torch_only_if_the_machine_has_a_gpu(add_pci_device, monkeypatch, caplog):
    simulate_gpus(monkeypatch, [], {})
    monkeypatch.setattr(torch.version, "cuda", None)
    add_pci_device("0x8086", "0x030000")  # Another vendor's graphics.
    add_pci_device("0x10de", "0x040300")  # NVIDIA audio.
    assert not has_nvidia_gpu()
    assert not select_hardware("auto").is_cuda
    assert caplog.text == ""
    add_pci_device("0x10de", "0x030200")
    assert not select_hardware("auto").is_cuda
    assert "The GPU is not used: the installed torch is a CPU-only build" in caplog.text
    with pytest.raises(SpromptsError, match="CPU-only build"):
        select_hardware("cuda")


@pytest.mark.parametrize(
    ("capability", "error", "expected_cause"),
    [
        ((7, 0), "CUDA error: no kernel image is available", "cuda:0 has compute capability 7.0"),
        (
            (8, 6),
            "CUDA error: uncorrectable ECC error\nAdvice.",
            "self-test (CUDA error: uncorrectable ECC error)",
        ),
    ],
)
def test_auto_skips_a_gpu_that_fails_its_self_test_and_cuda_raises(
    monkeypatch, caplog, capability, error, expected_cause
):
    simulate_gpus(monkeypatch, [capability], {0: error})
    assert not select_hardware("auto").is_cuda
    assert expected_cause in caplog.text
    with pytest.raises(SpromptsError) as raised:
        select_hardware("cuda")
    assert expected_cause in str(raised.value)
    simulate_gpus(monkeypatch, [capability, (9, 0)], {0: error})
    assert select_hardware("auto").device == torch.device("cuda:1")


def test_only_a_gpu_of_another_process_is_refused():
    check_device_process(torch.device("cuda:0"), os.getpid())
    check_device_process(torch.device("cpu"), os.getppid())
    with pytest.raises(SpromptsError, match="spawn"):
        check_device_process(torch.device("cuda:0"), os.getppid())
