"""The token transformer as one would first write it: dense, padded, and every position through every layer."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from monge_dist.core.points import Captions
from monge_dist.nn.attention import sequence_places
from monge_dist.nn.transformer import TokenTransformer


class PaddedTransformer(nn.Module):
    """Shares its weights with `packed`. The query stands last, after `positions` tokens and padding."""

    def __init__(self, packed: TokenTransformer, positions: int) -> None:
        super().__init__()
        self.packed, self.positions = packed, positions

    def forward(self, captions: Captions) -> Tensor:
        network, device = self.packed, captions.pooled.device
        steps = torch.arange(self.positions + 1, device=device)
        places, real = sequence_places(captions.starts, captions.lasts - 1, self.positions)
        tokens = captions.tokens.flatten(0, 1)[places].float()
        query = network.embed_pooled(captions.pooled) + network.query
        hidden = torch.cat([network.embed_tokens(tokens).float(), query[:, None]], dim=1)
        visible = functional.pad(real, (0, 1), value=True)[:, None, None, :] & (steps[:, None] >= steps)
        for block in network.blocks:
            normed = block.norm(hidden)
            q = block.query(normed).unflatten(-1, (block.heads, -1)).transpose(1, 2)
            k, v = (part[:, None].expand_as(q) for part in block.key_value(normed).chunk(2, dim=-1))
            attended = functional.scaled_dot_product_attention(q, k, v, visible)
            hidden = block.feed_forward(hidden + block.merge(attended.transpose(1, 2).flatten(2)))
        return network.output(network.norm(hidden[:, -1]))
