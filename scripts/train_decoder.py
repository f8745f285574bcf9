"""Train a small diffusion decoder on photos and their CLIP image embeddings."""

import argparse
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from pytorch_optimizer import SOAP
from torch.nn import functional
from tqdm import trange

from monge_dist.config.clip import ClipId
from monge_dist.config.errors import errors_as_messages
from monge_dist.core.ragged import concatenate
from monge_dist.data.photos import decode_photo
from monge_dist.data.shard_reader import ShardSet
from monge_dist.data.sources.discovery import find_units
from monge_dist.data.sources.samples import Reading
from monge_dist.nn.small_decoder import SmallDecoder

SIDE = 48
CHANNELS = (48, 64)
BATCH = 32
EMBEDDING_NOISE = 0.5  # a map's output is near the real embeddings, not on them


def train_decoder(photos: Sequence[Image.Image], embeddings: np.ndarray, clip: ClipId, steps: int, out: Path) -> None:
    torch.manual_seed(0)
    resized = np.stack([photo.resize((SIDE, SIDE), Image.Resampling.LANCZOS) for photo in photos])
    pixels = torch.from_numpy(resized).permute(0, 3, 1, 2) / 127.5 - 1
    conditions = torch.from_numpy(embeddings).float()
    decoder = SmallDecoder(clip.name, clip.pretrained, conditions.shape[1], SIDE, CHANNELS)
    decoder.embedding_mean.copy_(conditions.mean(dim=0))
    decoder.embedding_spread.copy_(conditions.var(dim=0).mean().sqrt())

    optimizer = SOAP(decoder.parameters(), lr=4e-3, weight_decay=0, precondition_frequency=20)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, steps, pct_start=0.03, cycle_momentum=False)
    levels = decoder.scheduler.config.num_train_timesteps
    for _ in (progress := trange(steps, desc="decoder", mininterval=10)):
        rows = torch.randint(len(pixels), (BATCH,))
        # The layout is decided at high noise, so those steps get most of the training.
        timesteps = (torch.rand(BATCH).sqrt() * levels).long().clamp(max=levels - 1)
        noisy = decoder.scheduler.add_noise(pixels[rows], torch.randn_like(pixels[rows]), timesteps)
        jitter = EMBEDDING_NOISE * decoder.embedding_spread * torch.randn_like(conditions[rows])
        loss = functional.mse_loss(decoder(noisy, timesteps, conditions[rows] + jitter), pixels[rows])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        progress.set_postfix(loss=f"{loss.item():.4f}", refresh=False)
    decoder.half().save_pretrained(out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shards", help="a set built from photos; the decoder learns from its training images alone")
    parser.add_argument("inputs", nargs="+", help="the INPUT that it was built from")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=3000)
    options = parser.parse_args()
    shards = ShardSet(options.shards)
    images = concatenate(list(shards.part("image", ["key", "image"]).blocks()))
    rows, photos = {key: row for row, key in enumerate(images["key"])}, {}
    for chunk in (chunk for unit in find_units(options.inputs, Reading()) for chunk in unit.chunks(Counter())):
        for key, content in zip(chunk["key"], chunk.get("photo", ()), strict=False):
            if key in rows:
                photos[rows[key]] = ImageOps.pad(decode_photo(content), (SIDE, SIDE), Image.Resampling.LANCZOS, "white")
    train_decoder(
        list(photos.values()), images["image"][list(photos)], shards.manifest.clip, options.steps, options.out
    )


if __name__ == "__main__":
    with errors_as_messages():
        main()
