"""The causal transformer on a caption's token encodings."""

import numpy as np
import torch
from torch import Tensor, nn

from monge_dist.config.specs import NetworkSpec
from monge_dist.core.hardware import on_device
from monge_dist.core.points import Captions
from monge_dist.core.ragged import segment_indices
from monge_dist.networks.attention import PackedSequences
from monge_dist.networks.layers import GatedBlock, output_layer, projection


class TransformerBlock(nn.Module):
    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__()
        self.heads = spec.heads
        self.norm = nn.LayerNorm(spec.width)
        self.query = nn.Linear(spec.width, spec.heads * spec.head_width, bias=False)
        self.key_value = nn.Linear(spec.width, 2 * spec.head_width, bias=False)
        self.merge = nn.Linear(spec.heads * spec.head_width, spec.width, bias=False)
        self.feed_forward = GatedBlock(spec.width, round(spec.feed_forward * spec.width))

    def forward(self, hidden: Tensor, sequences: PackedSequences, last_only: bool) -> Tensor:
        normed = self.norm(hidden)
        key, value = self.key_value(normed)[:, None].chunk(2, dim=-1)
        if last_only:
            hidden, normed = (part.index_select(0, sequences.last_positions) for part in (hidden, normed))
        attended = sequences.attend(self.query(normed).unflatten(-1, (self.heads, -1)), key, value, last_only)
        return self.feed_forward(hidden + self.merge(attended.flatten(1)))


class TokenTransformer(nn.Module):
    """Reads a caption's tokens, then one position that holds a learned query plus the pooled embedding.

    Only that position's output is returned, so the last block computes no other.
    """

    def __init__(self, spec: NetworkSpec, token_width: int, pooled_width: int, outputs: int) -> None:
        super().__init__()
        self.embed_tokens = projection(token_width, spec.width)
        self.embed_pooled = projection(pooled_width, spec.width)
        self.query = nn.Parameter(0.02 * torch.randn(spec.width))
        self.blocks = nn.ModuleList(TransformerBlock(spec) for _ in range(spec.layers))
        self.norm = nn.LayerNorm(spec.width)
        self.output = output_layer(spec.width, outputs)

    def forward(self, captions: Captions) -> Tensor:
        device = captions.pooled.device
        order = np.argsort(captions.lengths, kind="stable")
        lengths = captions.lengths[order] + 1
        sources = segment_indices((np.cumsum(captions.lengths) - captions.lengths)[order], lengths)
        sources[np.cumsum(lengths) - 1] = len(captions.tokens) + order

        inputs = torch.cat(
            [self.embed_tokens(captions.tokens).float(), self.embed_pooled(captions.pooled) + self.query]
        )
        hidden = inputs.index_select(0, on_device(sources, device))
        sequences = PackedSequences(lengths, device)
        for number, block in enumerate(self.blocks, start=1):
            hidden = block(hidden, sequences, last_only=number == len(self.blocks))
        hidden = hidden.index_select(0, on_device(np.argsort(order), device))
        return self.output(self.norm(hidden))
