"""The fast path has to prove itself: on the real device, it must give the plain path's gradient."""

from collections.abc import Sequence

import torch
from torch import Tensor

from monge_dist.config.errors import describe
from monge_dist.core.protocols import Piece
from monge_dist.engines.gradients import Gradient
from monge_dist.engines.learners import Learner

# Of each parameter's gradient. The compiler rounds intermediate values less often than the plain path does.
_TOLERANCES = {torch.float32: 2e-3, torch.float16: 0.02, torch.bfloat16: 0.05}


def find_fault(
    fast: Gradient, plain: Gradient, learner: Learner, pieces: Sequence[Piece], dtype: torch.dtype
) -> str | None:
    """Why `fast` cannot be trusted, if it cannot. No weight changes.

    It is built on the first piece and judged on the last, so that a path that has kept its first input fails.
    """
    scale = learner.guard.scale
    first_scale = scale.clone()
    try:
        while not torch.nn.utils.get_total_norm(expected := _outcome(plain, learner, pieces[-1])).isfinite():
            if scale <= 1:
                return "the plain path's first gradient is not finite, so there is nothing to compare with"
            scale.div_(4)
        try:
            fast(pieces[0])
            learner.weights.gradient.zero_()
            found = _outcome(fast, learner, pieces[-1])
        except Exception as error:  # the compiler and the driver raise errors of every type
            return describe(error)
    finally:
        scale.copy_(first_scale)
    errors = torch.stack([(a - b).norm() for a, b in zip(found, expected, strict=True)])
    sizes = torch.stack([part.norm() for part in expected])
    sizes += 0.01 * sizes.median()  # a gradient that is zero in theory is all rounding
    worst = float((errors / sizes.clamp(min=1e-30)).max())
    return None if worst <= _TOLERANCES[dtype] else f"it differs from the plain path by {worst:.1%}"


def _outcome(gradient: Gradient, learner: Learner, piece: Piece) -> list[Tensor]:
    """Each parameter's gradient. The loss is no test: it is a difference, which may be near zero by chance."""
    gradient(piece)
    return learner.weights.split(learner.weights.gradient.clone())
