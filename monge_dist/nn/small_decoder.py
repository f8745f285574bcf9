"""A diffusion decoder small enough to train on a CPU. `scripts/train_decoder.py` trains one."""

from collections.abc import Sequence

import torch
from diffusers import ConfigMixin, DDIMScheduler, ModelMixin, UNet2DModel
from diffusers.configuration_utils import register_to_config
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

_PATCH = 4  # the U-Net works on patches of this side, which saves most of its arithmetic
_CONDITION_WIDTH = 128


class SmallDecoder(ModelMixin, ConfigMixin):
    """Predicts the clean picture from a noisy one and a raw CLIP image embedding."""

    embedding_mean: Tensor
    embedding_spread: Tensor
    sampling_steps = 8

    @register_to_config
    def __init__(
        self, clip_name: str, clip_pretrained: str | None, embedding_width: int, side: int, channels: Sequence[int]
    ) -> None:
        super().__init__()
        self.register_buffer("embedding_mean", torch.zeros(embedding_width))
        self.register_buffer("embedding_spread", torch.ones(()))
        self.condition = nn.Linear(embedding_width, _CONDITION_WIDTH)
        self.unet = UNet2DModel(
            sample_size=side // _PATCH,
            in_channels=3 * _PATCH**2 + 2,
            out_channels=3 * _PATCH**2,
            block_out_channels=tuple(channels),
            down_block_types=("DownBlock2D",) * len(channels),
            up_block_types=("UpBlock2D",) * len(channels),
            layers_per_block=1,
            norm_num_groups=8,
            attention_head_dim=32,
            time_embedding_dim=_CONDITION_WIDTH,
            class_embed_type="identity",
            resnet_time_scale_shift="scale_shift",
        )
        self.scheduler = DDIMScheduler(
            beta_schedule="squaredcos_cap_v2", prediction_type="sample", timestep_spacing="trailing"
        )

    @property
    def norm(self) -> float:
        return float((self.embedding_mean.square() + self.embedding_spread.square()).sum().sqrt())

    def forward(self, noisy: Tensor, timesteps: Tensor, embeddings: Tensor) -> Tensor:
        condition = self.condition((embeddings - self.embedding_mean) / self.embedding_spread)
        patches = functional.pixel_unshuffle(noisy, _PATCH)
        axis = torch.linspace(-2, 2, patches.shape[-1], device=noisy.device)
        positions = torch.stack(torch.meshgrid(axis, axis, indexing="ij")).expand(len(noisy), -1, -1, -1)
        clean = self.unet(torch.cat([patches, positions], dim=1), timesteps, class_labels=condition).sample
        return functional.pixel_shuffle(clean, _PATCH)

    @torch.inference_mode()
    def decode(self, embeddings: Tensor, seeds: Sequence[int]) -> list[Image.Image]:
        shape = (3, self.config.side, self.config.side)
        pixels = torch.stack([torch.randn(shape, generator=torch.Generator().manual_seed(seed)) for seed in seeds])
        pixels, embeddings = pixels.to(self.device), embeddings.to(self.device, torch.float32)
        self.scheduler.set_timesteps(self.sampling_steps)
        for timestep in self.scheduler.timesteps:
            result = self.scheduler.step(self(pixels, timestep, embeddings), timestep, pixels)
            pixels = result.prev_sample
        levels = ((result.pred_original_sample + 1) * 127.5).round().byte()
        return [Image.fromarray(picture) for picture in levels.permute(0, 2, 3, 1).cpu().numpy()]
