"""Shards from tars of captioned photos."""

from array import array
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from tqdm import tqdm

from monge_dist.config.errors import MongeError
from monge_dist.core.encoder import Encoder
from monge_dist.core.ragged import Rows
from monge_dist.data.manifest import PART_NAMES, PartName
from monge_dist.data.photo_tars import Sample, decode_photo, read_samples
from monge_dist.data.shard_writer import ShardSetWriter
from monge_dist.data.split import IMAGE, TEXT, caption_hash, content_hash, split_rows
from monge_dist.data.storage import Location
from monge_dist.data.thumbnails import to_thumbnail

_CHUNK_ROWS: dict[PartName, int] = {"text": 1024, "image": 64, "test": 64}
_LEFT_OUT = -1


@dataclass(frozen=True)
class PhotoPlan:
    tars: Sequence[Location]
    parts: np.ndarray  # of each sample, in reading order
    skipped: Counter[str]


def plan_photos(tars: Sequence[Location], held_out: int | None, seed: int) -> PhotoPlan:
    """Read the tars once without decoding, so that a cut tar is found before hours of encoding."""
    skipped: Counter[str] = Counter()
    hashes = array("q")  # 0 stands for a side that the sample lacks
    for sample in tqdm(read_samples(tars, skipped), "scanning", unit=" samples", disable=None, leave=False):
        hashes.append(caption_hash(sample.caption) if sample.caption else 0)
        hashes.append(content_hash(sample.image) if sample.image is not None else 0)
    if not hashes:
        raise MongeError(f"{tars[0]} holds no images (jpg, png, webp) or captions (txt)")
    captions, images = np.asarray(hashes).reshape(-1, 2).T
    paired = (captions != 0) & (images != 0)
    parts = np.where(captions != 0, TEXT, IMAGE).astype(np.int8)
    parts[paired] = split_rows(captions[paired], images[paired], held_out, seed)

    # A lone caption or photo serves its own side, unless that would undo the split.
    held = paired & (parts != TEXT) & (parts != IMAGE)
    repeats = ~paired & (np.isin(captions, captions[held]) | np.isin(images, images[paired & (parts != IMAGE)]))
    parts[repeats] = _LEFT_OUT
    skipped["lone caption or image that repeats one of another part"] += int(repeats.sum())
    return PhotoPlan(tars, parts, skipped)


def write_photos(plan: PhotoPlan, encoder: Encoder, writer: ShardSetWriter) -> None:
    skipped = plan.skipped.copy()
    waiting: dict[PartName, list[dict]] = {part: [] for part in PART_NAMES}
    samples = tqdm(read_samples(plan.tars, Counter()), "encoding", len(plan.parts), unit=" samples", disable=None)
    for sample, number in zip(samples, plan.parts, strict=True):
        if number == _LEFT_OUT:
            continue
        part = PART_NAMES[number]
        if (row := _prepare(sample, part, encoder)) is None:
            skipped["image cannot be decoded"] += 1
            continue
        waiting[part].append(row)
        if len(waiting[part]) == _CHUNK_ROWS[part]:
            writer.add(part, _encode(waiting[part], encoder))
            waiting[part].clear()
    for part, rows in waiting.items():
        if rows:
            writer.add(part, _encode(rows, encoder))
    writer.manifest.skipped = dict(+skipped)


def _prepare(sample: Sample, part: PartName, encoder: Encoder) -> dict | None:
    row: dict = {"key": sample.key}
    if part != "image":
        row["caption"] = sample.caption
    if part != "text":
        if (photo := decode_photo(sample.image or b"")) is None:
            return None
        row["image"] = encoder.prepare_image(photo)
        if part == "test":
            row["thumbnail"] = to_thumbnail(photo)
    return row


def _encode(prepared: list[dict], encoder: Encoder) -> Rows:
    columns = {name: [row[name] for row in prepared] for name in prepared[0]}
    rows: Rows = {name: np.array(values, dtype=object) for name, values in columns.items() if name != "image"}
    if "caption" in columns:
        rows |= encoder.encode_captions(columns["caption"])
    if "image" in columns:
        rows["image"] = encoder.encode_images(columns["image"])
    return rows
