"""Networks that users bring."""

from copy import deepcopy
from inspect import signature

import torch
from torch import Tensor, nn

from monge_dist.config.errors import MongeError, describe
from monge_dist.config.trust import import_asked


def own_network(name: str, inputs: tuple[int, ...], outputs: tuple[int, ...]) -> nn.Module:
    """A copy of the module that `name` stands for, or what that function makes. The shapes are those of one sample."""
    given = import_asked("the network", name)
    try:
        if isinstance(given, nn.Module):
            network = deepcopy(given).cpu().float()
        else:
            parameters = signature(given).parameters.values()
            needed = sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)
            network = given(*(inputs[0], outputs[0])[:needed])
        with torch.no_grad():
            found = tuple(network.eval()(torch.zeros(5, *inputs)).shape)
    except Exception as error:  # the user's code may raise anything
        raise MongeError(f"the network {name} failed on a batch of shape {(5, *inputs)}: {describe(error)}") from error
    if found != (5, *outputs) and not (found == (5,) and outputs == (1,)):
        raise MongeError(f"the network {name} must turn shape {(5, *inputs)} into {(5, *outputs)}, not into {found}")
    if not any(parameter.requires_grad for parameter in network.parameters()):
        raise MongeError(f"the network {name} has no weights to train")
    return network.train()


class OwnNetwork(nn.Module):
    """On vectors [..., inputs]."""

    def __init__(self, name: str, inputs: int, outputs: int) -> None:
        super().__init__()
        self.network, self.outputs = own_network(name, (inputs,), (outputs,)), outputs

    def forward(self, x: Tensor) -> Tensor:
        return self.network(x.reshape(-1, x.shape[-1])).reshape(*x.shape[:-1], self.outputs)


def widest_layer(name: str, inputs: int, outputs: int) -> int:
    with torch.random.fork_rng(devices=[]):
        return max(max(weight.shape, default=1) for weight in own_network(name, (inputs,), (outputs,)).parameters())
