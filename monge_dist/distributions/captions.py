"""From stored captions to what a map reads."""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from monge_dist.config.clip import ClipId
from monge_dist.core.layout import HostArrays, Layout
from monge_dist.core.points import Captions, Points
from monge_dist.core.ragged import Ragged, Rows, rechunk
from monge_dist.data.batches import transfer
from monge_dist.data.manifest import Manifest

if TYPE_CHECKING:
    from monge_dist.nn.clip import ClipEncoder

_INFERENCE_ROWS = 512


def caption_fields(reads_tokens: bool, manifest: Manifest | None) -> list[str]:
    return (
        ["text", "token_ids" if manifest and "token_ids" in manifest.dims else "tokens"] if reads_tokens else ["text"]
    )


def lay_out(rows: Rows) -> HostArrays:
    arrays: HostArrays = {"text": np.asarray(rows["text"])}
    for field in ("token_ids", "tokens"):
        if isinstance(column := rows.get(field), Ragged):
            return arrays | Layout.of(column.lengths, spare=1).arrays(field, column.values)
    return arrays


class CaptionReader:
    """Where the shards of `manifest` hold token ids, it runs the frozen text tower on them."""

    def __init__(
        self, clip: ClipId | None, reads_tokens: bool, device: torch.device, manifest: Manifest | None = None
    ) -> None:
        self.device, self.clip = device, clip or (manifest and manifest.clip)
        self.fields = caption_fields(reads_tokens, manifest)

    @cached_property
    def encoder(self) -> "ClipEncoder":
        from monge_dist.nn.clip import ClipEncoder

        assert isinstance(self.clip, ClipId)
        return ClipEncoder(self.clip, self.device)

    def assemble(self, tensors: dict[str, Tensor]) -> Points:
        """Of what `lay_out` gave, once it is on the device."""
        pooled = tensors["text"].float()
        if "starts" not in tensors:
            return pooled
        starts, lasts = tensors["starts"], tensors["lasts"]
        if "token_ids" in tensors:
            tokens, _ = self.encoder.run_text_tower(tensors["token_ids"].squeeze(2), starts, lasts - 1)
            return Captions(pooled, tokens, starts, lasts)
        return Captions(pooled, tensors["tokens"], starts, lasts)

    def points(self, rows: Rows) -> Points:
        return self.assemble(*transfer([lay_out(rows)], self.device))

    def encode(self, captions: list[str]) -> Rows:
        encoded = self.encoder.encode_captions(captions)
        return {field: encoded[field] for field in self.fields}

    @torch.no_grad()
    def map(self, transport: Callable[[Points], Tensor], chunks: Iterable[Rows]) -> Tensor:
        return torch.cat([transport(self.points(rows)) for rows in rechunk(chunks, _INFERENCE_ROWS)])


def stored_token_dim(manifest: Manifest) -> int | None:
    if "token_ids" in manifest.dims and manifest.clip:
        from monge_dist.nn.clip import token_dim

        return token_dim(manifest.clip)
    return manifest.dims.get("tokens")
