"""Real diffusers pipeline classes with small, random weights, for embeddings of width 24."""

import diffusers
import torch
import transformers
from diffusers.pipelines.kandinsky.text_encoder import MCLIPConfig, MultilingualCLIP

WIDTH = 24
SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
UNET = {
    "block_out_channels": (32, 32),
    "layers_per_block": 1,
    "attention_head_dim": 4,
    "sample_size": 8,
    "norm_num_groups": 8,
}
KANDINSKY_UNET = UNET | {
    "out_channels": 8,
    "down_block_types": ("ResnetDownsampleBlock2D", "SimpleCrossAttnDownBlock2D"),
    "up_block_types": ("SimpleCrossAttnUpBlock2D", "ResnetUpsampleBlock2D"),
    "mid_block_type": "UNetMidBlock2DSimpleCrossAttn",
    "resnet_time_scale_shift": "scale_shift",
}


def movq():
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    return diffusers.VQModel(
        block_out_channels=[32, 32], latent_channels=4, vq_embed_dim=4, norm_type="spatial", **blocks
    )


def stable_unclip():
    normalizer = diffusers.StableUnCLIPImageNormalizer(WIDTH)
    normalizer.std.data.fill_(2)
    vision = transformers.CLIPVisionConfig(**SMALL, projection_dim=WIDTH, image_size=16, patch_size=8)
    return diffusers.StableUnCLIPImg2ImgPipeline(
        feature_extractor=transformers.CLIPImageProcessor(),
        image_encoder=transformers.CLIPVisionModelWithProjection(vision),
        image_normalizer=normalizer,
        image_noising_scheduler=diffusers.DDPMScheduler(beta_schedule="squaredcos_cap_v2"),
        tokenizer=transformers.CLIPTokenizer(
            vocab={"<|startoftext|>": 0, "<|endoftext|>": 1}, merges=[], model_max_length=8
        ),
        text_encoder=transformers.CLIPTextModel(
            transformers.CLIPTextConfig(**SMALL, vocab_size=4, bos_token_id=0, eos_token_id=1)
        ),
        unet=diffusers.UNet2DConditionModel(
            **UNET,
            down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
            up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
            class_embed_type="projection",
            projection_class_embeddings_input_dim=2 * WIDTH,
            cross_attention_dim=32,
        ),
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        vae=diffusers.AutoencoderKL(block_out_channels=(32,)),
    )


def kandinsky_2_1():
    config = MCLIPConfig(**SMALL, vocab_size=8, transformerDimSize=32, imageDimSize=WIDTH, max_position_embeddings=90)
    words = [(word, 0.0) for word in ("<s>", "<pad>", "</s>", "<unk>", "<mask>")]
    kinds = {"addition_embed_type": "text_image", "encoder_hid_dim_type": "text_image_proj"}
    return diffusers.KandinskyPipeline(
        text_encoder=MultilingualCLIP(config),
        tokenizer=transformers.XLMRobertaTokenizer(vocab=words, model_max_length=77),
        unet=diffusers.UNet2DConditionModel(**KANDINSKY_UNET, **kinds, encoder_hid_dim=32, cross_attention_dim=WIDTH),
        scheduler=diffusers.DDIMScheduler(),
        movq=movq(),
    )


def kandinsky_2_2():
    kinds = {"addition_embed_type": "image", "encoder_hid_dim_type": "image_proj"}
    return diffusers.KandinskyV22Pipeline(
        unet=diffusers.UNet2DConditionModel(**KANDINSKY_UNET, **kinds, encoder_hid_dim=WIDTH, cross_attention_dim=32),
        scheduler=diffusers.DDPMScheduler(variance_type="learned_range"),
        movq=movq(),
    )


def saved(make, folder):
    torch.manual_seed(0)
    pipeline = make()
    for part in pipeline.components.values():
        if isinstance(part, torch.nn.Module):
            part.eval()
    pipeline.save_pretrained(folder)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def saved_dinov2(folder):
    config = transformers.Dinov2Config(hidden_size=8, num_hidden_layers=1, num_attention_heads=2, image_size=28)
    transformers.Dinov2Model(config).save_pretrained(folder)
    transformers.BitImageProcessor(size={"shortest_edge": 28}, crop_size=28).save_pretrained(folder)
    return folder
