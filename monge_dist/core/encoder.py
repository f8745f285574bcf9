"""What the shard builder needs of a frozen CLIP model."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

import numpy as np
from PIL import Image

from monge_dist.core.ragged import Ragged, Rows

if TYPE_CHECKING:
    import torch


class Encoder(Protocol):
    device: "torch.device"
    temperature: float  # p(image | caption) ∝ exp(cosine / temperature)

    def tokenize(self, captions: Sequence[str]) -> tuple[Ragged, int]:
        """The ids, [tokens, 1] with no padding, and how many captions fill the context."""

    def encode_ids(self, ids: Ragged) -> Rows:
        """`text`: pooled embeddings [rows, dim]. `tokens`: the ragged per-token encodings. Both in fp16."""

    def encode_captions(self, captions: Sequence[str]) -> Rows:
        """The two in one."""

    def prepare_image(self, image: Image.Image) -> object:
        """The photo at the model's input size."""

    def encode_images(self, prepared: Sequence) -> np.ndarray:
        """Raw embeddings [rows, dim], in fp16."""
