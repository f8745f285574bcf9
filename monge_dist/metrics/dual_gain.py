"""What the dual would gain from a better potential: the estimate of E2.

If f changes by δ, the dual gains about  E δ(y) − E δ(reply) − ½ E[∇δᵀ H⁻¹ ∇δ],  where H is the Hessian of c(x, ·) − f
and `reply` attains f's c-transform at x. Throughout, `root` is a matrix with root · rootᵀ = H⁻¹.
"""

import torch
from torch import Tensor

from monge_dist.core.soap import Soap
from monge_dist.nn.layers import SkipNetwork

_FOLDS = 8
_WAVES = 256
_MOST_SQUARES = 600
_LEAST_WITNESS_ROWS = 500
_WITNESS_STEPS = 120
_WITNESS_BATCH = 256


def dual_gain(replies: Tensor, y: Tensor, root: Tensor) -> float:
    rows = min(len(replies), len(y))
    mean, spread = y.double().mean(dim=0), y.double().std(dim=0)
    spread = spread.clamp(min=0.01 * float(spread.max()))
    replies, y, root = (replies[:rows] - mean) / spread, (y[:rows] - mean) / spread, root / spread[:, None]
    gains = [0.0, _ridge_gain(replies, y, root)]
    if rows >= _LEAST_WITNESS_ROWS:
        gains.append(_witness_gain(replies.float(), y.float(), root))
    return max(gains)


def _newton_gain(gradients: Tensor, hessian: Tensor) -> float:
    """½ gᵀ G⁻¹ g. `gradients` has a row per fold. Only different folds are multiplied, so noise adds nothing."""
    folds = len(gradients)
    pairs = gradients @ torch.linalg.solve(hessian + (1e-6 * hessian.diagonal() + 1e-300).diag(), gradients.T)
    return float(pairs.sum() - pairs.trace()) / max(1, folds * (folds - 1)) / 2


def _ridge_gain(replies: Tensor, y: Tensor, root: Tensor) -> float:
    """δ is any mix of lines, squares and waves along random directions. Between Gaussians this is exact."""
    (rows, dim), generator = y.shape, torch.Generator().manual_seed(0)
    folds, most = min(_FOLDS, rows), max(1, rows // 4)
    counts = [min(dim, most), min(dim * (dim + 1) // 2, _MOST_SQUARES, most), min(_WAVES, most)]
    directions = torch.randn(dim, sum(counts), generator=generator).to(y)
    directions /= directions.norm(dim=0)
    exponents, phases = torch.rand(2, counts[2], generator=generator).to(y)
    frequencies = (1 + 20 / dim) ** exponents  # few dimensions leave room for finer detail

    def features(points: Tensor) -> tuple[Tensor, Tensor]:
        line, square, wave = (points @ directions).split(counts, dim=1)
        angle = frequencies * wave + 2 * torch.pi * phases
        slopes = torch.cat([torch.ones_like(line), square, frequencies * angle.cos()], dim=1)
        return torch.cat([line, square**2 / 2, angle.sin()], dim=1).mean(dim=0), slopes.T @ slopes / len(points)

    gradients, products = [], y.new_zeros(sum(counts), sum(counts))
    for target_fold, reply_fold in zip(y.tensor_split(folds), replies.tensor_split(folds), strict=True):
        (at_target, target_products), (at_replies, reply_products) = features(target_fold), features(reply_fold)
        gradients.append(at_target - at_replies)
        products += (target_products + reply_products) / (2 * folds)
    scaled = root.T @ directions
    return _newton_gain(torch.stack(gradients), products * (scaled.T @ scaled))


@torch.enable_grad()
def _witness_gain(replies: Tensor, y: Tensor, root: Tensor) -> float:
    """δ is a network, trained on half of the rows. In many dimensions it sees clusters that no ridge does."""
    (rows, dim), generator = y.shape, torch.Generator().manual_seed(0)
    unit = float(root.square().sum() / dim)
    unit_root = (root / unit**0.5).float()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        witness = SkipNetwork(dim, 1, 64, 2).to(y.device)

    def terms(chosen: Tensor) -> tuple[Tensor, Tensor]:
        points = torch.cat([y[chosen], replies[chosen]]).requires_grad_()
        values = witness(points) * dim**0.5
        (slopes,) = torch.autograd.grad(values.sum(), points, create_graph=True)
        at_target, at_replies = values.chunk(2)
        return (at_target - at_replies).mean(), (slopes @ unit_root).square().sum(dim=1).mean()

    optimizer = Soap(witness.parameters(), betas=(0.8, 0.95), refresh_every=10, longest_axis=200)
    for step in range(_WITNESS_STEPS):
        optimizer.param_groups[0]["lr"] = 0.02 * (1 - step / _WITNESS_STEPS)
        difference, steepness = terms(torch.randint(rows // 2, (_WITNESS_BATCH,), generator=generator))
        witness.zero_grad()
        (steepness / 2 - difference).backward()
        optimizer.step()
    found = torch.stack(
        [torch.stack(terms(fold)).detach() for fold in torch.arange(rows // 2, rows).tensor_split(_FOLDS)]
    )
    return _newton_gain(found[:, :1].double(), found[:, 1].double().mean().view(1, 1)) / unit
