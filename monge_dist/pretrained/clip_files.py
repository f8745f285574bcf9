"""The files of a CLIP model."""

import shlex
from functools import partial
from pathlib import Path

from monge_dist.config.clip import ClipId, names_file
from monge_dist.config.errors import MongeError
from monge_dist.core.model_code import no_model_code
from monge_dist.pretrained.hub import cache_alone
from monge_dist.pretrained.weights import NotDownloaded, Weights

_FOLDER, _HUB = "local-dir:", "hf-hub:"


def clip_weights(clip: ClipId) -> Weights:
    is_own = clip.name.startswith(_FOLDER) or names_file(clip.pretrained)
    return Weights(
        f"the CLIP model {clip}", partial(cache_alone()(_files), clip), None if is_own else partial(_files, clip)
    )


def require_clip(clip: ClipId, fetches: bool = True) -> None:
    weights = clip_weights(clip)
    try:
        weights.provide() if fetches else weights.check()
    except NotDownloaded as error:
        words = ["--clip", clip.name, *(["--pretrained", clip.pretrained] if clip.pretrained else [])]
        raise MongeError(f"{error}; where there is a network, run `monge-dist download {shlex.join(words)}`") from error


@no_model_code()
def _files(clip: ClipId) -> list[Path]:
    """Asks open_clip for all that it will load, which downloads what is missing."""
    import open_clip

    if (config := open_clip.get_model_config(clip.name)) is None:
        raise MongeError(f"open_clip has no model {clip.name}")
    if tower := config.get("text_cfg", {}).get("hf_model_name"):
        from transformers import AutoConfig

        AutoConfig.from_pretrained(tower, trust_remote_code=False)
    open_clip.get_tokenizer(clip.name)
    if clip.name.startswith(_FOLDER):
        folder = Path(clip.name.removeprefix(_FOLDER))
        if not (found := [file for kind in ("safetensors", "bin", "pth") for file in folder.glob(f"*.{kind}")]):
            raise FileNotFoundError(f"{folder} has no weights")
        return found
    if clip.name.startswith(_HUB):
        return [Path(open_clip.download_pretrained({"hf_hub": f"{clip.name.removeprefix(_HUB)}/"}))]
    source = open_clip.get_pretrained_cfg(clip.name, clip.pretrained or "")
    return [Path(open_clip.download_pretrained(source) if source else clip.pretrained or "")]
