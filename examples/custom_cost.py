"""A cost that prefers a quarter turn. Any differentiable function of two batches will do."""

import numpy as np
import torch

import monge_dist


def after_a_quarter_turn(x, y):
    turned = torch.stack([-x[:, 1], x[:, 0]], dim=1)
    return (turned - y).square().sum(dim=1) / 2


def ring(rows):
    """A sampler: it is asked for rows as training goes."""
    angles, radii = np.random.uniform(0, 2 * np.pi, rows), np.random.uniform(2, 3, rows)
    return np.column_stack([radii * np.cos(angles), radii * np.sin(angles)])


square = np.random.default_rng(0).uniform(-1, 1, (4000, 2))

T = monge_dist.fit(square, ring, after_a_quarter_turn)
print(T)
T.plot().savefig("custom_cost.png")
