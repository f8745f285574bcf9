"""The files of the networks behind the image metrics."""

import os
from functools import partial
from pathlib import Path

from monge_dist.pretrained.hub import cached_file, is_on_hub
from monge_dist.pretrained.weights import Weights, safetensors_in

# torch-fidelity's. Spelled here, as is torch's cache, because importing either takes seconds.
INCEPTION_URL = (
    "https://github.com/toshas/torch-fidelity/releases/download/v0.2.0/weights-inception-2015-12-05-6726825d.pth"
)


def inception_file(given: str | None) -> Path:
    home = os.environ.get("TORCH_HOME") or Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "torch")
    return Path(given) if given else Path(home, "hub", "checkpoints", INCEPTION_URL.rpartition("/")[2]).expanduser()


def inception_weights(given: str | None) -> Weights:
    file = inception_file(given)
    return Weights("Inception", lambda: [file], None if given else partial(_fetch_inception, file), on_hub=False)


def _fetch_inception(file: Path) -> None:
    import torch

    file.parent.mkdir(parents=True, exist_ok=True)
    torch.hub.download_url_to_file(INCEPTION_URL, str(file), hash_prefix=file.stem.rpartition("-")[2])


def dinov2_weights(name: str) -> Weights:
    def files() -> list[Path]:
        config = cached_file(name, "config.json")
        return [config, config.with_name("preprocessor_config.json"), *safetensors_in(config.parent)]

    def fetch() -> None:
        from huggingface_hub import snapshot_download

        snapshot_download(name, allow_patterns=["*.json", "*.safetensors"])

    return Weights(f"DINOv2 ({name})", files, fetch if is_on_hub(name) else None)
