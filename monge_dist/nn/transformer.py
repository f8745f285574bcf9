"""The causal transformer on a caption's token encodings."""

import torch
from torch import Tensor, nn

from monge_dist.config.errors import MongeError
from monge_dist.config.specs import NetworkSpec
from monge_dist.core.points import Captions
from monge_dist.nn.attention import attend_with_shared_keys, sequence_places, visible_places
from monge_dist.nn.layers import GatedBlock, OutputLayer, apply_both, projection


class TransformerBlock(nn.Module):
    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__()
        self.heads = spec.heads
        self.norm = nn.LayerNorm(spec.width)
        self.query = nn.Linear(spec.width, spec.heads * spec.head_width, bias=False)
        self.key_value = nn.Linear(spec.width, 2 * spec.head_width, bias=False)
        self.merge = nn.Linear(spec.heads * spec.head_width, spec.width, bias=False)
        self.feed_forward = GatedBlock(spec.width, round(spec.feed_forward * spec.width))

    def forward(self, hidden: Tensor, visible: Tensor) -> Tensor:
        query, key_value = apply_both(self.query, self.key_value, self.norm(hidden))
        return self._attend(hidden, query, key_value, visible)

    def at_last_places(self, hidden: Tensor, starts: Tensor, lasts: Tensor) -> Tensor:
        """[captions, width]: what `forward` gives there, for a small part of its work."""
        hidden, (places, is_own) = hidden.flatten(0, 1), sequence_places(starts, lasts, starts.shape[1])
        normed = self.norm(hidden)
        key_value = self.key_value(normed).index_select(0, places.flatten()).unflatten(0, places.shape)
        hidden, normed = (part.index_select(0, lasts)[:, None] for part in (hidden, normed))
        return self._attend(hidden, self.query(normed), key_value, is_own[:, None]).squeeze(1)

    def _attend(self, hidden: Tensor, query: Tensor, key_value: Tensor, visible: Tensor) -> Tensor:
        return self.feed_forward(hidden + self.merge(attend_with_shared_keys(query, key_value, visible)))


class TokenTransformer(nn.Module):
    """Reads a caption's tokens, then one position that holds a learned query plus the pooled embedding.

    Only that position's output is returned, so the last block computes no other.
    """

    def __init__(self, spec: NetworkSpec, token_dim: int, pooled_dim: int, outputs: int) -> None:
        super().__init__()
        self.embed_tokens = projection(token_dim, spec.width)
        self.embed_pooled = projection(pooled_dim, spec.width)
        self.query = nn.Parameter(0.02 * torch.randn(spec.width))
        self.blocks = nn.ModuleList(TransformerBlock(spec) for _ in range(spec.layers))
        self.norm = nn.LayerNorm(spec.width)
        self.output = OutputLayer(spec.width, outputs)

    def forward(self, captions: Captions) -> Tensor:
        if not isinstance(captions, Captions):
            raise MongeError("this map reads token encodings, not pooled rows; use `apply` on captions or shards")
        queries = self.embed_pooled(captions.pooled) + self.query
        tokens = self.embed_tokens(captions.tokens.to(self.query)).to(queries)
        hidden = tokens.flatten(0, 1).index_copy(0, captions.lasts, queries).view_as(tokens)
        *blocks, last = self.blocks
        visible = visible_places(captions.starts)
        for block in blocks:
            hidden = block(hidden, visible)
        assert isinstance(last, TransformerBlock)
        return self.output(self.norm(last.at_last_places(hidden, captions.starts, captions.lasts)))
