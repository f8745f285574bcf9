"""One network for each condition, all with the same hidden layers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from monge_dist.nn.layers import OutputLayer
from monge_dist.nn.own import OwnNetwork


class SharedNetworks(nn.ModuleList):
    """Each output layer becomes a common one plus its condition's own. A user's or a monotone network stays apart.

    In the `state_dict`, each network has the keys that it had alone, so each can be exported as an ordinary map.
    """

    def __init__(self, networks: Sequence[nn.Module]) -> None:
        super().__init__(networks)
        modules = dict(networks[0].named_modules())
        foreign = tuple(f"{name}." for name, module in modules.items() if isinstance(module, OwnNetwork))
        layers = {name: m for name, m in modules.items() if isinstance(m, nn.Linear) and not name.startswith(foreign)}
        for name, layer in layers.items() if any(isinstance(m, OutputLayer) for m in layers.values()) else ():
            if all(network.get_parameter(f"{name}.weight").shape == layer.weight.shape for network in networks):
                shared = self._heads(name, layer) if isinstance(layer, OutputLayer) else [layer] * len(networks)
                for network, own in zip(networks, shared, strict=True):
                    network.set_submodule(name, own)

    def _heads(self, name: str, layer: nn.Linear) -> list["_Head"]:
        """As one matrix, since the optimiser's time goes by the number of tensors."""
        names = {key: f"{name}.{key}".replace(".", "_") for key, _ in layer.named_parameters()}
        for key, first in layer.named_parameters():
            stack = torch.cat([first.detach(), *[torch.zeros_like(first)] * len(self)])
            self.register_parameter(names[key], nn.Parameter(stack))
        return [_Head(self._parameters, names, layer.out_features, number) for number in range(len(self))]


class _Head(nn.Module):
    """Its stacks are looked up in `held`, so only moving the whole `SharedNetworks` moves them."""

    def __init__(self, held: dict[str, Any], names: dict[str, str], outputs: int, number: int) -> None:
        super().__init__()
        self.held, self.names, self.outputs, self.start = held, names, outputs, (1 + number) * outputs

    def forward(self, hidden: Tensor) -> Tensor:
        return functional.linear(hidden, **self._tensors())

    def _tensors(self) -> dict[str, Tensor]:
        stacks = {key: self.held[name] for key, name in self.names.items()}
        return {key: own[: self.outputs] + own.narrow(0, self.start, self.outputs) for key, own in stacks.items()}

    def _save_to_state_dict(self, destination: dict, prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + key: tensor.detach() for key, tensor in self._tensors().items()})

    def _load_from_state_dict(self, *_: Any, **__: Any) -> None:
        """The stacks are loaded where they are held."""
