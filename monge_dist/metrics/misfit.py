"""How far the rows `mapped` would still have to move to be distributed as `y`: estimates of W2², from below.

Each is a product of differences between the two sides on disjoint folds of the rows, so sampling noise adds nothing on
average, and a value can be negative. Its margin is that noise where the sides are alike.
"""

import torch
from torch import Tensor

from monge_dist.core.quantiles import in_order
from monge_dist.core.soap import Soap
from monge_dist.metrics.estimates import Estimate
from monge_dist.nn.layers import SkipNetwork

_FOLDS = 8
_MOST_AXES = 1024
_BETWEEN = 0.1
_WAVES = 256
_MOST_SQUARES = 150
_WITNESS_STEPS = 120
_WITNESS_BATCH = 256


def linear_misfit(mapped: Tensor, y: Tensor) -> Estimate:
    """What the means and the covariances show. Between nearby Gaussians that is all."""
    most = _MOST_AXES // 2 if y.shape[1] > _MOST_AXES else max(2048, 2**22 // y.shape[1])
    both = _centred(mapped[:most], y[:most])
    (rows, dim), size = both.flatten(0, 1).shape, both.square().mean().sqrt()
    flat = (both / size).flatten(0, 1).float()
    if rows >= dim:
        variances, axes = torch.linalg.eigh((flat.T @ flat).double() / rows)
        points = flat @ axes.float()
    else:
        variances, places = torch.linalg.eigh((flat @ flat.T).double() / rows)
        points = (places * (rows * variances).clamp(min=0).sqrt()).float()
    # With few rows the sample's variances are too uneven.
    shrink = min(1, float((dim**2 + variances.square().sum()) / (rows * (variances.square().sum() - dim)).clamp(min=1)))
    variances = (shrink + (1 - shrink) * variances).clamp(min=1e-6).float()
    weights = (2 * (variances + variances[:, None])).rsqrt()

    def moments(fold: Tensor) -> Tensor:
        return torch.cat([fold.mean(dim=0), (fold.T @ fold * weights).flatten() / len(fold)])

    folds = points.view(2, rows // 2, -1).tensor_split(min(_FOLDS, rows // 2), dim=1)
    differences = torch.stack([moments(one) - moments(other) for one, other in folds])
    return _across_folds(size**2 * (differences @ differences.T).double())


def shape_misfit(mapped: Tensor, y: Tensor) -> Estimate:
    """What the columns' shapes show, beyond their means and variances."""
    both = _centred(mapped, y).cpu()
    count = min(4, both.shape[1] // 4)
    folds = both[:, : both.shape[1] // count * count].unflatten(1, (count, -1))
    spreads, means = torch.std_mean(folds, dim=2, keepdim=True)
    standard = ((folds - means) / spreads).nan_to_num(0, 0, 0) * both.std(dim=(0, 1))
    differences = torch.stack([(in_order(one) - in_order(other)).flatten() for one, other in standard.unbind(1)])
    return _across_folds(differences @ differences.T / folds.shape[2])


def ridge_misfit(mapped: Tensor, y: Tensor) -> Estimate:
    """One Newton step on the dual, by any mix of lines, squares and waves along random directions."""
    both, generator = _centred(mapped, y), torch.Generator().manual_seed(0)
    spread = both.std(dim=(0, 1))
    spread = spread.clamp(min=0.01 * float(spread.max()))
    (_, rows, dim), both = both.shape, both / spread
    folds, most = min(_FOLDS, rows), max(1, rows // 4)
    counts = [min(dim, most), min(dim * (dim + 1) // 2, _MOST_SQUARES, most), min(_WAVES, most)]
    directions = torch.randn(dim, sum(counts), generator=generator).to(both)
    directions /= directions.norm(dim=0)
    exponents, phases = torch.rand(2, counts[2], generator=generator).to(both)
    frequencies = (1 + 20 / dim) ** exponents  # few dimensions leave room for finer detail

    def features(points: Tensor) -> tuple[Tensor, Tensor]:
        line, square, wave = (points @ directions).split(counts, dim=1)
        angle = frequencies * wave + 2 * torch.pi * phases
        slopes = torch.cat([torch.ones_like(line), square, frequencies * angle.cos()], dim=1)
        return torch.cat([line, square**2 / 2, angle.sin()], dim=1).mean(dim=0), slopes.T @ slopes / len(points)

    differences, products = [], both.new_zeros(sum(counts), sum(counts))
    for fold in both.tensor_split(folds, dim=1):
        (at_mapped, mapped_products), (at_target, target_products) = map(features, fold)
        differences.append(at_target - at_mapped)
        at_sides, between = (target_products + mapped_products) / 2, features(_between(fold, generator))[1]
        products += at_sides.lerp(between, _BETWEEN) / folds
    scaled, gradients = directions / spread[:, None], torch.stack(differences)
    hessian = products * (scaled.T @ scaled)
    return _across_folds(
        gradients @ torch.linalg.solve(hessian + (0.01 * hessian.diagonal() + 1e-300).diag(), gradients.T)
    )


@torch.enable_grad()
def witness_misfit(mapped: Tensor, y: Tensor) -> Estimate:
    """The same by a network, trained on half of the rows. In many dimensions it sees clusters that no ridge does."""
    both, generator = _centred(mapped, y), torch.Generator().manual_seed(0)
    size = both.square().mean().sqrt()
    spread = (both.std(dim=(0, 1)) / size).clamp(min=0.1).float()
    (_, rows, dim), both = both.shape, (both / size).float()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        witness = SkipNetwork(dim, 1, 64, 2).to(y.device)

    def terms(chosen: Tensor) -> tuple[Tensor, Tensor]:
        points = torch.cat([both[:, chosen], _between(both[:, chosen], generator)[None]]).requires_grad_()
        values = witness(points / spread) * dim**0.5
        (slopes,) = torch.autograd.grad(values.sum(), points, create_graph=True)
        steepness = slopes.square().sum(dim=2).mean(dim=1)
        return (values[1] - values[0]).mean(), steepness[:2].mean().lerp(steepness[2], _BETWEEN)

    optimizer = Soap(witness.parameters(), betas=(0.8, 0.95), refresh_every=10, longest_axis=200)
    for step in range(_WITNESS_STEPS):
        optimizer.param_groups[0]["lr"] = 0.02 * (1 - step / _WITNESS_STEPS)
        difference, steepness = terms(torch.randint(rows // 2, (_WITNESS_BATCH,), generator=generator))
        witness.zero_grad()
        (steepness / 2 - difference).backward()
        optimizer.step()
    folds = torch.arange(rows // 2, rows).tensor_split(_FOLDS)
    differences, steepness = torch.stack([torch.stack(terms(fold)).detach() for fold in folds]).double().T
    return _across_folds(size**2 * differences.outer(differences) / steepness.mean().clamp(min=1e-30))


def _between(both: Tensor, generator: torch.Generator) -> Tensor:
    """Points on the way between the sides' rows. Without them, a step in a gap between clusters would cost no slope."""
    return torch.lerp(both[0], both[1], torch.rand(both.shape[1], 1, generator=generator).to(both))


def _centred(mapped: Tensor, y: Tensor) -> Tensor:
    """[2, rows, dim], with equally many rows of each."""
    both = torch.stack([side[: min(len(mapped), len(y))].double() for side in (mapped, y)])
    return both - both.mean(dim=(0, 1))


def _across_folds(products: Tensor) -> Estimate:
    """From the products of every two folds' differences."""
    first, second = torch.triu_indices(len(products), len(products), offset=1)
    pairs = products.cpu()[first, second]
    return Estimate(float(pairs.mean()), 1.96 * float(pairs.std().nan_to_num(0)) / len(pairs) ** 0.5)
