"""What the machine can do."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from monge_dist.config.gpus import is_cpu_asked_for


def default_device() -> torch.device:
    return torch.device("cuda" if not is_cpu_asked_for() and torch.cuda.is_available() else "cpu")


def on_device(values: np.ndarray, device: torch.device) -> torch.Tensor:
    """Through pinned memory, so that the host does not wait for the device."""
    tensor = torch.from_numpy(np.require(values, requirements="W"))
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def has_bf16(device: torch.device) -> bool:
    """Whether the device multiplies bf16 matrices in hardware. Elsewhere bf16 is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


@contextmanager
def plain_kernels() -> Iterator[None]:
    """For tiny operations on a CPU, where waking threads and setting up oneDNN take longer than the arithmetic."""
    threads, has_onednn = torch.get_num_threads(), torch.backends.mkldnn.enabled
    torch.set_num_threads(1)
    torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        torch.backends.mkldnn.enabled = has_onednn
