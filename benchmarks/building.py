"""`shards build` beside the bare CLIP model, on real photos and captions. It prints JSON."""

import io
import json
import tarfile
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from PIL import Image
from torch.nn import functional

from benchmarks.harness import data_parser
from monge_dist.config.build import BuildSpec
from monge_dist.core.ragged import concatenate
from monge_dist.data.shard_reader import ShardSet
from monge_dist.launch.build import plan_build

PHOTOS, CAPTIONS, BARE_CAPTIONS = 256, 1024, 128


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - started


@torch.inference_mode()
def measure(data: Path, folder: Path, clip: str) -> dict[str, float]:
    with tarfile.open(data / "products/00003.tar") as tar:
        photos = [tar.extractfile(member).read() for member in tar.getmembers() if member.name.endswith("jpg")][:PHOTOS]
    (folder / "photos").mkdir()
    for number, content in enumerate(photos):
        (folder / f"photos/{number:04d}.jpg").write_bytes(content)
    build = plan_build(BuildSpec(inputs=[str(folder / "photos")], clip=clip), str(folder / "shards"))
    encoder = build.converter.encoder  # loading the model is not counted
    pixels = torch.stack([encoder.transform(Image.open(io.BytesIO(content))) for content in photos]).to(encoder.device)
    bare: list[torch.Tensor] = []
    with encoder._autocast():
        encoder.model.encode_image(pixels[:64])
        bare_images = min(  # at the batch size that suits it best
            seconds(lambda: bare.extend(map(encoder.model.encode_image, pixels.split(64)))),
            seconds(lambda: list(map(encoder.model.encode_image, pixels.split(16)))),
        )
    our_images = seconds(lambda: (build.scan(), build.encode(), build.finish()))
    stored = torch.tensor(concatenate(list(ShardSet(str(folder / "shards")).part("image").blocks()))["image"])

    captions = np.random.default_rng(0).permutation(
        next((data / "captions").glob("cc3m*.txt")).read_text().splitlines()
    )
    our_text = seconds(lambda: encoder.encode_captions(captions[:CAPTIONS].tolist())) / CAPTIONS
    ids = encoder.tokenizer(captions[:BARE_CAPTIONS].tolist()).to(encoder.device)
    with encoder._autocast():
        bare_text = seconds(lambda: list(map(encoder.model.encode_text, ids.split(64)))) / BARE_CAPTIONS
    return {
        "images_per_second": round(PHOTOS / our_images, 1),
        "share_of_bare_speed": round(bare_images / our_images, 3),
        "least_cosine_with_open_clip": round(
            float(functional.cosine_similarity(stored.float(), torch.cat(bare).float().cpu()).min()), 6
        ),
        "captions_per_second": round(1 / our_text, 1),
        "vs_encode_text": round(bare_text / our_text, 2),
    }


def main() -> None:
    parser = data_parser(__doc__)
    parser.add_argument("--clip", default="ViT-B-32")
    options = parser.parse_args()
    with TemporaryDirectory() as folder:
        print(json.dumps(measure(options.data, Path(folder), options.clip)))


if __name__ == "__main__":
    main()
