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
    """Takes the place of the optimiser's `step`, so that it sees the gradient after the ranks have averaged it."""

    def __init__(
        self, optimizer: torch.optim.Optimizer, clip: float, scale_loss: bool, sum_shards: Callable[[Tensor], Tensor]
    ) -> None:
        self.optimizer, self.clip, self.scale_loss, self.sum_shards = optimizer, clip, scale_loss, sum_shards
        self.scale = _FIRST_SCALE if scale_loss else 1.0
        self.steps_since_overflow = 0
        self.is_refused: Tensor | bool = True
        self.unguarded_step = optimizer.step
        optimizer.step = self._step  # type: ignore[method-assign, assignment]

    def finish_update(self) -> Tensor | bool:
        """Adapt the loss scale. Returns whether the update was lost to a fault, which an overflow is not.

        Unless the loss is scaled, the answer stays on the device, so that the host can run ahead.
        """
        is_refused, self.is_refused = self.is_refused, True
        if not self.scale_loss or (is_refused and self.scale <= 1):
            return is_refused
        stepped = not is_refused
        self.steps_since_overflow = self.steps_since_overflow + 1 if stepped else 0
        if not stepped:
            self.scale /= 2
        elif self.steps_since_overflow % _GROWTH_INTERVAL == 0:
            self.scale *= 2
        return False

    def state_dict(self) -> dict[str, Any]:
        return {"scale": self.scale, "steps_since_overflow": self.steps_since_overflow} if self.scale_loss else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.scale_loss and state:
            self.scale, self.steps_since_overflow = state["scale"], state["steps_since_overflow"]

    def _step(self) -> None:
        gradients = [p.grad for group in self.optimizer.param_groups for p in group["params"] if p.grad is not None]
        norm = self.sum_shards(torch.nn.utils.get_total_norm(gradients).square()).sqrt() / self.scale
        self.is_refused = ~norm.isfinite()
        divisor = None
        if self.clip or self.scale_loss:
            divisor = self.scale * (norm / self.clip).clamp(min=1) if self.clip else torch.full_like(norm, self.scale)
        if self.optimizer.defaults.get("fused"):  # it divides and refuses by itself, as it does for torch's GradScaler
            vars(self.optimizer).update(grad_scale=divisor, found_inf=self.is_refused.float())
        elif self.is_refused:
            return
        elif divisor is not None:
            torch._foreach_div_(gradients, divisor)
        self.unguarded_step()
