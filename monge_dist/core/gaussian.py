"""The closed-form optimal map between Gaussians."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Gaussian:
    mean: Tensor  # [d], in fp64
    covariance: Tensor  # [d, d]
    rows: int  # that they were estimated from

    @staticmethod
    def fit(chunks: Iterable[Tensor]) -> "Gaussian":
        count, origin = 0, None
        for chunk in chunks:
            if origin is None:  # moments about a point near the mean do not cancel when the offset is large
                origin = chunk.double().mean(dim=0)
                first, second = torch.zeros_like(origin), origin.new_zeros(len(origin), len(origin))
            centred = chunk.double() - origin
            count += len(chunk)
            first += centred.sum(dim=0)
            second.addmm_(centred.T, centred)
        assert origin is not None
        shift = first / count
        return Gaussian(origin + shift, second / count - shift.outer(shift), count)

    @property
    def spread(self) -> float:
        """Root mean square of the coordinates' standard deviations."""
        return float(self.covariance.diagonal().mean().clamp(min=0).sqrt())

    def shrunk(self, shrink: float) -> Tensor:
        """The covariance, moved by `shrink` towards the multiple of the identity with the same trace."""
        return (1 - shrink) * self.covariance + shrink * self.spread**2 * torch.eye(len(self.mean))


def matrix_power(matrix: Tensor, exponent: float) -> Tensor:
    """Of a symmetric positive definite matrix."""
    values, basis = torch.linalg.eigh(matrix)
    return basis * values.clamp(min=values[-1] * 1e-15) ** exponent @ basis.T


def monge_matrix(source: Tensor, target: Tensor) -> Tensor:
    """The symmetric positive definite A with A · source · A = target, for two covariances.

    x ↦ m_b + A (x − m_a) is the Monge map between the Gaussians under the quadratic cost.
    """
    root, inverse_root = matrix_power(source, 0.5), matrix_power(source, -0.5)
    return inverse_root @ matrix_power(root @ target @ root, 0.5) @ inverse_root
