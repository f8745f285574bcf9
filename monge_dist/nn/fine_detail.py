"""An image's fine detail, and how a fill borrows it from the image's mirror."""

import torch
from torch import Tensor
from torch.nn import functional

_DOWN, _ACROSS, _WINDOW = 2, 4, 17  # in pixels
_SHARPNESS = 30  # of the choice among shifts
_UNLIKE, _ALIKE = 0.2, 0.53  # correlations at which none and all of the mirror's detail is taken


def with_mirrored_detail(filled: Tensor, known: Tensor) -> Tensor:
    """Where the other side is known and, after a shift, looks like the fill, its detail replaces the fill's."""
    detail = detail_of(filled)
    soft = _blurred(detail.mean(dim=1, keepdim=True), 3)
    theirs, their_soft, is_known = (shifted(own.flip(3), _DOWN, _ACROSS) for own in (detail, soft, known))
    pairs = (soft, their_soft[:, 0]), (soft, soft), (their_soft[:, 0], their_soft[:, 0])
    product, power, their_power = (_blurred(a * b, _WINDOW) for a, b in pairs)
    correlations = product / (power * their_power + 1e-7).sqrt()
    weights = (_SHARPNESS * correlations).softmax(dim=1)
    share = (((weights * correlations).sum(dim=1, keepdim=True) - _UNLIKE) / (_ALIKE - _UNLIKE)).clamp(0, 1)
    change = (weights[:, None] * is_known * (theirs - detail[:, :, None])).sum(dim=2)
    return torch.where(known.bool(), filled, (filled + share * change).clamp(-1, 1))


def _blurred(images: Tensor, side: int) -> Tensor:
    for window, margin in (((1, side), (0, side // 2)), ((side, 1), (side // 2, 0))):
        images = functional.avg_pool2d(images, window, 1, margin, count_include_pad=False)
    return images


def detail_of(images: Tensor) -> Tensor:
    return images - _blurred(images, 9)


def shifted(images: Tensor, down: int, across: int) -> Tensor:
    """[rows, channels, shifts, height, width]"""
    height, width = images.shape[2:]
    padded = functional.pad(images, [across, across, down, down])
    return padded.unfold(2, height, 1).unfold(3, width, 1).flatten(2, 3)
