"""From stored rows to tensors on a device."""

import numpy as np
import torch
from torch import Tensor

from monge_dist.core.hardware import on_device
from monge_dist.core.points import Captions, Points
from monge_dist.core.ragged import Column, Ragged, Rows


def to_tensor(column: Column, device: torch.device) -> Tensor:
    """In fp32. Stored fp16 is widened on the device, which halves the transfer."""
    assert isinstance(column, np.ndarray)
    return on_device(column, device).float()


def text_points(rows: Rows, device: torch.device) -> Points:
    pooled, tokens = to_tensor(rows["text"], device), rows.get("tokens")
    return Captions(pooled, to_tensor(tokens.values, device), tokens.lengths) if isinstance(tokens, Ragged) else pooled
