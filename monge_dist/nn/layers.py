"""Networks on one vector."""

import torch
from torch import Tensor, nn
from torch.nn import functional

_MOST_SKIPPED = 128  # more input columns would take most of every layer's arithmetic


class OutputLayer(nn.Linear):
    """Starts small, so that training starts from the closed-form map. A potential's constant would be useless."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, bias=outputs > 1)
        with torch.no_grad():
            for parameter in self.parameters():
                parameter.mul_(0.01)


def projection(inputs: int, outputs: int) -> nn.Module:
    return nn.Identity() if inputs == outputs else nn.Linear(inputs, outputs)


def apply_both(first: nn.Linear, second: nn.Linear, x: Tensor) -> tuple[Tensor, ...]:
    """Two layers without biases. Compiled, they are one product; otherwise joining and splitting would cost copies."""
    if not torch.compiler.is_compiling():
        return first(x), second(x)
    both = functional.linear(x, torch.cat([first.weight, second.weight]))
    return torch.split(both, [first.out_features, second.out_features], dim=-1)


def mlp(inputs: int, outputs: int, width: int, layers: int) -> nn.Sequential:
    hidden = [part for layer in range(layers) for part in (nn.Linear(width if layer else inputs, width), nn.GELU())]
    return nn.Sequential(*hidden, OutputLayer(width, outputs))


class SkipNetwork(nn.Module):
    """Every layer sees the input's first columns too. Biases lie in the weights, where SOAP preconditions them."""

    def __init__(self, inputs: int, outputs: int, width: int, layers: int, sharpness: float = 1) -> None:
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(1 + inputs, width, bias=False)])
        self.layers.extend(
            nn.Linear(1 + min(inputs, _MOST_SKIPPED) + width, width, bias=False) for _ in range(layers - 1)
        )
        sharpness *= 0.5 + 5 / (inputs + 1)  # few dimensions leave room for finer detail
        with torch.no_grad():
            for number, weight in enumerate(self.layers.parameters()):
                weight[:, width * (number > 0) :].normal_(0, sharpness / (inputs + 1) ** 0.5)
        self.output = OutputLayer(width, outputs)

    def forward(self, x: Tensor) -> Tensor:
        x = functional.pad(x, (1, 0), value=1.0)
        first, *others = self.layers
        hidden = functional.gelu(first(x))
        x = x[..., : 1 + _MOST_SKIPPED] if x.shape[-1] > 1 + _MOST_SKIPPED else x
        for layer in others:
            hidden = functional.gelu(layer(torch.cat([hidden, x], dim=-1)))
        return self.output(hidden)


class Waves(nn.Module):
    """Puts sines and cosines along random directions beside the input, so that a network can draw fine detail."""

    vectors: Tensor

    def __init__(self, inputs: int, count: int, frequency: float) -> None:
        super().__init__()
        self.outputs = inputs + 2 * count
        frequencies = frequency ** torch.linspace(0, 1, count)
        self.register_buffer("vectors", functional.normalize(torch.randn(inputs, count), dim=0) * frequencies)

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            angles = x @ self.vectors
            sizes = self.vectors.norm(dim=0).rsqrt()
            return torch.cat([x, sizes * angles.sin(), sizes * angles.cos()], dim=-1)


class GatedBlock(nn.Module):
    """A residual SwiGLU layer."""

    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.gate = nn.Linear(width, inner, bias=False)
        self.up = nn.Linear(width, inner, bias=False)
        self.down = nn.Linear(inner, width, bias=False)

    def forward(self, hidden: Tensor) -> Tensor:
        gate, up = apply_both(self.gate, self.up, self.norm(hidden))
        return hidden + self.down(functional.silu(gate) * up)


def gated_network(inputs: int, outputs: int, width: int, layers: int, inner: int) -> nn.Sequential:
    blocks = [GatedBlock(width, inner) for _ in range(layers)]
    return nn.Sequential(projection(inputs, width), *blocks, OutputLayer(width, outputs))
