"""What `generate` and `evaluate` need of a frozen image decoder."""

from collections.abc import Sequence
from typing import Protocol

from PIL import Image
from torch import Tensor

from monge_dist.config.clip import ClipId


class Decoder(Protocol):
    @property
    def clip(self) -> ClipId:
        """The model whose image embeddings it was trained on."""

    @property
    def width(self) -> int:
        """The width of those embeddings."""

    def decode(self, embeddings: Tensor, seeds: Sequence[int]) -> list[Image.Image]:
        """One picture for each raw image embedding. A picture depends on its own row and seed alone."""
