"""The Mix3ToMix10 pairs of Korotin et al. (2021), whose Monge map under the quadratic cost is known."""

from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional


class W2Problem:
    def __init__(self, folder: Path, width: int) -> None:
        self.values, self.width = load_file(folder / f"d{width}.safetensors"), width

    def source(self, rows: int, generator: torch.Generator) -> Tensor:
        component = torch.randint(3, (rows,), generator=generator)
        x = torch.randn(rows, self.width, generator=generator)
        for j, (mixing, centre) in enumerate(
            zip(self.values["source.mixing"], self.values["source.centers"], strict=True)
        ):
            x[component == j] = x[component == j] @ mixing.T + centre
        return x

    def true_map(self, x: Tensor) -> Tensor:
        return torch.cat([self._map_piece(piece) for piece in x.split(4096)])

    def _map_piece(self, x: Tensor) -> Tensor:
        x = x.detach().requires_grad_()
        (gradient,) = torch.autograd.grad((self._convex("psi0", x) + self._convex("psi1", x)).sum(), x)
        return self.values["scale"] * (gradient + self.values["shift"])

    def _convex(self, name: str, x: Tensor) -> Tensor:
        def weight(key: str) -> Tensor:
            return self.values[f"{name}.{key}"]

        u = [(x @ weight(f"q{i}").T).square() + x @ weight(f"a{i}").T + weight(f"b{i}") for i in range(3)]
        hidden = functional.celu(functional.celu(u[0] @ weight("w1").T + u[1]) @ weight("w2").T + u[2])
        return hidden @ weight("out").flatten() + 0.005 * x.square().sum(dim=1)
