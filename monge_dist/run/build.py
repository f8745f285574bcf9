"""`shards build`: from the user's files to a shard set."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from monge_dist.config.clip import DEFAULT_CLIP, ClipId
from monge_dist.config.errors import MongeError
from monge_dist.data.build_arrays import Side, split_pairs, write_arrays
from monge_dist.data.shard_writer import ShardSetWriter, check_destination
from monge_dist.data.storage import Location
from monge_dist.data.tables import open_table

if TYPE_CHECKING:
    from monge_dist.core.encoder import Encoder


@dataclass(frozen=True)
class BuildOptions:
    out: str
    clip: str | None = None
    pretrained: str | None = None
    held_out: int | None = None
    seed: int = 0
    overwrite: bool = False

    def destination(self) -> Location:
        folder = Location.of(self.out)
        check_destination(folder, self.overwrite)
        return folder

    def clip_id(self) -> ClipId:
        from monge_dist.networks.clip import identify_clip

        return identify_clip(self.clip or DEFAULT_CLIP, self.pretrained)


def build_from_photos(inputs: Sequence[str], options: BuildOptions) -> None:
    from monge_dist.data.build_photos import plan_photos, write_photos
    from monge_dist.data.photo_tars import find_tars

    options.destination()  # refused now, and checked again when the writing starts
    tars, clip = find_tars(inputs), options.clip_id()
    plan = plan_photos(tars, options.held_out, options.seed)
    encoder = _load_encoder(clip)
    with ShardSetWriter(options.destination(), clip) as writer:
        write_photos(plan, encoder, writer)


def build_from_arrays(text: str, is_captions: bool, image: str, unpaired: bool, options: BuildOptions) -> None:
    options.destination()
    image_table = open_table(image)
    images = Side.of_embeddings(image_table, "image")
    if is_captions:
        texts = Side.of_captions(Location.of(text))
    else:
        text_table = open_table(text)
        _require_width(image_table.width, images.origin, text_table.width, text_table.origin)
        texts = Side.of_embeddings(text_table, "text")
    parts = None if unpaired else split_pairs(texts, images, options.held_out, options.seed)

    clip = options.clip_id() if is_captions or options.clip or options.pretrained else None
    if clip is not None:
        from monge_dist.networks.clip import embedding_width

        _require_width(image_table.width, images.origin, embedding_width(clip), f"the CLIP model {clip} (see --clip)")
    encoder = _load_encoder(clip) if clip and is_captions else None
    with ShardSetWriter(options.destination(), clip) as writer:
        write_arrays(texts, images, parts, encoder, writer)


def _require_width(width: int, origin: str, other_width: int, other_origin: str) -> None:
    if width != other_width:
        raise MongeError(f"{origin} has width {width} and {other_origin} has width {other_width}; they must be equal")


def _load_encoder(clip: ClipId) -> "Encoder":
    from monge_dist.networks.clip import ClipEncoder

    return ClipEncoder(clip)
