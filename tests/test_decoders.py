import json
import os
from unittest import mock

import numpy as np
import pytest
import torch
from matplotlib.cbook import get_sample_data
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.nn import functional

from monge_dist import MongeError
from monge_dist.apps.text_to_image.pictures import DecodedPictures
from monge_dist.config.clip import ClipId
from monge_dist.config.specs import DecoderSpec, EvaluateSpec
from monge_dist.core.hardware import default_device
from monge_dist.metrics.image_metrics import ImageScorer
from monge_dist.nn.clip import ClipEncoder, identify_clip
from monge_dist.pretrained.decoder_files import DecoderFiles
from tests import tiny_pipelines
from tests.support import ON_CPU, PROGRAM, encoded, photo, run_process, tiny, write_tar

CPU = torch.device("cpu")


@pytest.mark.parametrize("family", ["stable_unclip", "kandinsky_2_1", "kandinsky_2_2"])
def test_a_decoder_draws_what_its_pipeline_does(tmp_path, tiny_clip, family):
    pipeline, clip = tiny_pipelines.saved(getattr(tiny_pipelines, family), tmp_path), identify_clip(tiny_clip, None)
    spec = DecoderSpec(name=str(tmp_path), steps=2, guidance=3, size=16, batch=2)
    pictures = DecodedPictures(spec, clip, tiny_pipelines.WIDTH, CPU)
    embeddings = 2 * torch.randn(3, tiny_pipelines.WIDTH, generator=torch.Generator().manual_seed(0))
    extra = {} if family == "kandinsky_2_2" else {"prompt": [""]}
    if family != "stable_unclip":
        extra["negative_image_embeds"] = ClipEncoder(clip, CPU).model.encode_image(torch.zeros(1, 3, 32, 32))

    def directly(embedding, seed):
        options = {"num_inference_steps": 2, "guidance_scale": 3, "height": 16, "width": 16} | extra
        return np.asarray(
            pipeline(image_embeds=embedding[None], generator=torch.Generator().manual_seed(seed), **options).images[0],
            int,
        )

    def difference(found, embeddings):
        return np.abs(np.stack(list(found)) - np.stack(list(map(directly, embeddings, [7, 8, 9])))).mean()

    assert difference(pictures(embeddings, [7, 8, 9]), embeddings) < 0.5
    assert difference(pictures(-embeddings, [7, 8, 9]), embeddings) > 1
    units = functional.normalize(embeddings)
    assert difference(pictures(units, [7, 8, 9]), pictures.decoder.norm * units) < 0.5
    assert family != "stable_unclip" or pictures.decoder.norm == pytest.approx(2 * tiny_pipelines.WIDTH**0.5)


def test_a_decoder_of_another_model_or_with_its_own_code_is_refused(tmp_path):
    (tmp_path / "unet").mkdir()
    (tmp_path / "unet/config.json").write_text('{"cross_attention_dim": 768}')
    index = {"_class_name": "KandinskyPipeline", "unet": ["diffusers", "UNet2DConditionModel"]}
    (tmp_path / "model_index.json").write_text(json.dumps(index))
    assert (
        DecoderFiles.find(DecoderSpec(name=str(tmp_path)), identify_clip("ViT-L-14", None), 768).family
        == "KandinskyPipeline"
    )
    with pytest.raises(MongeError, match="made for the CLIP model ViT-L-14-quickgelu"):
        DecoderFiles.find(DecoderSpec(name=str(tmp_path)), ClipId(name="ViT-L-14", pretrained="laion2b_s32b_b82k"), 768)
    (tmp_path / "unet/diffusers.py").touch()
    with pytest.raises(MongeError, match="code of its own"):
        DecoderFiles.find(DecoderSpec(name=str(tmp_path)), None, 768)


def test_decoded_images_are_scored_alike_on_one_rank_and_two(cli, tmp_path, tiny_clip):
    members = {}
    for number in range(90):
        members |= {f"{number}.jpg": encoded(photo(number)), f"{number}.txt": f"<b>photo</b> {number}".encode()}
    cli(
        "shards",
        "build",
        write_tar(tmp_path / "a.tar", members),
        "--out",
        tmp_path / "shards",
        "--clip",
        tiny_clip,
        "--held-out",
        40,
    )
    tiny_pipelines.saved(tiny_pipelines.kandinsky_2_2, tmp_path / "decoder")
    settings = [
        f"decoder.name={tmp_path / 'decoder'}",
        "decoder.steps=1",
        "decoder.size=16",
        "decoder.samples=2",
        "decoder.batch=16",
    ]
    settings += [
        f"evaluate.dinov2={tiny_pipelines.saved_dinov2(tmp_path / 'dinov2')}",
        f"evaluate.inception={tmp_path / 'absent'}",
        "evaluate.images=5",
        "evaluate.prior_steps=3",
    ]
    run = tmp_path / "run"
    cli("train", "products", "--out", run, *tiny(tmp_path / "shards", *settings, "log.images=3"))
    logged = EventAccumulator(str(run / "tensorboard")).Reload().Tags()
    assert logged["images"] == ["held_out/grid"]
    assert {"held_out/coverage", "held_out/clip_score", "held_out/frechet_dinov2"} <= set(logged["scalars"])

    cli("evaluate", run, "evaluate.sweep=true")
    report = json.loads((run / "report.json").read_text())
    assert list(report["scores"]) == ["ours", "identity", "gaussian", "kernel", "true"]
    assert list(report["not_computed"]) == ["paired_prior", "fid and kid"]
    assert "fid" not in report["scores"]["ours"]
    assert report["decoded_images"] == 10
    low, high = report["intervals"]["ours"]["cosine"]
    assert low < report["scores"]["ours"]["cosine"] < high
    assert len(report["sweep"]["gaussian"]) > 3
    assert (run / "report.html").read_text().count("data:image/png") == 4

    run_process(*PROGRAM, "evaluate", run, "--nproc", 2, env=ON_CPU)
    for name, scores in json.loads((run / "report.json").read_text())["scores"].items():
        assert scores == pytest.approx(report["scores"][name], rel=0.05, abs=0.03)
    assert len(cli("generate", run, "a", "b", "--samples", 3, "--out", tmp_path / "pictures").splitlines()) == 6
    assert "cannot change after training" in cli("evaluate", run, "train.steps=9", fails=True)


def test_fid_runs_on_a_given_file_of_weights_and_on_nothing_else(tmp_path):
    from torch_fidelity import feature_extractor_inceptionv3 as library

    with mock.patch.object(library.FeatureExtractorInceptionV3, "load_state_dict"), mock.patch("torch.load"):
        torch.save(
            library.FeatureExtractorInceptionV3("inception-v3-compat", ["2048"], "unused").state_dict(),
            tmp_path / "w.pth",
        )
    torch.save({"code": os.getcwd}, tmp_path / "code.pth")
    judge, refusing = (
        ImageScorer(EvaluateSpec(inception=str(tmp_path / name), dinov2=str(tmp_path / "absent")), CPU)
        for name in ("w.pth", "code.pth")
    )
    assert judge.features([photo(0), photo(1)])["inception"].shape == (2, 2048)
    assert list(judge.missing) == ["frechet_dinov2"]
    assert not refusing.extractors


@pytest.mark.skipif(not os.environ.get("MONGE_DIST_TEST_DECODER"), reason="MONGE_DIST_TEST_DECODER names no decoder")
def test_real_weights_draw_a_photo_back_from_its_embedding():
    from monge_dist.pretrained.decoder_files import _describe

    files = _describe(name := os.environ["MONGE_DIST_TEST_DECODER"])
    encoder = ClipEncoder(files.clip)

    def embed(image):
        return torch.from_numpy(encoder.encode_images([encoder.prepare_image(image)])).float()

    own = embed(Image.open(get_sample_data("grace_hopper.jpg")))
    pictures = DecodedPictures(DecoderSpec(name=name), files.clip, files.dim, default_device())
    for embedding in (own, functional.normalize(own)):
        assert float(functional.cosine_similarity(embed(next(pictures(embedding, [0]))), own)) > 0.6
