"""Causal attention over sequences that lie end to end, with no padding."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.varlen import varlen_attn

from monge_dist.core.hardware import on_device


class PackedSequences:
    """The layout of one batch. `lengths` must ascend, so that equal lengths lie together."""

    def __init__(self, lengths: np.ndarray, device: torch.device) -> None:
        self.longest = int(lengths[-1])
        self.groups = list(zip(*(values.tolist() for values in np.unique(lengths, return_counts=True)), strict=True))
        self.bounds = on_device(np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32), device)
        self.last_positions = self.bounds[1:].long() - 1

    def attend(self, query: Tensor, key: Tensor, value: Tensor, last_only: bool = False) -> Tensor:
        """`query` is [positions, heads, width], or [sequences, heads, width] with `last_only`.

        `key` and `value` are [positions, heads, width], or have one head that all share. The result has the query's
        shape.
        """
        is_flash_ready = query.is_cuda and query.dtype != torch.float32 and not query.shape[2] % 8
        # FlashAttention's backward pass adds in no fixed order.
        if is_flash_ready and not torch.are_deterministic_algorithms_enabled():  # noqa: SIM102
            if torch.cuda.get_device_capability(query.device)[0] >= 8:
                return self.attend_in_one_kernel(query, key, value, last_only)
        return self.attend_by_length(query, key, value, last_only)

    def attend_in_one_kernel(self, query: Tensor, key: Tensor, value: Tensor, last_only: bool = False) -> Tensor:
        """FlashAttention, which needs half precision on an Ampere GPU or a later one."""
        key, value = (part.expand(-1, query.shape[1], -1).contiguous() for part in (key, value))
        if last_only:
            one_each = torch.arange(len(self.bounds), dtype=torch.int32, device=query.device)
            result = varlen_attn(query, key, value, one_each, self.bounds, 1, self.longest)
        else:
            result = varlen_attn(
                query.contiguous(),
                key,
                value,
                self.bounds,
                self.bounds,
                self.longest,
                self.longest,
                window_size=(-1, 0),
            )
        assert isinstance(result, Tensor)
        return result

    def attend_by_length(self, query: Tensor, key: Tensor, value: Tensor, last_only: bool) -> Tensor:
        """One dense call for each length that occurs."""
        heads, width = query.shape[1:]
        sizes = [length * count for length, count in self.groups]
        queries = query.split([count for _, count in self.groups] if last_only else sizes)
        results = []
        for (length, count), q, k, v in zip(self.groups, queries, key.split(sizes), value.split(sizes), strict=True):
            if key.shape[1] > 1:
                q, k, v = (part.unflatten(0, (count, -1)).transpose(1, 2) for part in (q, k, v))
                attended = functional.scaled_dot_product_attention(q, k, v, is_causal=not last_only).transpose(1, 2)
            else:  # with one key for all heads, the heads can stand as further queries of a single head
                q, k, v = (part.reshape(count, 1, -1, width) for part in (q, k, v))
                steps = torch.arange(length, device=query.device)
                visible = None if last_only else steps.repeat_interleave(heads)[:, None] >= steps
                attended = functional.scaled_dot_product_attention(q, k, v, visible)
            results.append(attended.reshape(-1, heads, width))
        return torch.cat(results)
