"""A mixture of Gaussians, as the known density of a target."""

import math
import warnings
from dataclasses import dataclass

import torch
from torch import Tensor

_LEAST_VARIANCE = 1e-5  # in canonical coordinates, whose mean variance is 1


@dataclass(frozen=True)
class Mixture:
    log_weights: Tensor  # [components]
    means: Tensor  # [components, d]
    whiteners: Tensor  # [components, d, d], triangular: (y − mean) · whitener is standard normal

    @staticmethod
    def centred_gaussian(covariance: Tensor) -> "Mixture":
        whitener = torch.linalg.cholesky(covariance + 1e-9 * covariance.diagonal().diag()).inverse().T
        return Mixture(torch.zeros(1), torch.zeros(1, len(covariance)), whitener[None].float())

    @staticmethod
    def fit(sample: Tensor, components: int) -> "Mixture":
        from sklearn.mixture import GaussianMixture

        with warnings.catch_warnings(action="ignore"):  # of stopping short of full convergence
            model = GaussianMixture(min(components, len(sample) // 4), reg_covar=_LEAST_VARIANCE, random_state=0)
            model.fit(sample.double().numpy())
        weights, means, whiteners = (
            torch.tensor(v).float() for v in (model.weights_, model.means_, model.precisions_cholesky_)
        )
        return Mixture(weights.log(), means, whiteners)

    def log_density(self, y: Tensor) -> Tensor:
        whiteners = self.whiteners.to(y)
        white = (y - self.means.to(y)[:, None]) @ whiteners
        heights = self.log_weights.to(y) + whiteners.diagonal(dim1=1, dim2=2).log().sum(dim=1)
        return (heights[:, None] - white.square().sum(dim=2) / 2).logsumexp(dim=0) - y.shape[1] * math.log(
            2 * math.pi
        ) / 2
