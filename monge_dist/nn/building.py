"""From a description to a module."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from pydantic import BaseModel, model_validator
from torch import nn

from monge_dist.config.clip import ClipId
from monge_dist.config.specs import CostSpec, NetworkSpec
from monge_dist.core.anchors import Anchors
from monge_dist.nn.canonical import CanonicalMap, GradientField, MonotoneMap, ScaleGroup, TwoWayMap
from monge_dist.nn.convex_baselines import IcnnGradient, InputConvexGradientNetwork
from monge_dist.nn.images import ImagePotential, Inpainter, OwnImagePotential, OwnInpainter
from monge_dist.nn.layers import SkipNetwork, Waves, gated_network, mlp
from monge_dist.nn.monotone import CascadedMGN, ModularMGN, MonotoneNetwork
from monge_dist.nn.own import OwnNetwork
from monge_dist.nn.standard import StandardMap, StandardPotential
from monge_dist.nn.stochastic import MixtureShape, StochasticMap

if TYPE_CHECKING:
    from monge_dist.nn.globe import GlobeMap

_MONOTONE: dict[str, Callable[[int, int, int], MonotoneNetwork]] = {
    "cmgn": CascadedMGN,
    "mmgn": ModularMGN,
    "icnn": IcnnGradient,
    "icgn": InputConvexGradientNetwork,
}


class Canonical(BaseModel, frozen=True):
    rank: int
    groups: list[ScaleGroup]


class Stochastic(BaseModel, frozen=True):
    epsilon: float
    shape: MixtureShape
    bank: int  # target rows in each update, or 0
    potential: NetworkSpec | None  # a bank's is part of the map, since one loss trains both


FormKind = Literal["linear", "dilation", "sorting", "copula", "entropic"]


class Part(BaseModel, frozen=True):
    stochastic: Stochastic | None = None
    closed_form: FormKind | None = None


class MapDescription(BaseModel, frozen=True):
    """All that an exported map needs besides its weights."""

    task: str = "arrays"  # whose way of applying it suits
    network: NetworkSpec
    potential: NetworkSpec | None = None  # unless the map has none, or carries its own
    cost: CostSpec | None = None
    source_dim: int
    target_dim: int
    on_sphere: bool
    canonical: Canonical | None = None
    stochastic: Stochastic | None = None
    anchors: Anchors | None = None  # of a conditional map, whose weights are those of one map for each
    parts: list[Part] = []  # how each of those differs from this description
    tau: float | None = None  # of an unbalanced map
    representation: str | None = None  # what it reads of an AnnData
    closed_form: FormKind | None = None  # if no `network`
    token_dim: int | None = None
    clip: ClipId | None = None
    source_names: list[str] | None = None
    source_left_out: list[str] | None = None  # the training table's other columns
    target_names: list[str] | None = None
    needs_fp64: bool = False
    shape: tuple[int, ...] | None = None  # of the images, or of the land's grid

    def of_form(self, kind: str) -> "MapDescription":
        return self.model_copy(update={"closed_form": kind, "potential": None, "canonical": None, "token_dim": None})

    @model_validator(mode="before")
    @classmethod
    def _from_format_2(cls, stored: Any) -> Any:
        """Formats 1 and 2 say `width` for `dim`."""
        return {key.replace("_width", "_dim"): value for key, value in stored.items()}


def vector_network(spec: NetworkSpec, inputs: int, outputs: int) -> nn.Module:
    if ":" in spec.kind:
        return OwnNetwork(spec.kind, inputs, outputs)
    if spec.kind in _MONOTONE:
        return _MONOTONE[spec.kind](inputs, spec.width, spec.layers)
    if spec.frequency:
        waves = Waves(inputs, spec.width // 2, spec.frequency)
        return nn.Sequential(waves, vector_network(spec.model_copy(update={"frequency": 0}), waves.outputs, outputs))
    if spec.kind == "gated":
        return gated_network(inputs, outputs, spec.width, spec.layers, round(spec.feed_forward * spec.width))
    if spec.kind == "skip":
        return SkipNetwork(inputs, outputs, spec.width, spec.layers, spec.sharpness)
    return mlp(inputs, outputs, spec.width, spec.layers)


def build_map(description: MapDescription) -> nn.Module:
    if description.task == "population":
        return build_globe_map(description)
    if description.task == "inpainting" and description.shape:
        spec = description.network
        return OwnInpainter(spec.kind, description.shape) if ":" in spec.kind else Inpainter(spec, description.shape[0])
    if description.stochastic:
        return build_stochastic_map(description, description.stochastic)
    return build_canonical_map(description) if description.canonical else build_standard_map(description)


def build_potential(description: MapDescription, spec: NetworkSpec) -> nn.Module:
    if description.task == "inpainting" and (shape := description.shape):
        return OwnImagePotential(spec.kind, shape) if ":" in spec.kind else ImagePotential(spec, *shape[:2])
    dim = description.canonical.rank if description.canonical else description.target_dim
    return StandardPotential(vector_network(spec, dim, 1), dim, description.on_sphere)


def build_globe_map(description: MapDescription) -> "GlobeMap":
    from monge_dist.nn.globe import GlobeMap

    height, width = description.shape or ()
    return GlobeMap(vector_network(description.network, 3, 3), (height, width))


def build_standard_map(description: MapDescription) -> StandardMap:
    inputs, outputs = description.source_dim, description.target_dim
    return StandardMap(_network_on_source(description, outputs), inputs, outputs, description.on_sphere)


def build_stochastic_map(description: MapDescription, stochastic: Stochastic) -> StochasticMap:
    dims, spec = (description.source_dim, description.target_dim), stochastic.potential
    potential = StandardPotential(vector_network(spec, dims[1], 1), dims[1], False) if spec else None
    build = partial(_network_on_source, description)
    return StochasticMap(build, dims, stochastic.shape, description.on_sphere, potential)


def _network_on_source(description: MapDescription, outputs: int) -> nn.Module:
    if description.token_dim is None:
        return vector_network(description.network, description.source_dim, outputs)
    from monge_dist.nn.transformer import TokenTransformer  # torch's attention module is slow to import

    return TokenTransformer(description.network, description.token_dim, description.source_dim, outputs)


def build_canonical_map(description: MapDescription) -> CanonicalMap:
    spec, canonical = description.network, description.canonical
    assert canonical is not None
    if spec.kind in _MONOTONE:
        network = _MONOTONE[spec.kind](canonical.rank, spec.width, spec.layers)
        return MonotoneMap(network, description.source_dim, canonical.rank)
    narrow = spec.model_copy(update={"width": min(spec.width, 32), "layers": min(spec.layers, 2)})

    def scalar_network(inputs: int, is_largest_scale: bool) -> nn.Module:
        return vector_network(spec if is_largest_scale else narrow, inputs, 1)

    onward, back = (GradientField(scalar_network, canonical.groups, spec.sharpness) for _ in range(2))
    return TwoWayMap(onward, back, description.source_dim, canonical.rank, description.on_sphere)
