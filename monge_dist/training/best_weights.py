"""Which weights a run keeps."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from monge_dist.core.protocols import Validation
from monge_dist.core.serialization import host_copy

_STANDARD_ERRORS = 2


class BestWeights:
    """Keeps the latest weights that are not significantly worse on held-out rows than the best were.

    Close to the optimum the held-out error is mostly noise, and later weights are the better bet.
    """

    def __init__(self) -> None:
        self.best_terms: Sequence[Tensor] = []
        self.weights: dict[str, Tensor] = {}
        self.step = 0

    def offer(self, networks: nn.Module, validation: Validation, step: int) -> bool:
        """Returns whether they are better than all before, beyond the noise."""
        if not validation.is_trusted:
            return False
        terms = [term.double().cpu() for term in validation.error_terms or [torch.full((2,), validation.error)]]
        # A run that an earlier version began may have held out other rows.
        is_comparable = list(map(len, terms)) == list(map(len, self.best_terms))
        best = Validation.of_terms(self.best_terms if is_comparable else terms)
        change, noise = Validation.of_terms(terms).excess_over(best)
        if change <= 0:
            self.best_terms = terms
        if change <= _STANDARD_ERRORS * noise + validation.leeway:
            self.weights, self.step = host_copy(networks.state_dict()), step
        return change < -noise

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
