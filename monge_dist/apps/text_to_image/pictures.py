"""Pictures for image embeddings: decoded, or else the nearest real ones."""

import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from monge_dist import TransportMap
from monge_dist.config.clip import ClipId
from monge_dist.config.errors import MongeError
from monge_dist.config.loading import parse
from monge_dist.config.specs import DecoderSpec
from monge_dist.core.decoder import Decoder
from monge_dist.core.hardware import default_device
from monge_dist.core.model_code import loading_safely
from monge_dist.data.batches import to_tensor
from monge_dist.data.photos import from_thumbnail
from monge_dist.data.shard_reader import ShardSet
from monge_dist.metrics.paired import nearest
from monge_dist.pretrained.decoder_files import SMALL, DecoderFiles

_MOST_CANDIDATES = 10_000
_LONGEST_UNIT_VECTOR = 1.1


class NoPictures(MongeError):
    pass


class DecodedPictures:
    label = "decoded"
    explanation = "Each picture is decoded from that map's output."

    def __init__(self, spec: DecoderSpec, clip: ClipId | None, dim: int, device: torch.device) -> None:
        files = DecoderFiles.find(spec, clip, dim)
        self.clip, self.at_once = files.clip, spec.batch or (32 if files.family == SMALL else 4)
        self.decoder: Decoder
        if files.family == SMALL:
            from monge_dist.nn.small_decoder import SmallDecoder

            with loading_safely(f"the decoder {files.path}"):
                small = SmallDecoder.from_pretrained(files.path, use_safetensors=True)
            small.sampling_steps = spec.steps or small.sampling_steps
            self.decoder = small.to(device).requires_grad_(False)
        else:
            from monge_dist.nn.pipelines import PipelineDecoder

            self.decoder = PipelineDecoder(files.path, files.family, files.clip, spec, device)

    def __call__(self, embeddings: Tensor, seeds: Sequence[int]) -> Iterator[Image.Image]:
        """Unit vectors, as clip-retrieval and LAION store them, get the length that the decoder expects."""
        is_unit = embeddings.norm(dim=1, keepdim=True) < _LONGEST_UNIT_VECTOR
        embeddings = torch.where(is_unit, self.decoder.norm * functional.normalize(embeddings), embeddings)
        for start in range(0, len(embeddings), self.at_once):
            yield from self.decoder.decode(
                embeddings[start : start + self.at_once], seeds[start : start + self.at_once]
            )


def load_decoder(name: str, transport: TransportMap, **keys: Any) -> Callable[[Tensor], list[Image.Image]]:
    """A frozen decoder for this map's outputs, as a function from embeddings [B, m] to B pictures.

    `name` is a folder or a hub name, and `keys` are a recipe's other `decoder.*` keys.
    """
    spec, about = parse(DecoderSpec, {"name": name, **keys}), transport.description
    pictures = DecodedPictures(spec, about.clip, about.target_dim, default_device())
    return lambda embeddings: list(pictures(embeddings, range(spec.seed, spec.seed + len(embeddings))))


class NearestPictures:
    label = "nearest-real"
    explanation = "There is no decoder: each picture is the real held-out image nearest to that map's output."

    def __init__(self, shards: ShardSet) -> None:
        if "thumbnail" not in shards.manifest.parts["test"].fields:
            raise NoPictures(f"there is no decoder, and {shards} has no held-out photos to show; pass --decoder")
        self.candidates = shards.part("test", ["image", "thumbnail"]).scattered_sample(_MOST_CANDIDATES)

    def __call__(self, embeddings: Tensor, seeds: Sequence[int]) -> Iterator[Image.Image]:
        rows = nearest(embeddings.cpu(), to_tensor(self.candidates["image"], torch.device("cpu")))
        return map(from_thumbnail, self.candidates["thumbnail"][rows.numpy()])  # type: ignore[arg-type]


Pictures = DecodedPictures | NearestPictures


def picture_source(spec: DecoderSpec, shards: ShardSet, device: torch.device) -> Pictures:
    clip, dim = shards.manifest.clip, shards.manifest.dims["image"]
    return DecodedPictures(spec, clip, dim, device) if spec.name else NearestPictures(shards)


def picture_paths(folder: Path, captions: Sequence[str], label: str, first: int = 0) -> list[Path]:
    """File names that say what they show, and in which a caption cannot name another folder."""
    slugs = (re.sub(r"\W+", "-", caption.lower()).strip("-")[:48] for caption in captions)
    return [folder / f"{number:03d}-{label}-{slug}.png" for number, slug in enumerate(slugs, start=first)]
