"""Any solver on many conditions. They share their networks' hidden layers, and take turns, a round each."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import nn

from monge_dist.core.gaussian import Gaussian
from monge_dist.core.protocols import Phase, Piece
from monge_dist.data.stream import BatchShare
from monge_dist.nn.building import Part
from monge_dist.nn.sharing import SharedNetworks
from monge_dist.problem import Problem
from monge_dist.solvers.base import Solver


class ConditionalSolver(Solver):
    """`make` gives the solver of each of the `parts`, which are the `problem` at its anchors."""

    def __init__(
        self, problem: Problem, parts: Sequence[Problem], make: Callable[[Problem, Any], Solver], settings: Any
    ) -> None:
        assert problem.grouping
        frame = cache(lambda: [Gaussian.pooled(sides) for sides in zip(*(part.moments for part in parts), strict=True)])
        for part in parts:
            part.frame = frame
        self.parts = _alike(make, parts, settings)
        if len({tuple(part.networks) for part in self.parts}) > 1:  # a bank resolves only some of the plans
            self.parts = _alike(make, parts, settings.model_copy(update={"bank": 0}))
        first, draws = self.parts[0], [Part(stochastic=part.description.stochastic) for part in self.parts]
        self.problem, self.settings, self.start, self.notes = problem, settings, first.start, first.notes
        facts = {"anchors": problem.grouping.anchors, "parts": draws}
        self.description = first.description.model_copy(update=facts)
        self.networks = self.build()

    def build(self) -> dict[str, Any]:
        return {name: SharedNetworks([part.networks[name] for part in self.parts]) for name in self.parts[0].networks}

    def streams(self, share: BatchShare, device: torch.device) -> dict[str, Any]:
        own = {f"{name} {n}": s for n, part in enumerate(self.parts) for name, s in part.streams(share, device).items()}
        return {"turns": _Turns()} | own

    def phases(self, turns: Any, *streams: Any) -> Sequence[Phase]:
        count = len(streams) // len(self.parts)
        own = (part.phases_on(streams[n * count : (n + 1) * count]) for n, part in enumerate(self.parts))
        return [turns.taken_by(number, phases) for number, phases in enumerate(zip(*own, strict=True))]

    def complete(self, networks: nn.ModuleDict) -> None:
        for number, part in enumerate(self.parts):
            part.complete(networks_of(networks, number))


def networks_of(networks: Any, part: int) -> nn.ModuleDict:
    return nn.ModuleDict({name: shared[part] for name, shared in networks.items()})


def _alike(make: Callable[[Problem, Any], Solver], parts: Sequence[Problem], settings: Any) -> list[Solver]:
    """From the same random numbers, since their layers are to be shared."""
    solvers = []
    for part in parts:
        with torch.random.fork_rng(devices=[]):
            solvers.append(make(part, settings))
    return solvers


class _Turns:
    """How many updates each phase has drawn. It is saved with the streams."""

    def __init__(self) -> None:
        self.drawn: dict[int, int] = {}

    def taken_by(self, number: int, phases: Sequence[Phase]) -> Phase:
        def draw() -> list[tuple]:
            count = self.drawn.get(number, 0)
            self.drawn[number], turn = count + 1, count // phases[0].updates % len(phases)
            # As a length, which the host can read without waiting for the device.
            return [({"turn": np.zeros(turn + 1, np.uint8)}, *piece) for piece in phases[turn].draw()]

        def loss(piece: Piece) -> dict[str, torch.Tensor]:
            return phases[len(piece[0]["turn"]) - 1].loss(piece[1:])

        return replace(phases[0], draw=draw, loss=loss)

    def state_dict(self) -> dict[int, int]:
        return dict(self.drawn)

    def load_state_dict(self, state: dict[int, int]) -> None:
        self.drawn = dict(state)

    def close(self) -> None:
        pass
