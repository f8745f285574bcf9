"""From a decoder's name to the decoder."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

from monge_dist.config.clip import ClipId
from monge_dist.config.errors import MongeError
from monge_dist.config.paths import expand_builtin

if TYPE_CHECKING:
    from monge_dist.core.decoder import Decoder


def check_decoder(name: str, clip: ClipId | None, width: int) -> None:
    """Refuse a decoder that was made for other embeddings, from its configuration alone."""
    try:
        config = json.loads((Path(expand_builtin(name)) / "config.json").read_text())
        wanted = ClipId(name=config["clip_name"], pretrained=config["clip_pretrained"])
        wanted_width = config["embedding_width"]
    except (OSError, ValueError, KeyError) as error:
        raise MongeError(f"{name} is not a decoder's folder: {error}") from error
    if wanted_width != width:
        raise MongeError(f"the decoder {name} takes embeddings of width {wanted_width}, and the images' have {width}")
    if clip not in (None, wanted):
        raise MongeError(f"the decoder {name} was made for the CLIP model {wanted}, and the embeddings are from {clip}")


def load_decoder(name: str, clip: ClipId | None, width: int) -> "Decoder":
    check_decoder(name, clip, width)
    from monge_dist.core.hardware import default_device
    from monge_dist.networks.small_decoder import SmallDecoder

    decoder = SmallDecoder.from_pretrained(expand_builtin(name), use_safetensors=True)
    return decoder.to(default_device()).requires_grad_(False)
