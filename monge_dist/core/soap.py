"""SOAP (Vyas et al., 2024): Adam in the eigenbasis of Shampoo's preconditioner.

It is no `torch.optim.Optimizer`, since the first of those imports torch's compiler, which takes as long as a small fit.
A test holds it equal to pytorch-optimizer's, whose state it shares.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


class Soap:
    """An axis that is longer than `longest_axis`, or that of a vector, is not rotated."""

    def __init__(
        self,
        parameters: Iterable[Tensor],
        betas: tuple[float, float],
        refresh_every: int,
        longest_axis: int,
        weight_decay: float = 0,
        eps: float = 1e-8,
    ) -> None:
        self.param_groups: list[dict[str, Any]] = [{"params": list(parameters), "lr": 0.0}]
        self.betas, self.weight_decay, self.eps = betas, weight_decay, eps
        self.refresh_every, self.longest_axis = refresh_every, longest_axis
        self.state: list[dict[str, Any]] = []
        self.steps = 0

    @torch.no_grad()
    def step(self) -> None:
        """The first only finds the bases."""
        parameters, lr, (first, second) = self.param_groups[0]["params"], self.param_groups[0]["lr"], self.betas
        number, self.steps = self.steps, self.steps + 1
        if not number:
            self.state = [self._first_state(parameter.grad) for parameter in parameters]
            return
        size = lr * (1 - second**number) ** 0.5 / (1 - first**number)
        for parameter, state in zip(parameters, self.state, strict=True):
            gradient, bases = parameter.grad, state["Q"]
            momentum = _rotated(state["exp_avg"].lerp_(gradient, 1 - first), bases)
            variance = state["exp_avg_sq"].lerp_(_rotated(gradient, bases).square(), 1 - second)
            parameter.add_(_rotated(momentum / variance.sqrt().add_(self.eps), bases, back=True), alpha=-size)
            if self.weight_decay:
                parameter.mul_(1 - lr * self.weight_decay)
            self._add_to_products(state["GG"], gradient)
            if number % self.refresh_every == 0:
                _refresh(state)

    def state_dict(self) -> dict[str, Any]:
        return {"state": dict(enumerate(self.state)), "param_groups": [{"step": self.steps}]}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        device = self.param_groups[0]["params"][0].device

        def own(value: Any) -> Any:
            return value.to(device, copy=True) if isinstance(value, Tensor) else list(map(own, value))

        keys = ("exp_avg", "exp_avg_sq", "GG", "Q")
        self.state = [{key: own(saved["state"][n][key]) for key in keys} for n in range(len(saved["state"]))]
        self.steps = saved["param_groups"][0].get("step", 0)

    def _first_state(self, gradient: Tensor) -> dict[str, Any]:
        is_matrix = gradient.dim() > 1
        products: list = [
            gradient.new_zeros(n, n) if is_matrix and n <= self.longest_axis else [] for n in gradient.shape
        ]
        self._add_to_products(products, gradient)
        bases: list = [_eigenvectors(product) if len(product) else [] for product in products]
        return {
            "exp_avg": torch.zeros_like(gradient),
            "exp_avg_sq": torch.zeros_like(gradient),
            "GG": products,
            "Q": bases,
        }

    def _add_to_products(self, products: list, gradient: Tensor) -> None:
        for axis, product in enumerate(products):
            if len(product):
                rows = gradient.movedim(axis, 0).flatten(1)
                product.addmm_(rows, rows.T, beta=self.betas[1], alpha=1 - self.betas[1])


def _rotated(values: Tensor, bases: list, back: bool = False) -> Tensor:
    for axis, basis in enumerate(bases):
        if len(basis):
            values = (values.transpose(axis, -1) @ (basis.T if back else basis)).transpose(axis, -1)
    return values


def _eigenvectors(product: Tensor) -> Tensor:
    """By falling eigenvalue. In fp64, since fp32's solver can fail on a matrix of low rank."""
    return torch.linalg.eigh(product.double())[1].flip(1).to(product)


def _refresh(state: dict[str, Any]) -> None:
    """One step of the power iteration, with the variances following their directions' new order."""
    for axis, (product, basis) in enumerate(zip(state["GG"], state["Q"], strict=True)):
        if len(product):
            images = product @ basis
            order = (basis * images).sum(dim=0).argsort(descending=True)
            state["exp_avg_sq"] = state["exp_avg_sq"].index_select(axis, order)
            state["Q"][axis] = torch.linalg.qr(images[:, order])[0]
