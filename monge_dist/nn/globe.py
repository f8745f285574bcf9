"""A map of the globe that carries its land with it."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from monge_dist.config.errors import MongeError
from monge_dist.core.costs import great_circle
from monge_dist.core.globe import Land, to_degrees, to_vectors
from monge_dist.nn.standard import StandardMap


class GlobeMap(StandardMap):
    """On unit vectors [rows, 3] it is the learned map. On degrees [rows, 2] it also moves the result onto land."""

    land_bits: Tensor
    COLUMNS = ("lat|latitude", "lon|longitude|lng|long")

    def __init__(self, network: nn.Module, land_shape: tuple[int, int]) -> None:
        super().__init__(network, 3, 3, on_sphere=True)
        self.land_shape = land_shape
        self.linear.copy_(torch.eye(3))
        self.register_buffer("land_bits", torch.zeros(-(-land_shape[0] * land_shape[1] // 8), dtype=torch.uint8))

    @cached_property
    def land(self) -> Land:
        bits = np.unpackbits(self.land_bits.cpu().numpy(), count=self.land_shape[0] * self.land_shape[1])
        return Land(bits.reshape(self.land_shape).astype(bool))

    def forward(self, points: Tensor) -> Tensor:  # type: ignore[override]
        if points.shape[-1:] != (2,):
            return super().forward(points)
        degrees = points.detach().cpu().numpy().reshape(-1, 2)
        check_degrees(degrees, "the input")
        mapped = super().forward(torch.from_numpy(to_vectors(degrees)).to(self.linear)).detach().cpu().numpy()
        return torch.from_numpy(to_degrees(self.land.nearest(mapped))).view(points.shape).to(points.device)

    @staticmethod
    def geodesics(x: Tensor, y: Tensor, t: float) -> Tensor:
        if x.shape[-1] != 2:
            return great_circle(x, y, t)
        start, end = (torch.from_numpy(to_vectors(side.detach().cpu().numpy().reshape(-1, 2))) for side in (x, y))
        return torch.from_numpy(to_degrees(great_circle(start, end, t).numpy())).view(x.shape).to(x.device)


def check_degrees(degrees: np.ndarray, origin: str, rows_before: int = 0) -> None:
    if not (valid := np.abs(degrees) <= (90, 360)).all():
        row, column = np.argwhere(~valid)[0]
        name, limit = (("latitude", 90), ("longitude", 360))[column]
        raise MongeError(
            f"{origin}: data row {rows_before + row + 1} has {name} {degrees[row, column]:g}, "
            f"which is not between -{limit} and {limit} degrees"
        )
