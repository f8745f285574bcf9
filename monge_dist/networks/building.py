"""From a description to a module."""

from pydantic import BaseModel
from torch import nn

from monge_dist.config.clip import ClipId
from monge_dist.config.specs import NetworkSpec
from monge_dist.networks.canonical import CanonicalMap, GradientField, ScaleGroup
from monge_dist.networks.layers import SkipNetwork, gated_network, mlp
from monge_dist.networks.standard import StandardMap
from monge_dist.networks.transformer import TokenTransformer


class Canonical(BaseModel, frozen=True):
    rank: int
    groups: list[ScaleGroup]


class MapDescription(BaseModel, frozen=True):
    """All that an exported map needs besides its weights."""

    network: NetworkSpec
    source_width: int
    target_width: int
    on_sphere: bool
    canonical: Canonical | None = None
    token_width: int | None = None
    clip: ClipId | None = None
    source_names: list[str] | None = None
    target_names: list[str] | None = None
    needs_fp64: bool = False


def vector_network(spec: NetworkSpec, inputs: int, outputs: int) -> nn.Module:
    if spec.kind == "gated":
        return gated_network(inputs, outputs, spec.width, spec.layers, round(spec.feed_forward * spec.width))
    return (SkipNetwork if spec.kind == "skip" else mlp)(inputs, outputs, spec.width, spec.layers)


def build_map(description: MapDescription) -> nn.Module:
    return build_canonical_map(description) if description.canonical else build_standard_map(description)


def build_standard_map(description: MapDescription) -> StandardMap:
    spec, inputs, outputs = description.network, description.source_width, description.target_width
    if description.token_width is None:
        return StandardMap(vector_network(spec, inputs, outputs), inputs, outputs, description.on_sphere)
    return StandardMap(TokenTransformer(spec, description.token_width, inputs, outputs), inputs, outputs, True)


def build_canonical_map(description: MapDescription) -> CanonicalMap:
    spec, canonical = description.network, description.canonical
    assert canonical is not None
    narrow = spec.model_copy(update={"width": min(spec.width, 32), "layers": min(spec.layers, 2)})

    def scalar_network(inputs: int, is_largest_scale: bool) -> nn.Module:
        return vector_network(spec if is_largest_scale else narrow, inputs, 1)

    onward, back = (GradientField(scalar_network, canonical.groups) for _ in range(2))
    return CanonicalMap(onward, back, description.source_width, canonical.rank, description.on_sphere)
