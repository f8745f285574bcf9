"""The rows and the cost of a `fit`: checked, split and streamed."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from monge_dist.config.errors import MongeError
from monge_dist.core.costs import NamedCost, try_cost
from monge_dist.core.gaussian import Gaussian
from monge_dist.core.hardware import default_device
from monge_dist.core.layout import HostArrays
from monge_dist.core.protocols import Stream
from monge_dist.core.ragged import Rows
from monge_dist.data.noise import PositionNoise
from monge_dist.data.samples import MOST_HELD_OUT, Samples
from monge_dist.data.stream import BatchShare, BlockStream, RowBlocks
from monge_dist.data.tables import require_directions
from monge_dist.tasks.array_solvers import Side, Solver

_PIECE_ROWS = 8192
_MOMENT_PRODUCTS = 2 * 10**11  # a few seconds' work; the networks cannot mend a noisy covariance of full rank


class ArrayInputs:
    def __init__(self, source: Samples, target: Samples, cost: NamedCost) -> None:
        self.source, self.target, self.cost = source, target, cost
        if cost.on_sphere:
            require_directions(source.values, source.origin)
            require_directions(target.values, target.origin)
        if cost.is_builtin and source.width != target.width and (source.names or target.names):
            raise MongeError(
                f"the cost {cost.name} needs equal widths; choose the columns with data.source_columns and "
                f"data.target_columns\n{self.account}"
            )
        rows = min(len(source.values), len(target.values), 257)
        rows -= rows in (source.width, target.width)  # or a sum over the wrong axis would pass
        # Shifted, since the two sides may share their rows, and a cost may be singular where x = y.
        x, y = self.tensor(source.values[:rows]), self.tensor(target.values[:rows]).roll(1, 0)
        device = torch.device("cpu") if cost.is_builtin else default_device()
        values = try_cost(cost, x.to(device), y.to(device))
        # A user's function can change while its name stays, so its values are part of what a resume compares.
        probe = "" if cost.is_builtin else " ".join(f"{value:.3g}" for value in values[:16])
        self.fingerprint = source.checksum() + target.checksum() + probe

    @property
    def account(self) -> str:
        """What was read, in a line for each side."""
        return f"{self.source.account}\n{self.target.account}"

    @cached_property
    def needs_fp64(self) -> bool:
        """Whether fp32 would lose the data: to a large offset, or to squares that leave its range."""
        for side in (self.source, self.target):
            values = side.values[:: max(1, len(side.values) // 10_000)].astype(np.float64)
            spreads, sizes = (values - values[0]).std(axis=0), np.abs(values).max(axis=0)
            if ((spreads > 0) & ((sizes > 1e3 * spreads) | (spreads < 1e-8) | (sizes > 1e8))).any():
                return True
        return False

    def tensor(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values.astype(np.float64 if self.needs_fp64 else np.float32))


class Rowset:
    """One side's rows, split into those for training and those held out."""

    def __init__(self, samples: Samples, inputs: ArrayInputs, held_out: float, seed: tuple[int, int]) -> None:
        self.samples, self.inputs, self.seed = samples, inputs, seed
        self.training, held_out_rows = samples.split(held_out, np.random.default_rng(seed))
        self.held_out = inputs.tensor(samples.values[held_out_rows])
        sample = inputs.tensor(samples.values[self.training[:MOST_HELD_OUT]])
        if (self.held_out == self.held_out[0]).all():  # the estimates need some spread to measure against
            self.held_out = torch.cat([self.held_out, sample])
        rows = np.sort(self.training[: _MOMENT_PRODUCTS // samples.width**2])
        pieces = (samples.values[rows[start : start + _PIECE_ROWS]] for start in range(0, len(rows), _PIECE_ROWS))
        moments = Gaussian.fit(inputs.cost.view(inputs.tensor(piece)) for piece in pieces)
        if moments.spread <= 1e-6 * inputs.cost.on_sphere:
            raise MongeError(f"the training rows of {samples.origin} do not vary, as the cost sees them")
        self.side = Side(sample, moments, float(sample.double().norm(dim=1).mean()) if inputs.cost.on_sphere else 1)

    def stream(self, solver: Solver, is_source: bool, noise: float, share: BatchShare, device: torch.device) -> Stream:
        pieces = np.array_split(self.samples.values, -(-len(self.samples.values) // _PIECE_ROWS))
        encoded = torch.cat([solver.encode(self.inputs.tensor(piece), is_source) for piece in pieces])
        spread, mean = (value.to(device) for value in torch.std_mean(encoded[self.training[:50_000]], dim=0))
        noises = PositionNoise(encoded.shape[1], (*self.seed, 1), device) if noise else None

        def prepare(rows: Rows) -> HostArrays:
            arrays: HostArrays = {"values": np.asarray(rows["values"])}
            return arrays | {"noise": noises.offsets(np.asarray(rows["position"]))} if noises else arrays

        def finish(tensors: dict[str, Tensor]) -> Tensor:
            if noises is None:
                return tensors["values"]
            return mean + (tensors["values"] - mean + noise * spread * noises(tensors["noise"])) / (1 + noise**2) ** 0.5

        return BlockStream(RowBlocks({"values": encoded.numpy()}, self.training), share, self.seed, 32, prepare, finish)
