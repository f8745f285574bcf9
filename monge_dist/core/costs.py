"""Transport costs. Each takes [B, n] and [B, m] and returns [B]."""

from torch import Tensor
from torch.nn import functional


def cosine(x: Tensor, y: Tensor) -> Tensor:
    """−⟨x, y⟩ / (‖x‖ ‖y‖)"""
    return -(functional.normalize(x, dim=-1) * functional.normalize(y, dim=-1)).sum(dim=-1)
