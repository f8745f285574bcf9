"""The closed-form optimal map between Gaussians."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

_WIDEST_PLAIN_RANGE = 1e8  # of the columns' variances


@dataclass(frozen=True)
class Gaussian:
    mean: Tensor  # [d], in fp64
    covariance: Tensor  # [d, d]
    rows: int  # that they were estimated from

    @staticmethod
    def fit(chunks: Iterable[Tensor]) -> "Gaussian":
        count, origin = 0, None
        for chunk in chunks:
            if origin is None:  # moments about a sample are exact for a constant column, whatever its offset
                origin = chunk[0].double()
                first, second = torch.zeros_like(origin), origin.new_zeros(len(origin), len(origin))
            centred = chunk.double() - origin
            count += len(chunk)
            first += centred.sum(dim=0)
            second.addmm_(centred.T, centred)
        assert origin is not None
        shift = first / count
        return Gaussian(origin + shift, second / count - shift.outer(shift), count)

    @staticmethod
    def pooled(groups: Sequence["Gaussian"]) -> "Gaussian":
        """Of the rows about their own groups' means."""
        covariance = torch.stack([group.covariance for group in groups]).mean(dim=0)
        return Gaussian(0 * groups[0].mean, covariance, sum(group.rows for group in groups))

    @property
    def deviations(self) -> Tensor:
        return self.covariance.diagonal().clamp(min=0).sqrt()

    @property
    def correlation(self) -> Tensor:
        """0 for a constant column."""
        divisor = as_divisor(self.deviations)
        return self.covariance / divisor.outer(divisor)

    @cached_property
    def correlation_axes(self) -> tuple[Tensor, Tensor]:
        """Eigenvalues and eigenvectors."""
        return torch.linalg.eigh(self.correlation)

    @property
    def spread(self) -> float:
        """Root mean square of the coordinates' standard deviations."""
        return float(self.deviations.square().mean().sqrt())

    @property
    def embedding_shrink(self) -> float:
        """Stronger than the oracle's, since for CLIP's two sides a map near the identity keeps more of a caption."""
        return 1 / (1 + self.rows / (2 * len(self.mean)))

    def shrunk(self, shrink: float) -> Tensor:
        """The covariance, moved by `shrink` towards the multiple of the identity with the same trace."""
        return (1 - shrink) * self.covariance + shrink * self.spread**2 * torch.eye(len(self.mean))


def as_divisor(spreads: Tensor) -> Tensor:
    """Dividing by it turns a constant column into zeros."""
    return spreads.where(spreads > 0, torch.inf)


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


def oracle_shrink(side: Gaussian) -> float:
    """The oracle-approximating shrinkage estimate for the side's correlations, capped by `embedding_shrink`."""
    dim, squares = float(side.correlation.trace()), float(side.correlation.square().sum())
    return min(side.embedding_shrink, (squares + dim**2) / max((side.rows + 1) * (squares - dim), 1e-9))


@dataclass(frozen=True)
class CanonicalCoordinates:
    """z = (x − m_a) · encode_source and w = (y − m_b) · encode_target, with y = m_b + w · decode_target.

    ⟨z, w⟩ is a multiple of ⟨x − m_a, y − m_b⟩, so the optimal map for the quadratic cost is the same in them. Both
    sides have the covariance diag(scales²), so the Gaussian map is the identity. Directions in which a side does not
    vary are left out.
    """

    encode_source: Tensor
    encode_target: Tensor
    decode_target: Tensor
    scales: Tensor  # descending, with a mean square of 1

    @staticmethod
    def of(source: Gaussian, target: Gaussian, shrink: float) -> "CanonicalCoordinates":
        a, b = covariance_factor(source, shrink), covariance_factor(target, shrink)
        sizes = source.deviations * target.deviations
        if is_graded := bool(sizes.max() > _WIDEST_PLAIN_RANGE * sizes.where(sizes > 0, torch.inf).min()):
            # Triangular, from the largest column down, the factors keep a small column's digits apart from the others'.
            order = sizes.argsort(descending=True)
            a, b = (factor @ torch.linalg.qr(factor[order].T)[0] for factor in (a, b))
            a[order], b[order] = a[order].tril(), b[order].tril()
        left, values, right = _accurate_svd(b.T @ a) if is_graded else torch.linalg.svd(b.T @ a, full_matrices=False)
        kept = values > 1e-24 * (sizes[sizes > 0].min() if is_graded else values[0])
        left, values, right = left[:, kept], values[kept], right[kept].T
        unit = values.mean()
        to_source, to_target = b @ left / values.sqrt(), a @ right / values.sqrt()
        return CanonicalCoordinates(
            to_source / unit.sqrt(),
            to_target / unit.sqrt(),
            to_source.T * unit.sqrt(),
            (values / unit).sqrt(),
        )

    def turned_to(self, other: "CanonicalCoordinates", source: Gaussian) -> "CanonicalCoordinates":
        """Rotated as near to the `other` as they come, with its scales. The Gaussian map stays the identity."""
        left, _, right = torch.linalg.svd(self.encode_source.T @ source.covariance @ other.encode_source, False)
        turn = left @ right
        return CanonicalCoordinates(
            self.encode_source @ turn, self.encode_target @ turn, turn.T @ self.decode_target, other.scales
        )


def _accurate_svd(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """By QR iteration, which finds the small singular values of a graded matrix. torch's loses them."""
    from scipy.linalg import svd

    left, values, right = map(torch.from_numpy, svd(matrix.numpy(), full_matrices=False, lapack_driver="gesvd"))
    return left, values, right


def covariance_factor(gaussian: Gaussian, shrink: float) -> Tensor:
    """L, [d, rank], with L Lᵀ the covariance. It is shrunk as a correlation, so that no column's unit matters."""
    values, basis = gaussian.correlation_axes
    if gaussian.rows > 2 * len(values):  # with fewer rows, a flat direction may be an accident of the sample
        values, basis = values[kept := values > 1e-10], basis[:, kept]
    return gaussian.deviations[:, None] * basis * ((1 - shrink) * values.clamp(min=0) + shrink * values.mean()).sqrt()
