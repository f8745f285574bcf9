"""Networks on images: a U-Net that fills holes, and a convolutional potential. Pixels lie between −1 and 1."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from monge_dist.config.specs import NetworkSpec
from monge_dist.nn.fine_detail import with_mirrored_detail
from monge_dist.nn.own import own_network

_WIDEST = 8  # as a multiple of the first level's channels
_MIRRORED_AT_ONCE = 8  # each image is held at 45 shifts
_OVERSHOOT = 1.2  # lets the map reach pure black and white; the gradient passes the clamp that follows


def _convolution(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    layer = nn.Conv2d(inputs, outputs, 3, stride, padding=1)
    nn.init.kaiming_normal_(layer.weight, 0.2)
    return nn.Sequential(layer, nn.LeakyReLU(0.2))


def _channels(spec: NetworkSpec) -> list[int]:
    return [spec.width * min(2**level, _WIDEST) for level in range(spec.layers)]


class Inpainter(nn.Module):
    """`forward(images, known)` fills the pixels where `known` is 0, and copies the others.

    It also sees the image's mirror, and may copy from it: faces and many objects are nearly symmetric.
    """

    def __init__(self, spec: NetworkSpec, channels: int) -> None:
        super().__init__()
        widths = _channels(spec)
        self.patch, self.is_symmetric = spec.patch, spec.symmetric
        self.first = _convolution((2 * channels + 2) * spec.patch**2 + 2, widths[0])
        self.down = nn.ModuleList(nn.Sequential(_convolution(a, b, 2), _convolution(b, b)) for a, b in pairwise(widths))
        self.narrow = nn.ModuleList(nn.Conv2d(b, a, 1) for a, b in pairwise(widths))
        self.up = nn.ModuleList(_convolution(a, a) for a in widths[:-1])
        self.last = nn.Conv2d(widths[0], (channels + 1) * spec.patch**2, 3, padding=1)
        nn.init.normal_(self.last.weight, std=0.01)

    def forward(self, images: Tensor, known: Tensor) -> Tensor:
        filled = composite(images, known, self.redraw(images, known))
        if not self.is_symmetric:
            return filled
        pieces = (own.split(_MIRRORED_AT_ONCE) for own in (filled, known.to(filled)))
        return torch.cat(list(map(with_mirrored_detail, *pieces)))

    def redraw(self, images: Tensor, known: Tensor) -> Tensor:
        """T(x): the whole image, from its known pixels."""
        seen = torch.where(known.bool(), images, 0)
        hidden = self.first(
            _patches(torch.cat([seen, seen.flip(3), 1 - known.flip(3).to(seen)], dim=1), known, self.patch)
        )
        skips = []
        for down in self.down:
            skips.append(hidden)
            hidden = down(hidden)
        for narrow, up, skip in reversed(list(zip(self.narrow, self.up, skips, strict=True))):
            hidden = up(skip + functional.interpolate(narrow(hidden), skip.shape[2:]))
        output = functional.pixel_shuffle(self.last(hidden), self.patch).float()
        copied = output[:, :1].sigmoid() * known.flip(3)
        return _clamped(torch.lerp(_OVERSHOOT * output[:, 1:].tanh(), seen.flip(3).float(), copied))


class ImagePotential(nn.Module):
    """f(y). It is told where the hole was, and has no normalisation, so it is a function of one image."""

    def __init__(self, spec: NetworkSpec, channels: int, side: int) -> None:
        super().__init__()
        widths, self.patch = _channels(spec), spec.patch
        layers = [_convolution(a, b, 2) for a, b in pairwise(widths)]
        cells = (-(-side // spec.patch // 2 ** len(layers))) ** 2
        first = _convolution((channels + 1) * spec.patch**2 + 2, widths[0])
        self.layers = nn.Sequential(first, *layers, nn.Flatten(), nn.Linear(cells * widths[-1], 1, bias=False))

    def forward(self, images: Tensor, known: Tensor) -> Tensor:
        return self.layers(_patches(images, known, self.patch))[:, 0].float()


class OwnInpainter(nn.Module):
    """The user's network gets the known pixels, and the hole as one more channel."""

    def __init__(self, name: str, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.network = own_network(name, (shape[0] + 1, *shape[1:]), shape)

    def forward(self, images: Tensor, known: Tensor) -> Tensor:
        return composite(images, known, self.redraw(images, known))

    def redraw(self, images: Tensor, known: Tensor) -> Tensor:
        return _clamped(self.network(_with_hole(torch.where(known.bool(), images, 0), known)).float())


class OwnImagePotential(nn.Module):
    def __init__(self, name: str, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.network = own_network(name, (shape[0] + 1, *shape[1:]), (1,))

    def forward(self, images: Tensor, known: Tensor) -> Tensor:
        return self.network(_with_hole(images, known)).flatten().float()


def _clamped(drawn: Tensor) -> Tensor:
    return drawn.clamp(-1, 1).detach() + (drawn - drawn.detach())


def _with_hole(images: Tensor, known: Tensor) -> Tensor:
    return torch.cat([images, 1 - known.to(images)], dim=1)


def composite(images: Tensor, known: Tensor, redrawn: Tensor) -> Tensor:
    """G(x) = T(x) ⊙ (1 − M) + x ⊙ M"""
    return torch.where(known.bool(), images, redrawn)


def _patches(images: Tensor, known: Tensor, patch: int) -> Tensor:
    """With the mask, and each patch's place: faces and products are aligned."""
    patches = functional.pixel_unshuffle(_with_hole(images, known), patch)
    axes = (torch.linspace(-1, 1, side, device=images.device) for side in patches.shape[2:])
    places = torch.stack(torch.meshgrid(*axes, indexing="ij")).expand(len(images), -1, -1, -1)
    return torch.cat([patches, places], dim=1).contiguous(memory_format=torch.channels_last)
