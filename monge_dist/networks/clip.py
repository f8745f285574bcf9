"""A frozen open_clip model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import open_clip
import torch
from open_clip.transformer import ResidualAttentionBlock
from PIL import Image
from torch import Tensor
from torch.nn import functional

from monge_dist.config.clip import ClipId
from monge_dist.config.errors import MongeError, suggestion
from monge_dist.core.hardware import default_device, has_bf16, on_device
from monge_dist.core.ragged import Ragged, Rows, segment_indices
from monge_dist.networks.attention import PackedSequences

_TOKENS_PER_CALL = {"cpu": 2048, "cuda": 65536}
_IMAGES_PER_CALL = {"cpu": 16, "cuda": 256}  # on a CPU, few enough for the activations to stay in its cache
_MOST_CHARACTERS = 4096  # more than any context holds; the tokenizer is slow on a whole page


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


def token_width(clip: ClipId) -> int:
    with _loading(clip):
        width = open_clip.get_model_config(clip.name)["text_cfg"].get("width")
    return width or ClipEncoder(clip).run_text_tower(Ragged(np.ones((1, 1), np.int32), np.ones(1, int)))[0].shape[1]


@contextmanager
def _loading(clip: ClipId) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, OSError, ValueError, ImportError) as error:
        raise MongeError(f"cannot load the CLIP model {clip}: {error}") from error


class ClipEncoder:
    def __init__(self, clip: ClipId, device: torch.device | None = None) -> None:
        self.device = device or default_device()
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
            lengths = ((ids != int(self._blank()[-1])) * np.arange(1, ids.shape[1] + 1)).max(axis=1).clip(min=1)
        real = ids[np.arange(ids.shape[1]) < lengths[:, None]].astype(np.int32)
        return Ragged(real[:, None], lengths), int((lengths == ids.shape[1]).sum())

    def encode_captions(self, captions: Sequence[str]) -> Rows:
        return self.encode_ids(self.tokenize(captions)[0])

    def encode_ids(self, ids: Ragged) -> Rows:
        tokens, pooled = self.run_text_tower(ids)
        return {"text": _stored(pooled), "tokens": Ragged(_stored(tokens), ids.lengths)}

    @torch.no_grad()
    def run_text_tower(self, ids: Ragged) -> tuple[Tensor, Tensor]:
        """The token encodings, end to end, and the pooled embeddings. Both are in fp16, as shards hold them."""
        order = np.argsort(ids.lengths, kind="stable")
        ascending, run = ids[order], self._run_packed if self.is_causal else self._run_padded
        work = ascending.lengths if self.is_causal else np.full(len(ids), len(self._blank()))
        calls = np.cumsum(work) // _TOKENS_PER_CALL[self.device.type]
        with self._autocast():
            found = [run(ascending[np.flatnonzero(calls == call)]) for call in np.unique(calls)]
        tokens, pooled = (torch.cat(pieces).half() for pieces in zip(*found, strict=True))
        back = np.argsort(order)
        positions = segment_indices(ascending.starts[back], ids.lengths)
        return tokens[on_device(positions, self.device)], pooled[on_device(back, self.device)]

    def _run_packed(self, ids: Ragged) -> tuple[Tensor, Tensor]:
        """By hand, because open_clip's own entry points insist on the full context length."""
        model, sequences = self.model, PackedSequences(ids.lengths, self.device)
        steps = on_device(segment_indices(np.zeros_like(ids.lengths), ids.lengths), self.device)
        hidden = model.token_embedding(on_device(ids.values[:, 0], self.device)) + model.positional_embedding[steps]
        for block in model.transformer.resblocks:
            projected = functional.linear(block.ln_1(hidden), block.attn.in_proj_weight, block.attn.in_proj_bias)
            query, key, value = projected.unflatten(1, (3, block.attn.num_heads, -1)).unbind(1)
            hidden = hidden + block.ls_1(block.attn.out_proj(sequences.attend(query, key, value).flatten(1)))
            hidden = hidden + block.ls_2(block.mlp(block.ln_2(hidden)))
        tokens = model.ln_final(hidden)
        pooled, projection = tokens[sequences.last_positions], model.text_projection
        if projection is not None:
            pooled = projection(pooled) if callable(projection) else pooled @ projection
        return tokens, pooled

    def _run_padded(self, ids: Ragged) -> tuple[Tensor, Tensor]:
        blank = self._blank()
        real = torch.arange(len(blank)) < torch.from_numpy(ids.lengths)[:, None]
        padded = blank[-1].expand(real.shape).masked_scatter(real, torch.from_numpy(ids.values).long())
        output = self.model.forward_intermediates(
            text=padded.to(self.device), text_indices=1, normalize=False, normalize_intermediates=True
        )
        return output["text_intermediates"][0][:, : len(blank)][real.to(self.device)], output["text_features"]

    def _blank(self) -> Tensor:
        return self.tokenizer([""])[0]

    def _autocast(self) -> torch.autocast:
        # fp16 is what the shards store, and what CLIP was trained in.
        if self.device.type == "cuda":
            return torch.autocast("cuda", torch.float16)
        return torch.autocast("cpu", torch.bfloat16, enabled=has_bf16(self.device))


def _stored(values: Tensor) -> np.ndarray:
    return values.half().cpu().numpy()
