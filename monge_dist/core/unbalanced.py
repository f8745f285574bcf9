"""min over π ≥ 0 of  E_π c + τ KL(π₁ ‖ a) + τ KL(π₂ ‖ b), between two weighted sets of points."""

from typing import NamedTuple

from torch import Tensor

_USUAL_SHARE = 0.1  # of the costs' scale. Planted clusters stay apart from 0.03 to 0.3, and mix at 1
_BLUR_OF_TAU, _BLUR_OF_SCALE = 0.05, 0.01
_ROUNDS, _STEPS_IN_A_ROUND = 30, 20
_LEAST_EXPONENT = -340  # so that a product of two stays within fp64


class Relaxed(NamedTuple):
    source: Tensor  # π₁ / a, up to a factor
    target: Tensor  # π₂ / b
    mass: Tensor  # the weight of each source point with which its part of the plan, and the others', make up b
    cost: float  # per unit of the plan


def cost_scale(costs: Tensor) -> float:
    """What a random partner costs beyond the cheapest one. A median, so that outliers do not set it."""
    excess = costs - costs.min()
    return float(excess[excess > 0].median().nan_to_num(1))


def usual_tau(costs: Tensor) -> float:
    return float(f"{_USUAL_SHARE * cost_scale(costs):.2g}")


def relax(costs: Tensor, a: Tensor, b: Tensor, tau: float, epsilon: float | None = None) -> Relaxed:
    """By Sinkhorn's iteration, with the translation step of Séjourné et al. (2022). `a` and `b` sum to 1.

    Without an `epsilon`, or with one too small to iterate on, the blur is a small share of τ and of the costs.
    """
    blur = max(epsilon or 0, min(_BLUR_OF_TAU * tau, _BLUR_OF_SCALE * cost_scale(costs)))
    costs, damping = costs - costs.min(), tau / (tau + blur)
    f = costs.amin(dim=1)
    g = (costs - f[:, None]).amin(dim=0)
    for _ in range(_ROUNDS):
        # The kernel is made anew about the potentials so far, with a 1 in each row and column, so nothing underflows.
        first_f, first_g = f, g
        row_shift = (costs - g).amin(dim=1)
        column_shift = (costs - row_shift[:, None]).amin(dim=0)
        kernel = ((row_shift[:, None] + column_shift - costs) / blur).clamp_(min=_LEAST_EXPONENT).exp_()
        for _ in range(_STEPS_IN_A_ROUND):
            f = damping * (row_shift - blur * _log_product(kernel, b.log() + (g - column_shift) / blur))
            g = damping * (column_shift - blur * _log_product(kernel.T, a.log() + (f - row_shift) / blur))
            shift = tau / 2 * ((a.log() - f / tau).logsumexp(0) - (b.log() - g / tau).logsumexp(0))
            f, g = f + shift, g - shift
        if a @ (f - first_f).abs() + b @ (g - first_g).abs() < 0.02 * blur:
            break
    logits = (g - costs) / blur + b.log()
    sources, targets = (a.log() - f / tau).softmax(dim=0), (b.log() - g / tau).softmax(dim=0)
    origins = ((f[:, None] - costs) / blur + a.log()[:, None]).softmax(dim=0)
    cost = float(sources @ (logits.softmax(dim=1) * costs).sum(dim=1))
    return Relaxed(sources / a, targets / b, origins @ b / a, cost)


def _log_product(kernel: Tensor, logs: Tensor) -> Tensor:
    top = logs.max()
    scales = (logs - top).clamp(min=_LEAST_EXPONENT).exp()
    return top + (kernel @ scales).log()
