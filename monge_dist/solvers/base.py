"""What all solvers share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from monge_dist.config.errors import MongeError
from monge_dist.config.specs import SolverSettings
from monge_dist.core.damage import SkipBudget
from monge_dist.core.gaussian import oracle_shrink
from monge_dist.core.points import Points
from monge_dist.core.protocols import Phase, RowFunction, Stream, Task
from monge_dist.data.stream import BatchShare
from monge_dist.metrics.duality import DualPair
from monge_dist.nn.building import MapDescription, build_map, build_potential
from monge_dist.problem import Problem

if TYPE_CHECKING:
    from monge_dist.solvers.validator import Validator

_NOISE_SAMPLE_ROWS = 50_000
_SHAPE_KEYS = ("kind", "width", "layers", "feed_forward", "heads", "head_width", "frequency", "patch")


class Solver(ABC):
    """Turns a `problem` into `networks`, and into phases of updates that the one loop runs on any ranks.

    `settings` holds the recipe's `map`, `potential`, `start`, `reply_penalty` and `components`. `noise` is the size
    of the noise on each side. A subclass of a built-in solver can be given to `fit` as `solver=`.
    """

    application = "arrays"  # whose way of applying the map suits
    stream_names: tuple[str, ...] = ("source", "target")
    has_potential = False  # whether the network of that name is a potential for the cost, and so worth exporting
    is_gradient = False  # so that its map, if it fits the target, makes no detours
    is_stochastic = False  # it solves problems that have an ε, and no others
    is_static = False  # its losses are pure tensor operations, so they can be compiled and replayed
    start: str | None = None  # what the untrained map is, if it is of any use
    notes: Sequence[str] = ()  # for the report

    def __init__(self, problem: Problem, settings: Any = None, noise: tuple[float, float] = (0, 0)) -> None:
        self.problem, self.noise = problem, noise
        self.settings: Any = settings or SolverSettings()
        source, target = problem.sides
        if self.is_stochastic != bool(problem.epsilon):
            raise MongeError(f"{type(self).__name__} {'needs an' if self.is_stochastic else 'takes no'} epsilon")
        if (self.settings.map.kind == "transformer") != bool(source.token_dim):
            raise MongeError(f"map.kind=transformer and token encodings go together; see {source.origin}")
        self.description = MapDescription(
            task=self.application,
            network=self.settings.map,
            potential=self.settings.potential if self.has_potential else None,
            cost=problem.cost.spec,
            source_dim=source.dim,
            target_dim=target.dim,
            on_sphere=problem.cost.on_sphere,
            token_dim=source.token_dim,
            clip=source.clip if source.holds_captions else None,
            source_names=source.names,
            source_left_out=list(source.left_out),
            target_names=target.names,
            tau=problem.rebalanced.tau if problem.rebalanced else None,
            representation=source.representation,
            needs_fp64=source.dtype == torch.float64,
        )
        self.networks = self.build()
        self.adapt()

    @abstractmethod
    def build(self) -> dict[str, Any]:
        """The networks by name, from `new_map` and `new_potential`. The one named `map` is T."""

    @abstractmethod
    def phases(self, source: Stream, target: Stream) -> Sequence[Phase]:
        """The updates of one round, on streams of encoded points."""

    def new_map(self, **facts: Any) -> Any:
        """An untrained T of the kind that the settings name. `facts` are recorded in the exported map."""
        self.description = self.description.model_copy(update=facts)
        return build_map(self.description)

    def new_potential(self) -> Any:
        """An untrained f: [B, m] → [B]."""
        return build_potential(self.description, self.settings.potential)

    def standardize(self, units: Any) -> None:
        """Match the `Standardizer`s in `units.source` and `units.target` to the two sides."""
        for own, side, moments in zip(
            (units.source, units.target), self.problem.sides, self.problem.moments, strict=True
        ):
            own.match(moments, side.mean_norm() if self.problem.cost.on_sphere else 1)

    @property
    def shrink(self) -> float:
        """Of the covariances, for the closed-form start."""
        return self.settings.start.shrink or max(map(oracle_shrink, self.problem.moments))

    def adapt(self) -> None:  # noqa: B027
        """Set what must follow this problem's data even where the weights are another map's."""

    def encoder(self, is_source: bool) -> Any:
        """A function from the data's units to those in which the phases work, or None if they are the same."""
        return self.problem.cost.project

    def blur(self, is_source: bool, device: torch.device) -> RowFunction | None:
        """Adds standard normal noise to encoded points. This one keeps each coordinate's mean and variance."""
        if not (size := self.noise[not is_source]):
            return None
        sample, encode = self.problem.sides[not is_source].sample(_NOISE_SAMPLE_ROWS), self.encoder(is_source)
        spread, mean = (value.to(device) for value in torch.std_mean(encode(sample) if encode else sample, dim=0))
        return lambda values, noise: mean + (values - mean + size * spread * noise) / (1 + size**2) ** 0.5

    def dual_pair(self, networks: nn.ModuleDict, x: Points, y: Tensor) -> DualPair | None:
        return None

    def error_terms(self, networks: nn.ModuleDict, x: Points, y: Tensor) -> Sequence[Tensor]:
        return pair.error_terms() if (pair := self.dual_pair(networks, x, y)) else ()

    def round_trip_error(self, networks: nn.ModuleDict, y: Tensor) -> float:
        """E‖T(S(y)) − y‖², for a solver that also learns the way back, S."""
        return 0

    def check_suits(self, other: MapDescription) -> None:
        own = self.description
        if own.anchors or other.anchors:
            raise MongeError("train.init is not for conditional maps; fit one anew")
        for name in ("source_dim", "target_dim", "token_dim", "on_sphere", "source_names", "target_names", "clip"):
            theirs, ours = getattr(other, name), getattr(own, name)
            if theirs != ours and (None not in (theirs, ours) or name == "token_dim"):
                raise MongeError(f"the map of train.init has {name}={theirs}, and this problem {ours}")

    def start_from(self, other: MapDescription, weights: Mapping[str, Mapping[str, Tensor]]) -> None:
        self.check_suits(other)
        own = self.description
        if (bool(other.canonical), bool(other.stochastic)) != (bool(own.canonical), bool(own.stochastic)):
            raise MongeError("the map of train.init is from another solver; give this run its objective and epsilon")
        if other.canonical:
            self.description = own.model_copy(update={"canonical": other.canonical})
            self.networks = {name: self.new_map() if name == "map" else self.new_potential() for name in self.networks}
        for name in weights.keys() & self.networks.keys():
            theirs, ours = shape_of(other.network if name == "map" else other.potential), getattr(self.settings, name)
            keys = " ".join(f"{name}.{key}={value}" for key, value in theirs.items() if value != getattr(ours, key))
            misfit = MongeError(f"the {name} of train.init has another shape; set {keys or 'its network'}")
            if keys and ":" not in ours.kind:
                raise misfit
            try:
                self.networks[name].load_state_dict(weights[name])
            except RuntimeError as error:
                raise misfit from error
        self.start = "the map of train.init"
        self.adapt()

    def complete(self, networks: nn.ModuleDict) -> None:  # noqa: B027
        """Set what the kept networks need to know of their own outputs."""

    def streams(self, share: BatchShare, device: torch.device) -> dict[str, Any]:
        """By name, in the order in which `phases` takes them."""
        return {name: self.side_stream(not number, share, device) for number, name in enumerate(self.stream_names[:2])}

    def phases_on(self, streams: Sequence[Stream]) -> Sequence[Phase]:
        source, *others = streams
        return self.phases(source, *(others or [source]))

    def side_stream(self, is_source: bool, share: BatchShare, device: torch.device) -> Stream:
        side = self.problem.sides[not is_source]
        return side.stream(share, device, self.encoder(is_source), self.blur(is_source, device))

    def task(self, validator: "Validator", share: BatchShare, device: torch.device) -> Task:
        streams = self.streams(share, device)
        if not share.rank:
            validator.begin(self, device)
        return Task(
            self.networks,
            self.phases_on(list(streams.values())),
            streams,
            validator.scores(),
            validator.validate,
            self.problem.source.skip_budget or SkipBudget(),
            self.is_static,
            validator.is_hopeless if validator.has_fallback else None,
        )


class NoSolver(Solver):
    """For a run in which only closed forms compete."""

    def build(self) -> dict[str, Any]:
        return {}

    def phases(self, source: Stream, target: Stream) -> Sequence[Phase]:
        return ()


def shape_of(spec: Any) -> dict[str, Any]:
    """The keys of a network's table that decide its weights' shapes."""
    return {key: getattr(spec, key) for key in _SHAPE_KEYS}
