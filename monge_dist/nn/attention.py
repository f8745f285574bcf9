"""Causal attention within each of the sequences that share the rows of a grid; see `core/layout.py`."""

import torch
from torch import Tensor
from torch.nn import functional


def visible_places(starts: Tensor) -> Tensor:
    """[rows, length, length]: a place sees its own sequence, up to itself."""
    columns = torch.arange(starts.shape[1], device=starts.device)
    return (starts[..., None] <= columns) & (columns <= columns[:, None])


def sequence_places(starts: Tensor, lasts: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """[sequences, length] each: their places in the flattened grid, padded with the last, and which are real."""
    firsts = lasts - lasts % starts.shape[1] + starts.flatten()[lasts]
    places = firsts[:, None] + torch.arange(length, device=starts.device)
    return places.minimum(lasts[:, None]), places <= lasts[:, None]


def attend_with_shared_keys(query: Tensor, key_value: Tensor, visible: Tensor) -> Tensor:
    """Of shapes [groups, queries, heads × width], [groups, keys, 2 × width] and [groups, queries, keys].

    All heads share one key and value, so they can stand as further queries. On rows this short, two plain products beat
    the fused kernels on a CPU, and they give the same bits every time on any device.
    """
    key, value = key_value.chunk(2, dim=-1)
    (groups, queries, _), (_, keys, width) = query.shape, key.shape
    scores = torch.bmm(query.reshape(groups, -1, width), key.mT).view(groups, queries, -1, keys)
    weights = functional.softmax(torch.where(visible[:, :, None], scores * width**-0.5, -torch.inf), dim=-1)
    return torch.bmm(weights.view(groups, -1, keys), value).view(query.shape)
