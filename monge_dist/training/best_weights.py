"""Which weights a run keeps."""

import math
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

    def offer(self, networks: nn.Module, validation: Validation, step: int) -> None:
        terms = [term.double().cpu() for term in validation.error_terms or [torch.full((2,), validation.error)]]
        changes = [new - best for new, best in zip(terms, self.best_terms, strict=False)]
        change = sum(float(rows.mean()) for rows in changes)
        if change <= 0:
            self.best_terms = terms
        noise = math.sqrt(sum(float(rows.var()) / len(rows) for rows in changes))
        if change <= _STANDARD_ERRORS * noise + validation.leeway:
            self.weights, self.step = host_copy(networks.state_dict()), step

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
