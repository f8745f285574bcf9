"""Other ways to map one set of vectors onto another without pairs."""

import warnings

import numpy as np
import torch
from torch import Tensor

from monge_dist.core.gaussian import Gaussian, monge_matrix

KERNEL_ROWS = 1000  # a side; each iteration solves an exact transport problem


def gaussian_map(source: Gaussian, target: Gaussian, shrink: float, x: Tensor) -> Tensor:
    linear = monge_matrix(source.shrunk(shrink), target.shrunk(shrink))
    return target.mean.to(x) + (x - source.mean.to(x)) @ linear.to(x)


def kernel_map(source: Tensor, target: Tensor, ridge: float, x: Tensor) -> Tensor:
    """Perrot et al. (2016): a coupling and a kernel regression onto its barycentres, fitted in turn, by POT."""
    from ot.da import MappingTransport

    a, b = (side[:KERNEL_ROWS].double().cpu().numpy() for side in (source, target))
    width = float(np.sqrt(a.var(axis=0).sum()))
    # The mean stands in for POT's bias, whose equations are singular as soon as two source rows are equal.
    mean = b.mean(axis=0)
    mapping = MappingTransport(mu=1, eta=ridge, kernel="gaussian", sigma=width, max_iter=5, max_inner_iter=3)
    with warnings.catch_warnings(action="ignore"):  # of stopping at these limits
        mapping.fit(Xs=a, Xt=b - mean)
    # One row more, since POT answers with the barycentres when it is given its own training rows.
    pieces = (np.vstack([piece.double().cpu().numpy(), a[:1]]) for piece in x.split(4 * KERNEL_ROWS))
    return torch.cat([torch.from_numpy(mean + mapping.transform(Xs=piece)[:-1]).to(x) for piece in pieces])
