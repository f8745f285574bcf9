"""Loss scaling, clipping and the refusal of non-finite gradients, the same under every engine.

DeepSpeed's own do not serve: with fp16 autocast, ZeRO 1 and 2 clip the gradient while it is still scaled and never
lower the scale after an overflow, and ZeRO 0 applies a NaN gradient in bf16.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_FIRST_SCALE = 2.0**16
_GROWTH_INTERVAL = 2000


class StepGuard:
    """All its state stays on the device, so that the host can run ahead."""

    def __init__(
        self, clip: float, scale_loss: bool, sum_shards: Callable[[Tensor], Tensor], device: torch.device
    ) -> None:
        self.clip, self.scale_loss, self.sum_shards = clip, scale_loss, sum_shards
        self.scale = torch.full((), _FIRST_SCALE if scale_loss else 1.0, device=device)
        self.steps_since_overflow = torch.zeros((), dtype=torch.int64, device=device)
        self.findings: dict[str, Tensor] = {}

    def examine(self, gradient: Tensor) -> tuple[Tensor | None, Tensor]:
        """Of the ranks' mean gradient, or this rank's shard of it: what to divide it by, and 1.0 if it is not finite.

        `findings` gets its norm, and whether the update is lost to a fault, which an overflow of the scale is not.
        """
        norm = self.sum_shards(gradient.dot(gradient)).sqrt()
        refused = (norm - norm).nan_to_num(1.0)
        divisor = (norm / self.clip).maximum(self.scale) if self.clip else None
        if not self.scale_loss:
            self.findings = {"gradient_norm": norm, "is_fault": refused}
            return divisor, refused
        scale = self.scale.clone()
        self.findings = {"gradient_norm": norm / scale, "is_fault": refused * (scale <= 1)}
        self.steps_since_overflow.add_(1).mul_(refused == 0)
        grown = torch.where(self.steps_since_overflow % _GROWTH_INTERVAL == 0, 2 * scale, scale)
        self.scale.copy_(torch.where(refused == 0, grown, (scale / 2).clamp(min=1)))
        return scale if divisor is None else divisor, refused

    def state_dict(self) -> dict[str, Any]:
        if not self.scale_loss:
            return {}
        return {"scale": float(self.scale), "steps_since_overflow": int(self.steps_since_overflow)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.scale_loss and state:
            self.scale.fill_(state["scale"])
            self.steps_since_overflow.fill_(state["steps_since_overflow"])
