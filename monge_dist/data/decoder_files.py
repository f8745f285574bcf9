"""What a frozen decoder was made for, from its configuration alone."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from monge_dist.config.clip import DEFAULT_CLIP, ClipId
from monge_dist.config.errors import MongeError
from monge_dist.config.paths import expand_builtin
from monge_dist.config.specs import DecoderSpec

UNCLIP, KANDINSKY_2_1, KANDINSKY_2_2, SMALL = (
    "StableUnCLIPImg2ImgPipeline",
    "KandinskyPipeline",
    "KandinskyV22Pipeline",
    "SmallDecoder",
)
_WIDTH_KEYS = {
    UNCLIP: ("image_normalizer", "embedding_dim"),
    KANDINSKY_2_1: ("unet", "cross_attention_dim"),
    KANDINSKY_2_2: ("unet", "encoder_hid_dim"),
}
# The pipelines do not name their CLIP model, but among the published ones the width tells.
_PUBLISHED_CLIPS = {
    768: ClipId(name=DEFAULT_CLIP, pretrained="openai"),
    1024: ClipId(name="ViT-H-14", pretrained="laion2b_s32b_b79k"),
    1280: ClipId(name="ViT-bigG-14", pretrained="laion2b_s39b_b160k"),
}
_LIBRARIES = (None, "diffusers", "transformers", "kandinsky", "stable_diffusion")


@dataclass(frozen=True)
class DecoderFiles:
    path: str  # a folder, or a name on the Hugging Face hub
    family: str
    width: int
    clip: ClipId | None

    @staticmethod
    def find(spec: DecoderSpec, clip: ClipId | None, width: int) -> "DecoderFiles":
        """Refuses a decoder that was made for other embeddings than these."""
        name = spec.name or ""
        try:
            files = _describe(expand_builtin(name))
        except (OSError, ValueError, KeyError) as error:
            raise MongeError(f"cannot open the decoder {name}: {str(error).splitlines()[0]}") from error
        if files.width != width:
            raise MongeError(
                f"the decoder {name} takes embeddings of width {files.width}, and the images' have {width}"
            )
        if clip and files.clip and clip != files.clip and not spec.same_clip:
            raise MongeError(
                f"the decoder {name} was made for the CLIP model {files.clip}, and the embeddings are from {clip}; "
                "if that is the same model by another name, set decoder.same_clip=true"
            )
        return DecoderFiles(files.path, files.family, width, clip or files.clip)


def _describe(path: str) -> DecoderFiles:
    if (Path(path) / "config.json").is_file() and not (Path(path) / "model_index.json").exists():
        config = _read(path, "config.json")
        clip = ClipId(name=config["clip_name"], pretrained=config["clip_pretrained"])
        return DecoderFiles(path, SMALL, config["embedding_width"], clip)
    index = _read(path, "model_index.json")
    if (family := index["_class_name"]) not in list(_WIDTH_KEYS):
        raise MongeError(f"{path} is a {family}; a decoder is one of {', '.join(_WIDTH_KEYS)}")
    libraries = [part[0] for part in index.values() if isinstance(part, list)]
    if any(library not in _LIBRARIES for library in libraries) or any(Path(path).glob("*/*.py")):
        raise MongeError(f"the decoder {path} brings code of its own, which is never run")
    part, key = _WIDTH_KEYS[family]
    width = _read(path, f"{part}/config.json")[key]
    return DecoderFiles(path, family, width, _PUBLISHED_CLIPS.get(width))


def _read(path: str, file: str) -> dict[str, Any]:
    if Path(path).is_absolute() or Path(path).is_dir():
        return json.loads((Path(path) / file).read_text())
    from huggingface_hub import hf_hub_download

    return json.loads(Path(hf_hub_download(path, file)).read_text())
