"""What `generate` and `evaluate` need of a frozen image decoder."""

from collections.abc import Sequence
from typing import Protocol

from PIL import Image
from torch import Tensor


class Decoder(Protocol):
    @property
    def norm(self) -> float:
        """The usual length of the raw image embeddings that it was trained on."""

    def decode(self, embeddings: Tensor, seeds: Sequence[int]) -> list[Image.Image]:
        """One picture for each raw image embedding. A picture depends on its own row and seed alone."""
