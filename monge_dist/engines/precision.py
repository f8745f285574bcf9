"""Mixed precision: weights and optimiser state in fp32, matrix products in a narrower type."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from monge_dist.config.specs import Precision
from monge_dist.core.hardware import has_bf16

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def resolve_precision(precision: Precision, device: torch.device) -> torch.dtype:
    if precision == "auto":
        return torch.bfloat16 if has_bf16(device) else torch.float32
    return _DTYPES[precision]


@contextmanager
def mixed_precision(dtype: torch.dtype, device: torch.device) -> Iterator[None]:
    with ExitStack() as stack:
        if dtype != torch.float32:
            stack.enter_context(torch.autocast(device.type, dtype))
            if device.type == "cpu" and not (dtype == torch.bfloat16 and has_bf16(device)):
                stack.enter_context(_RoundedProducts(dtype))
        yield


@contextmanager
def deterministic_kernels() -> Iterator[None]:
    """Enter it before the first use of a GPU, when cuBLAS and NCCL read their settings."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    os.environ.setdefault("NCCL_ALGO", "Ring")
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)


class _RoundedProducts(TorchFunctionMode):
    """What half-precision hardware computes, on a CPU that has none: rounded operands, fp32 sums, a rounded result.

    torch's own kernels for such CPUs are up to sixty times slower than fp32.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func in (functional.linear, torch.bmm) and torch.is_autocast_enabled("cpu"):
            with torch.autocast("cpu", enabled=False):
                return func(*map(self._round, args), **kwargs or {}).to(self.dtype)
        return func(*args, **kwargs or {})

    def _round(self, value: Any) -> Any:
        return value.to(self.dtype).float() if isinstance(value, Tensor) and value.is_floating_point() else value
