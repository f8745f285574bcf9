"""What a frozen decoder was made for, from its configuration alone, and where its weights are."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from monge_dist.config.clip import DEFAULT_CLIP, ClipId
from monge_dist.config.errors import MongeError, describe
from monge_dist.config.paths import expand_builtin
from monge_dist.config.specs import DecoderSpec
from monge_dist.pretrained.hub import cached_file, is_on_hub, reach_hub
from monge_dist.pretrained.weights import DOWNLOAD_HINT, Weights, safetensors_in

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
# The pipelines do not name their CLIP model, but among the published ones the dimension tells.
_PUBLISHED_CLIPS = {
    768: ClipId(name=DEFAULT_CLIP, pretrained="openai"),
    1024: ClipId(name="ViT-H-14", pretrained="laion2b_s32b_b79k"),
    1280: ClipId(name="ViT-bigG-14", pretrained="laion2b_s39b_b160k"),
}
# diffusers imports whichever library and class a pipeline's index names, and some classes load further code.
_COMPONENTS = re.compile(
    r"diffusers (\w+Scheduler|AutoencoderKL|AutoencoderTiny|UNet2DConditionModel|VQModel)"
    r"|transformers (CLIP\w+|XLMRobertaTokenizer(Fast)?)"
    r"|(diffusers|kandinsky) MultilingualCLIP"
    r"|(diffusers|stable_diffusion) StableUnCLIPImageNormalizer"
    r"|None None"
)
_WITHOUT_WEIGHTS = ("scheduler", "tokenizer", "feature_extractor")
_WITHDRAWN = "stabilityai/stable-diffusion-2-1-unclip"


@dataclass(frozen=True)
class DecoderFiles:
    path: str  # a folder, or a name on the Hugging Face hub
    family: str
    dim: int
    clip: ClipId | None

    @staticmethod
    def find(spec: DecoderSpec, clip: ClipId | None, dim: int | None) -> "DecoderFiles":
        """Refuses a decoder that was made for other embeddings than these, as far as they are known."""
        name = spec.name or ""
        try:
            files = _describe(expand_builtin(name))
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise MongeError(f"cannot open the decoder {name}: {describe(error)}{_advice(name)}") from error
        if dim and files.dim != dim:
            raise MongeError(
                f"the decoder {name} takes embeddings of dimension {files.dim}, and the images' have {dim}"
            )
        if clip and files.clip and clip != files.clip and not spec.same_clip:
            raise MongeError(
                f"the decoder {name} was made for the CLIP model {files.clip}, and the embeddings are from {clip}; "
                "if that is the same model by another name, set decoder.same_clip=true"
            )
        return DecoderFiles(files.path, files.family, files.dim, clip or files.clip)

    @property
    def runs_clip(self) -> bool:
        """Kandinsky guides away from the embedding of a blank image."""
        return self.family in (KANDINSKY_2_1, KANDINSKY_2_2)

    @property
    def weights(self) -> Weights:
        return Weights(f"the decoder {self.path}", self._files, self._fetch if is_on_hub(self.path) else None)

    def _files(self) -> Iterator[Path]:
        if self.family == SMALL:
            yield from safetensors_in(Path(self.path))
            return
        index = cached_file(self.path, "model_index.json")
        for name, part in json.loads(index.read_text()).items():
            if isinstance(part, list) and part[0]:
                if not any((folder := index.parent / name).glob("*")):
                    raise FileNotFoundError(f"{folder} is missing or empty")
                if not any(kind in name for kind in _WITHOUT_WEIGHTS):
                    yield from (folder / "config.json", *safetensors_in(folder))

    def _fetch(self) -> None:
        from diffusers import DiffusionPipeline

        DiffusionPipeline.download(self.path, use_safetensors=True)


def _advice(name: str) -> str:
    if name.startswith(_WITHDRAWN) and not Path(name).exists():
        return f"; Stability AI has withdrawn it, and there is a copy at sd2-community/{name.partition('/')[2]}"
    return f"; {DOWNLOAD_HINT}" if is_on_hub(expand_builtin(name)) and not reach_hub() else ""


def _describe(path: str) -> DecoderFiles:
    if (Path(path) / "config.json").is_file() and not (Path(path) / "model_index.json").exists():
        config = _read(path, "config.json")
        clip = ClipId(name=config["clip_name"], pretrained=config["clip_pretrained"])
        return DecoderFiles(path, SMALL, config["embedding_width"], clip)
    index = _read(path, "model_index.json")
    if (family := index["_class_name"]) not in list(_WIDTH_KEYS):
        raise MongeError(f"{path} is a {family}; a decoder is one of {', '.join(_WIDTH_KEYS)}")
    parts = [part for name, part in index.items() if not name.startswith("_")]
    if not all(map(_is_known, parts)) or any(Path(path).glob("*/*.py")):
        raise MongeError(f"the decoder {path} brings or names code of its own, which is never run")
    part, key = _WIDTH_KEYS[family]
    dim = _read(path, f"{part}/config.json")[key]
    return DecoderFiles(path, family, dim, _PUBLISHED_CLIPS.get(dim))


def _is_known(part: object) -> bool:
    """Of an entry in a pipeline's index: a flag, or a library and one of its classes."""
    if isinstance(part, list):
        return len(part) == 2 and bool(_COMPONENTS.fullmatch(f"{part[0]} {part[1]}")) and "None" not in part
    return part is None or isinstance(part, bool)


def _read(path: str, file: str) -> dict[str, Any]:
    if is_on_hub(path) and reach_hub():
        from huggingface_hub import hf_hub_download

        return json.loads(Path(hf_hub_download(path, file)).read_text())
    return json.loads(cached_file(path, file).read_text())
