"""A frozen open_clip model."""

import os
from collections.abc import Sequence

import numpy as np
import open_clip
import torch
from open_clip.transformer import ResidualAttentionBlock
from PIL import Image
from torch import Tensor
from torch.nn import functional

from monge_dist.config.choices import as_listed, choose
from monge_dist.config.clip import ClipId, names_file
from monge_dist.config.errors import MongeError, suggestion
from monge_dist.core.hardware import default_device, has_bf16
from monge_dist.core.layout import Layout
from monge_dist.core.model_code import loading_safely
from monge_dist.core.ragged import Ragged, Rows, concatenate
from monge_dist.nn.attention import sequence_places, visible_places

_SCHEMES = ("hf-hub", "local-dir")
_TOKENS_PER_CALL = {"cpu": 2048, "cuda": 65536}
_IMAGES_PER_CALL = {"cpu": 16, "cuda": 256}  # on a CPU, few enough for the activations to stay in its cache
_MOST_CHARACTERS = 4096  # more than any context holds; the tokenizer is slow on a whole page


def identify_clip(name: str, pretrained: str | None) -> ClipId:
    """Check the names without loading anything, and spell one model one way."""
    scheme, colon, place = name.partition(":")
    if colon and (scheme := as_listed(scheme, _SCHEMES)) in _SCHEMES:
        return ClipId(name=f"{scheme}:{place}")
    name = choose(name.replace("/", "-"), open_clip.list_models(), "open_clip model")
    tags = open_clip.list_pretrained_tags_by_model(name)
    if pretrained and not (names_file(pretrained) or os.path.isfile(pretrained)):
        pretrained = as_listed(pretrained, tags)
        if pretrained not in tags:
            raise MongeError(f"{pretrained} is neither a file nor weights of {name}; {suggestion(pretrained, tags)}")
    if not pretrained:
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


def embedding_dim(clip: ClipId) -> int:
    with loading_safely(f"the CLIP model {clip}"):
        return open_clip.get_model_config(clip.name)["embed_dim"]


def token_dim(clip: ClipId) -> int:
    with loading_safely(f"the CLIP model {clip}"):
        width = open_clip.get_model_config(clip.name)["text_cfg"].get("width")
    if width:
        return width
    tokens = ClipEncoder(clip).encode_captions([""])["tokens"]
    assert isinstance(tokens, Ragged)
    return tokens.values.shape[1]


class ClipEncoder:
    def __init__(self, clip: ClipId, device: torch.device | None = None) -> None:
        self.device = device or default_device()
        with loading_safely(f"the CLIP model {clip}"):
            self.model, self.transform = open_clip.create_model_from_pretrained(
                clip.name, clip.pretrained, device=self.device
            )
            self.tokenizer = open_clip.get_tokenizer(clip.name)
        self.model.eval().requires_grad_(False)
        self.temperature = float(f"{self.model.logit_scale.neg().exp().item():.3g}")
        blank = self.tokenizer([""])[0]
        self.context, self.padding = len(blank), int(blank[-1])
        # fp16 is what the shards store, and what CLIP was trained in.
        self.narrow_type = torch.float16 if self.device.type == "cuda" else torch.bfloat16
        self.is_narrow = self.device.type == "cuda" or has_bf16(self.device)
        # In a causal tower that pools at the end token, what follows that token changes nothing.
        self.is_causal = (
            isinstance(self.model, open_clip.CLIP)
            and self.model.attn_mask is not None
            and self.model.text_pool_type == "argmax"
            and all(type(block) is ResidualAttentionBlock for block in self.model.transformer.resblocks)
        )

    def prepare_image(self, image: Image.Image) -> Tensor:
        return self.transform(image)

    @torch.inference_mode()
    def encode_images(self, prepared: Sequence[Tensor]) -> np.ndarray:
        pieces = torch.stack(list(prepared)).to(self.device).split(_IMAGES_PER_CALL[self.device.type])
        with self._autocast():
            return _stored(torch.cat(list(map(self.model.encode_image, pieces))))

    def tokenize(self, captions: Sequence[str]) -> tuple[Ragged, int]:
        ids = self.tokenizer([caption[:_MOST_CHARACTERS] for caption in captions]).numpy()
        if self.is_causal:  # id 0 pads, but it also occurs inside captions
            lengths = ids.argmax(axis=1) + 1
        else:
            lengths = ((ids != self.padding) * np.arange(1, ids.shape[1] + 1)).max(axis=1).clip(min=1)
        real = ids[np.arange(ids.shape[1]) < lengths[:, None]].astype(np.int32)
        return Ragged(real[:, None], lengths), int((lengths == ids.shape[1]).sum())

    def encode_captions(self, captions: Sequence[str]) -> Rows:
        return self.encode_ids(self.tokenize(captions)[0])

    def encode_ids(self, ids: Ragged) -> Rows:
        work = ids.lengths if self.is_causal else np.full(len(ids), self.context)
        calls = np.cumsum(work) // _TOKENS_PER_CALL[self.device.type]
        return concatenate([self._encode_at_once(ids[np.flatnonzero(calls == call)]) for call in np.unique(calls)])

    def _encode_at_once(self, ids: Ragged) -> Rows:
        layout = Layout.of(ids.lengths)
        grid = np.zeros(layout.starts.shape, np.int32)
        grid.flat[layout.places] = ids.values[:, 0]
        tokens, pooled = self.run_text_tower(
            *(torch.from_numpy(array).to(self.device) for array in (grid, layout.starts, layout.lasts))
        )
        encodings = _stored(tokens.flatten(0, 1))[layout.places]
        return {"text": _stored(pooled), "tokens": Ragged(encodings, ids.lengths)}

    def run_text_tower(self, ids: Tensor, starts: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
        """For a grid of ids, whose captions have their end tokens at `ends`: a grid of encodings, and the pooled ones.

        Both are in fp16, as shards hold them.
        """
        with torch.no_grad(), self._autocast():
            tokens, pooled = (self._run_packed if self.is_causal else self._run_padded)(ids, starts, ends)
        return tokens.half(), pooled.half()

    def _run_packed(self, ids: Tensor, starts: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
        """By hand, because open_clip's own entry points insist on the full context length."""
        model, visible = self.model, visible_places(starts)[:, None]
        steps = (torch.arange(starts.shape[1], device=starts.device) - starts).clamp(max=self.context - 1)
        hidden = model.token_embedding(ids) + model.positional_embedding[steps]
        for block in model.transformer.resblocks:
            projected = functional.linear(block.ln_1(hidden), block.attn.in_proj_weight, block.attn.in_proj_bias)
            query, key, value = projected.unflatten(2, (3, block.attn.num_heads, -1)).permute(2, 0, 3, 1, 4)
            attended = functional.scaled_dot_product_attention(query, key, value, visible)
            hidden = hidden + block.ls_1(block.attn.out_proj(attended.transpose(1, 2).flatten(2)))
            hidden = hidden + block.ls_2(block.mlp(block.ln_2(hidden)))
        tokens = model.ln_final(hidden)
        pooled, projection = tokens.flatten(0, 1)[ends], model.text_projection
        if projection is not None:
            pooled = projection(pooled) if callable(projection) else pooled @ projection
        return tokens, pooled

    def _run_padded(self, ids: Tensor, starts: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
        places, is_own = sequence_places(starts, ends, self.context)
        output = self.model.forward_intermediates(
            text=ids.flatten()[places].long().where(is_own, self.padding),
            text_indices=1,
            normalize=False,
            normalize_intermediates=True,
        )
        padded = output["text_intermediates"][0][:, : self.context].where(is_own[..., None], 0).flatten(0, 1)
        tokens = padded.new_zeros(ids.numel(), padded.shape[1]).index_add(0, places.flatten(), padded)
        return tokens.unflatten(0, ids.shape), output["text_features"]

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.narrow_type, enabled=self.is_narrow)


def _stored(values: Tensor) -> np.ndarray:
    return values.half().cpu().numpy()
