"""Pictures for image embeddings: decoded, or else the nearest real ones."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from monge_dist.config.errors import MongeError
from monge_dist.config.recipe import TextToImageRecipe
from monge_dist.data.batches import to_tensor
from monge_dist.data.shard_reader import ShardSet
from monge_dist.data.thumbnails import from_thumbnail
from monge_dist.evaluation.metrics import nearest
from monge_dist.networks.building import MapDescription
from monge_dist.run.decoders import load_decoder

_DECODED_AT_ONCE = 32
_MOST_CANDIDATES = 10_000


class NoPictures(MongeError):
    pass


class DecodedPictures:
    label = "decoded"
    explanation = "Each picture is decoded from that map's output."

    def __init__(self, name: str, description: MapDescription) -> None:
        self.decoder = load_decoder(name, description.clip, description.target_width)

    def __call__(self, embeddings: Tensor, seed: int = 0) -> Iterator[Image.Image]:
        for start in range(0, len(embeddings), _DECODED_AT_ONCE):
            piece = embeddings[start : start + _DECODED_AT_ONCE]
            yield from self.decoder.decode(piece, range(seed + start, seed + start + len(piece)))


class NearestPictures:
    label = "nearest-real"
    explanation = "There is no decoder: each picture is the real held-out image nearest to that map's output."

    def __init__(self, shards: ShardSet) -> None:
        if "thumbnail" not in shards.manifest.parts["test"].fields:
            raise NoPictures(f"there is no decoder, and {shards.folder} has no held-out photos to show; pass --decoder")
        self.candidates = shards.part("test", ["image", "thumbnail"]).sample(_MOST_CANDIDATES)

    def __call__(self, embeddings: Tensor, seed: int = 0) -> Iterator[Image.Image]:
        rows = nearest(embeddings.cpu(), to_tensor(self.candidates["image"], torch.device("cpu")))
        return map(from_thumbnail, self.candidates["thumbnail"][rows.numpy()])  # type: ignore[arg-type]


def picture_source(
    recipe: TextToImageRecipe, description: MapDescription, decoder: str | None
) -> DecodedPictures | NearestPictures:
    if name := decoder or recipe.decoder.name:
        return DecodedPictures(name, description)
    return NearestPictures(ShardSet(recipe.data.shards))


def picture_paths(folder: Path, captions: Sequence[str], label: str, first: int = 0) -> list[Path]:
    """File names that say what they show, and in which a caption cannot name another folder."""
    slugs = (re.sub(r"\W+", "-", caption.lower()).strip("-")[:48] for caption in captions)
    return [folder / f"{number:03d}-{label}-{slug}.png" for number, slug in enumerate(slugs, start=first)]
