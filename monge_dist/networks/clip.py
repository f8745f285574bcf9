"""A frozen open_clip model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import open_clip
import torch
from PIL import Image
from torch import Tensor

from monge_dist.config.clip import ClipId
from monge_dist.config.errors import MongeError, suggestion
from monge_dist.core.hardware import default_device, has_bf16
from monge_dist.core.ragged import Ragged, Rows, concatenate, take

_TOKENS_PER_CALL = {"cpu": 2048, "cuda": 65536}


def identify_clip(name: str, pretrained: str | None) -> ClipId:
    """Check the names without loading anything, and spell one model one way."""
    if name.startswith(("hf-hub:", "local-dir:")):
        return ClipId(name=name)
    name = name.replace("/", "-")
    if name not in open_clip.list_models():
        raise MongeError(f"open_clip has no model {name}; {suggestion(name, open_clip.list_models())}")
    tags = open_clip.list_pretrained_tags_by_model(name)
    if pretrained is None:
        if "openai" not in tags:
            raise MongeError(f"{name} needs --pretrained: a weights file or one of {', '.join(tags) or 'no tags'}")
        pretrained = "openai"
    # open_clip only warns when weights trained with QuickGELU are run with another activation.
    if (
        open_clip.get_pretrained_cfg(name, pretrained).get("quick_gelu")
        and f"{name}-quickgelu" in open_clip.list_models()
    ):
        name += "-quickgelu"
    return ClipId(name=name, pretrained=pretrained)


def embedding_width(clip: ClipId) -> int:
    with _loading(clip):
        return open_clip.get_model_config(clip.name)["embed_dim"]


@contextmanager
def _loading(clip: ClipId) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, OSError, ValueError, ImportError) as error:
        raise MongeError(f"cannot load the CLIP model {clip}: {error}") from error


class ClipEncoder:
    def __init__(self, clip: ClipId) -> None:
        self.device = default_device()
        with _loading(clip):
            self.model, self.transform = open_clip.create_model_from_pretrained(
                clip.name, clip.pretrained, device=self.device
            )
            self.tokenizer = open_clip.get_tokenizer(clip.name)
        self.model.eval().requires_grad_(False)
        # In a causal tower that pools at the end token, what follows that token changes nothing.
        self.is_causal = (
            isinstance(self.model, open_clip.CLIP)
            and self.model.attn_mask is not None
            and self.model.text_pool_type == "argmax"
        )

    def prepare_image(self, image: Image.Image) -> Tensor:
        return self.transform(image)

    @torch.inference_mode()
    def encode_images(self, prepared: Sequence[Tensor]) -> np.ndarray:
        with self._autocast():
            return _stored(self.model.encode_image(torch.stack(list(prepared)).to(self.device)))

    @torch.inference_mode()
    def encode_captions(self, captions: Sequence[str]) -> Rows:
        ids = self.tokenizer(list(captions))
        lengths = self._lengths(ids)
        order = np.argsort(-lengths, kind="stable")
        encoded, start = [], 0
        while start < len(order):
            positions = int(lengths[order[start]]) if self.is_causal else ids.shape[1]
            rows = order[start : start + max(1, _TOKENS_PER_CALL[self.device.type] // positions)]
            with self._autocast():
                tokens, pooled = self._run_text_tower(ids[rows, :positions].to(self.device))
            real = np.arange(tokens.shape[1]) < lengths[rows, None]
            encoded.append({"text": _stored(pooled), "tokens": Ragged(_stored(tokens)[real], lengths[rows])})
            start += len(rows)
        return take(concatenate(encoded), np.argsort(order))  # type: ignore[arg-type]

    def _lengths(self, ids: Tensor) -> np.ndarray:
        if self.is_causal:  # id 0 pads, but it also occurs inside captions
            return ids.argmax(dim=1).numpy() + 1
        padding = self.tokenizer([""])[0, -1]
        return ((ids != padding) * torch.arange(1, ids.shape[1] + 1)).amax(dim=1).clamp(min=1).numpy()

    def _run_text_tower(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        model = self.model
        if not self.is_causal:
            output = model.forward_intermediates(
                text=ids, text_indices=1, normalize=False, normalize_intermediates=True
            )
            return output["text_intermediates"][0], output["text_features"]
        # By hand, because open_clip's own entry points insist on the full context length.
        positions = ids.shape[1]
        hidden = model.token_embedding(ids) + model.positional_embedding[:positions]
        tokens = model.ln_final(model.transformer(hidden, attn_mask=model.attn_mask[:positions, :positions]))
        pooled, projection = tokens[torch.arange(len(ids)), ids.argmax(dim=1)], model.text_projection
        if projection is not None:
            pooled = projection(pooled) if callable(projection) else pooled @ projection
        return tokens, pooled

    def _autocast(self) -> torch.autocast:
        # fp16 is what the shards store, and what CLIP was trained in.
        if self.device.type == "cuda":
            return torch.autocast("cuda", torch.float16)
        return torch.autocast("cpu", torch.bfloat16, enabled=has_bf16(self.device))


def _stored(values: Tensor) -> np.ndarray:
    return values.half().cpu().numpy()
