"""From a description to a module."""

from pydantic import BaseModel
from torch import nn

from monge_dist.config.clip import ClipId
from monge_dist.config.recipe import NetworkSpec
from monge_dist.networks.layers import gated_network, mlp
from monge_dist.networks.sphere import SphereMap
from monge_dist.networks.transformer import TokenTransformer


class MapDescription(BaseModel, frozen=True):
    """All that an exported map needs besides its weights."""

    network: NetworkSpec
    source_width: int
    target_width: int
    token_width: int | None = None
    clip: ClipId | None = None


def vector_network(spec: NetworkSpec, inputs: int, outputs: int) -> nn.Module:
    if spec.kind == "gated":
        return gated_network(inputs, outputs, spec.width, spec.layers, round(spec.feed_forward * spec.width))
    return mlp(inputs, outputs, spec.width, spec.layers)


def build_map(description: MapDescription) -> SphereMap:
    spec, inputs, outputs = description.network, description.source_width, description.target_width
    if description.token_width is None:
        return SphereMap(vector_network(spec, inputs, outputs), outputs)
    return SphereMap(TokenTransformer(spec, description.token_width, inputs, outputs), outputs)
