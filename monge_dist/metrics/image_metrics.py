"""FID, KID, the Fréchet distance on DINOv2 features, and the CLIP score. None ever runs on random weights."""

import warnings
from collections.abc import Callable, Iterable
from itertools import islice

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from monge_dist.config.clip import ClipId
from monge_dist.config.errors import MongeError
from monge_dist.config.specs import EvaluateSpec
from monge_dist.core.model_code import loading_safely
from monge_dist.data.photos import shrunk
from monge_dist.metrics.attempts import attempt
from monge_dist.metrics.estimates import Estimate, Scores
from monge_dist.pretrained.metric_files import INCEPTION_URL, inception_file

_AT_ONCE = 32
Extractor = Callable[[list[Image.Image]], Tensor]


def default_image_count(spec: EvaluateSpec, device: torch.device) -> int:
    return spec.images if spec.images is not None else 2000 if device.type == "cuda" else 64


class ImageScorer:
    def __init__(self, spec: EvaluateSpec, device: torch.device) -> None:
        self.device = device
        self.extractors: dict[str, Extractor] = {}
        self.missing: dict[str, str] = {}  # why, by metric
        self._add("inception", "fid and kid", lambda: _inception(spec.inception, device))
        self._add("dinov2", "frechet_dinov2", lambda: _dinov2(spec.dinov2, device))

    def add_clip(self, clip: ClipId | None) -> None:
        self._add("clip", "clip_score", lambda: _clip(clip, self.device))

    @torch.no_grad()
    def features(self, images: Iterable[Image.Image]) -> dict[str, Tensor]:
        """The distances see every image at no more than the size of the real ones, which are thumbnails."""
        found, rest = [], iter(images)
        while batch := [image.convert("RGB") for image in islice(rest, _AT_ONCE)]:
            small = list(map(shrunk, batch))
            found.append({n: f(batch if n == "clip" else small).float().cpu() for n, f in self.extractors.items()})
        return {name: torch.cat([piece[name] for piece in found]) for name in self.extractors if found}

    def scores(self, made: dict[str, Tensor], real: dict[str, Tensor], texts: Tensor | None = None) -> Scores:
        scores = {}
        for metric, network, distance in (
            ("fid", "inception", frechet_distance),
            ("kid", "inception", kernel_distance),
            ("frechet_dinov2", "dinov2", frechet_distance),
        ):
            if network in real:
                with attempt(metric, self.missing):
                    scores[metric] = distance(made[network], real[network])
        if "clip" in made and texts is not None:
            with attempt("clip_score", self.missing):
                scores["clip_score"] = Estimate.of_mean(100 * functional.cosine_similarity(made["clip"], texts).relu())
        return scores

    def _add(self, name: str, metrics: str, load: Callable[[], Extractor]) -> None:
        try:
            self.extractors[name] = load()
        except (MongeError, OSError) as error:
            self.missing[metrics] = str(error).splitlines()[0]


class _Given(nn.Identity):
    """Lets torchmetrics take features that are already computed."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.num_features = width


def frechet_distance(made: Tensor, real: Tensor) -> Estimate:
    from torchmetrics.image.fid import FrechetInceptionDistance

    metric = FrechetInceptionDistance(_Given(real.shape[1]), sync_on_compute=False)
    metric.update(real, real=True)
    metric.update(made, real=False)
    return Estimate(max(0.0, float(metric.compute())))


def kernel_distance(made: Tensor, real: Tensor) -> Estimate:
    from torchmetrics.image.kid import KernelInceptionDistance

    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):  # of keeping all features
        torch.default_generator.manual_seed(0)
        size = min(1000, len(made), len(real))
        metric = KernelInceptionDistance(_Given(real.shape[1]), subsets=50, subset_size=size, sync_on_compute=False)
        metric.update(real, real=True)
        metric.update(made, real=False)
        return Estimate(float(metric.compute()[0]))


def _inception(weights: str | None, device: torch.device) -> Extractor:
    from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3

    if not (file := inception_file(weights)).is_file():
        raise MongeError(
            f"there are no Inception weights; run `monge-dist download RUN`, or get {INCEPTION_URL} "
            "and set evaluate.inception"
        )
    with loading_safely(f"Inception from {file}"):
        model = FeatureExtractorInceptionV3("inception-v3-compat", ["2048"], str(file)).eval().to(device)

    def extract(images: list[Image.Image]) -> Tensor:
        pixels = np.stack([np.asarray(image.resize((299, 299), Image.Resampling.BILINEAR)) for image in images])
        return model(torch.from_numpy(pixels).permute(0, 3, 1, 2).to(device))[0]

    return extract


def _dinov2(name: str, device: torch.device) -> Extractor:
    from transformers import AutoImageProcessor, Dinov2Model, logging

    logging.disable_progress_bar()
    with loading_safely(f"DINOv2 ({name})"):
        processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        model, loading = Dinov2Model.from_pretrained(name, use_safetensors=True, output_loading_info=True)
    if loading["missing_keys"]:
        raise MongeError(f"{name} lacks some of DINOv2's weights")
    model.eval().to(device)
    return lambda images: model(**processor(images, return_tensors="pt").to(device)).pooler_output


def _clip(clip: ClipId | None, device: torch.device) -> Extractor:
    from monge_dist.nn.clip import ClipEncoder

    if clip is None:
        raise MongeError("neither the shards nor the decoder name a CLIP model")
    encoder = ClipEncoder(clip, device)
    return lambda images: torch.from_numpy(encoder.encode_images(list(map(encoder.prepare_image, images))))
