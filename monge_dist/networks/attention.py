"""Causal attention over sequences that lie end to end, with no padding."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.varlen import varlen_attn


class PackedSequences:
    """The layout of one batch. `lengths` must ascend, so that equal lengths lie together."""

    def __init__(self, lengths: np.ndarray, device: torch.device) -> None:
        self.longest = int(lengths[-1])
        self.groups = list(zip(*(values.tolist() for values in np.unique(lengths, return_counts=True)), strict=True))
        bounds = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
        self.bounds = torch.from_numpy(bounds).to(device, non_blocking=True)
        self.last_positions = self.bounds[1:].long() - 1

    def attend(self, query: Tensor, key: Tensor, value: Tensor, last_only: bool) -> Tensor:
        """`query` is [positions, heads, width], or [sequences, heads, width] with `last_only`.

        All heads share `key` and `value`, [positions, width] each. The result has the query's shape.
        """
        if query.is_cuda and query.dtype != torch.float32 and torch.cuda.get_device_capability(query.device)[0] >= 8:
            return self.attend_in_one_kernel(query, key, value, last_only)
        return self.attend_by_length(query, key, value, last_only)

    def attend_in_one_kernel(self, query: Tensor, key: Tensor, value: Tensor, last_only: bool) -> Tensor:
        """FlashAttention, which needs half precision on an Ampere GPU or a later one."""
        key, value = (shared[:, None].expand(-1, query.shape[1], -1).contiguous() for shared in (key, value))
        if last_only:
            one_each = torch.arange(len(self.bounds), dtype=torch.int32, device=query.device)
            result = varlen_attn(query, key, value, one_each, self.bounds, 1, self.longest)
        else:
            result = varlen_attn(
                query, key, value, self.bounds, self.bounds, self.longest, self.longest, window_size=(-1, 0)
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
            # With one key for all heads, the heads can stand as further queries of a single head.
            q, k, v = (part.reshape(count, 1, -1, width) for part in (q, k, v))
            visible = None
            if not last_only:
                steps = torch.arange(length, device=query.device)
                visible = steps.repeat_interleave(heads)[:, None] >= steps
            results.append(functional.scaled_dot_product_attention(q, k, v, visible).reshape(-1, heads, width))
        return torch.cat(results)
