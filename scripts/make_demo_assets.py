"""Make the demo's shards and decoder: `python -m scripts.make_demo_assets`. Downloads OpenAI's ViT-B/32."""

from itertools import product

import numpy as np
from PIL import Image

from monge_dist.config.paths import PACKAGE_FOLDER
from monge_dist.core.ragged import Rows
from monge_dist.data.photos import to_thumbnail
from monge_dist.data.shard_writer import writing_shard_set
from monge_dist.data.storage import Location
from monge_dist.metrics.shapes import COLOURS, SHAPES, draw
from monge_dist.nn.clip import ClipEncoder, identify_clip
from scripts.train_decoder import train_decoder

ASSETS = PACKAGE_FOLDER / "demo_assets"
PICTURES_PER_KIND = 40
DECODER_STEPS = 1500
TRAINING_PHRASINGS = (
    "{colour} {shape}",
    "a {colour} {shape}",
    "a {colour} {shape} on white",
    "a drawing of a {colour} {shape}",
    "a picture of a {colour} {shape}",
    "an icon of a {colour} {shape}",
    "a plain {colour} {shape}",
    "one {colour} {shape}",
    "a {shape} in {colour}",
    "a {shape} that is {colour}",
    "{colour} {shape} clip art",
    "a {colour} {shape} on a white background",
    "the {colour} {shape}",
    "a {shape}, coloured {colour}",
)
HELD_OUT_PHRASINGS = ("a simple illustration of a {colour} {shape}", "a single {shape} painted {colour}")
KINDS = list(product(COLOURS, SHAPES))


def random_picture(colour: str, shape: str, random: np.random.Generator) -> Image.Image:
    rgb = np.clip(COLOURS[colour] + random.integers(-15, 16, 3), 0, 255)
    x, y = random.uniform(0.47, 0.53, 2)
    return draw(shape, tuple(rgb.tolist()), 224, random.uniform(0.33, 0.41), (x, y))


def caption_rows(phrasings: tuple[str, ...], encoder: ClipEncoder) -> Rows:
    captions = [phrasing.format(colour=colour, shape=shape) for phrasing in phrasings for colour, shape in KINDS]
    return {"caption": np.array(captions, dtype=object), **encoder.encode_captions(captions)}


def embed(pictures: list[Image.Image], encoder: ClipEncoder) -> np.ndarray:
    chunks = (pictures[start : start + 60] for start in range(0, len(pictures), 60))
    return np.concatenate([encoder.encode_images([encoder.prepare_image(p) for p in chunk]) for chunk in chunks])


def main() -> None:
    random = np.random.default_rng(0)
    clip = identify_clip("ViT-B-32-quickgelu", "openai")
    encoder = ClipEncoder(clip)
    pictures = [random_picture(*kind, random) for _ in range(PICTURES_PER_KIND) for kind in KINDS]
    held_out = [random_picture(*kind, random) for _ in HELD_OUT_PHRASINGS for kind in KINDS]
    embeddings = embed(pictures, encoder)
    with writing_shard_set(Location.of(ASSETS / "shards"), clip) as writer:
        writer.add("text", caption_rows(TRAINING_PHRASINGS, encoder))
        writer.add("image", {"image": embeddings})
        thumbnails = np.array([to_thumbnail(picture) for picture in held_out], dtype=object)
        pairs = caption_rows(HELD_OUT_PHRASINGS, encoder) | {"image": embed(held_out, encoder), "thumbnail": thumbnails}
        writer.add("test", pairs)
    train_decoder(pictures, embeddings, clip, DECODER_STEPS, ASSETS / "decoder")


if __name__ == "__main__":
    main()
