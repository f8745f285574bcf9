"""Stable unCLIP and Kandinsky, through diffusers. They get no prompt, so a picture shows the embedding alone."""

from collections.abc import Sequence
from typing import Any

import diffusers
import torch
import transformers
from matplotlib.cbook import get_sample_data
from PIL import Image
from torch import Tensor

from monge_dist.config.clip import ClipId
from monge_dist.config.errors import MongeError
from monge_dist.config.specs import DecoderSpec
from monge_dist.core.model_code import loading_safely
from monge_dist.nn.clip import ClipEncoder


class PipelineDecoder:
    def __init__(self, path: str, family: str, clip: ClipId | None, spec: DecoderSpec, device: torch.device) -> None:
        for library in (diffusers, transformers):
            library.utils.logging.disable_progress_bar()
        self.dtype = torch.float16 if spec.half and device.type == "cuda" else torch.float32
        with loading_safely(f"the decoder {path}"):
            self.pipeline = getattr(diffusers, family).from_pretrained(path, dtype=self.dtype, use_safetensors=True)
        self.pipeline.to(device).set_progress_bar_config(disable=True)
        stated = {
            "num_inference_steps": spec.steps,
            "guidance_scale": spec.guidance,
            "height": spec.size,
            "width": spec.size,
        }
        self.options = {name: value for name, value in stated.items() if value is not None}
        self.takes_prompt = hasattr(self.pipeline, "text_encoder")
        self.negative: Tensor | None = None
        if normalizer := getattr(self.pipeline, "image_normalizer", None):
            self.norm = float(torch.cat([normalizer.mean, normalizer.std]).detach().float().norm())
        elif clip is None:
            raise MongeError(f"the decoder {path} needs the embeddings' CLIP model; build the shards with --clip")
        else:
            self.negative, self.norm = _blank_embedding_and_norm(ClipEncoder(clip, device))

    @torch.inference_mode()
    def decode(self, embeddings: Tensor, seeds: Sequence[int]) -> list[Image.Image]:
        embeddings = embeddings.to(self.pipeline.device, self.dtype)
        inputs: dict[str, Any] = {"generator": [torch.Generator().manual_seed(seed) for seed in seeds]}
        if self.takes_prompt:
            inputs["prompt"] = [""] * len(embeddings)
        if self.negative is not None:
            inputs["negative_image_embeds"] = self.negative.to(embeddings).expand_as(embeddings)
        return self.pipeline(image_embeds=embeddings, **inputs, **self.options).images


def _blank_embedding_and_norm(encoder: ClipEncoder) -> tuple[Tensor, float]:
    """Kandinsky guides away from the embedding of an all-zero input. It does not state its norm, so a photo tells."""
    with Image.open(str(get_sample_data("grace_hopper.jpg", asfileobj=False))) as sample:
        photo = encoder.prepare_image(sample)
    blank, real = torch.from_numpy(encoder.encode_images([torch.zeros_like(photo), photo])).float()
    return blank, float(real.norm())
