"""From stored rows to tensors on a device."""

from collections.abc import Sequence
from itertools import accumulate
from math import prod

import numpy as np
import torch
from torch import Tensor

from monge_dist.core.hardware import on_device
from monge_dist.core.layout import Gathered, HostArrays
from monge_dist.core.ragged import Column

_ALIGNMENT = 256  # bytes, as the device's allocator gives


def to_tensor(column: Column, device: torch.device) -> Tensor:
    """In fp32. Stored fp16 is widened on the device, which halves the transfer."""
    assert isinstance(column, np.ndarray)
    return on_device(column, device).float()


def transfer(batches: Sequence[HostArrays], device: torch.device) -> list[dict[str, Tensor]]:
    """All the arrays in one copy from pinned memory, for which the host does not wait."""
    if device.type == "cpu":
        return [
            {name: on_device(a.take() if isinstance(a, Gathered) else a, device) for name, a in batch.items()}
            for batch in batches
        ]
    arrays = [array for batch in batches for array in batch.values()]
    sizes = [prod(array.shape) * array.dtype.itemsize for array in arrays]
    *offsets, total = accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0)
    staged, dtypes = torch.empty(total, dtype=torch.uint8, pin_memory=device.type == "cuda"), []
    for array, offset in zip(arrays, offsets, strict=True):
        place: np.ndarray = np.ndarray(array.shape, array.dtype, staged.numpy(), offset)
        array.take(out=place) if isinstance(array, Gathered) else np.copyto(place, array)
        dtypes.append(torch.from_numpy(place).dtype)
    moved = staged.to(device, non_blocking=True)
    tensors = (
        moved[offset : offset + size].view(dtype).view(array.shape)
        for array, offset, size, dtype in zip(arrays, offsets, sizes, dtypes, strict=True)
    )
    return [{name: next(tensors) for name in batch} for batch in batches]
