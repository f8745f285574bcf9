import math

import numpy as np
import pytest
import torch
from PIL import Image
from torch.overrides import TorchFunctionMode

from monge_dist.metrics import paired
from monge_dist.metrics.estimates import Estimate, values_of
from monge_dist.metrics.image_metrics import frechet_distance, kernel_distance
from monge_dist.metrics.report import Figure, Report
from monge_dist.metrics.shapes import COLOURS, SHAPES, draw, read_picture


def test_the_energy_distance_between_half_circles_has_its_closed_form_and_an_honest_interval():
    def half_circle(turn, seed):
        angles = math.pi * (turn + torch.rand(200, generator=torch.Generator().manual_seed(seed)))
        return torch.stack([angles.cos(), angles.sin()], dim=1)

    # The mean chord is 8 (π − 2) / π² within a half, and 16 / π² across.
    exact = 2 * (16 - 8 * (math.pi - 2)) / math.pi**2
    seeds = range(400)  # enough to know the spread within 4 %
    found = [paired.PairedScorer(half_circle(0, seed))(half_circle(1, 400 + seed))["energy"] for seed in seeds]
    assert np.mean([estimate.value for estimate in found]) == pytest.approx(exact, rel=0.01)
    spread = np.std([estimate.value for estimate in found])
    assert np.mean([estimate.margin for estimate in found]) == pytest.approx(1.96 * spread, rel=0.25)


def test_scores_follow_their_definitions_in_pieces_of_any_size(monkeypatch):
    monkeypatch.setattr(paired, "_PIECE_ENTRIES", 700)
    true = np.random.default_rng(0).normal(size=(150, 8))
    mapped = 5 * true + 3 * np.random.default_rng(1).normal(size=(150, 8)) + 4
    a, b = (values / np.linalg.norm(values, axis=1, keepdims=True) for values in (mapped, true))

    def distances(p, q):
        return np.linalg.norm(p[:, None] - q, axis=2)

    def mean_distance(p, q):
        return distances(p, q)[~np.eye(150, dtype=bool)].mean()

    is_own = np.argsort(-a @ b.T, axis=1) == np.arange(150)[:, None]
    inside = distances(a, b) <= np.sort(distances(b, b), axis=1)[:, 5]
    expected = {f"recall_at_{k}": is_own[:, :k].sum() / 150 for k in (1, 5, 10)} | {
        "cosine": (a * b).sum(axis=1).mean(),
        "energy": 2 * mean_distance(a, b) - mean_distance(a, a) - mean_distance(b, b),
        "precision": inside.any(axis=1).mean(),
        "coverage": inside.any(axis=0).mean(),
    }
    assert values_of(paired.PairedScorer(torch.tensor(true))(torch.tensor(mapped))) == pytest.approx(expected, abs=1e-5)


def test_many_pairs_never_meet_in_one_matrix(monkeypatch):
    class Largest(TorchFunctionMode):
        entries = 0

        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            Largest.entries = max(Largest.entries, result.numel() if torch.is_tensor(result) else 0)
            return result

    monkeypatch.setattr(paired, "MOST_COMPARED_ROWS", 500)
    true = torch.randn(100_000, 8, generator=torch.Generator().manual_seed(0))
    with Largest():
        assert paired.PairedScorer(true)(true)["recall_at_1"].value == 1
    assert Largest.entries < 10**7


def test_the_frechet_and_sliced_distances_of_a_shift_have_their_closed_forms():
    a, shift = torch.randn(500, 3, generator=torch.Generator().manual_seed(0)), torch.tensor([1.0, 2, 2])
    assert frechet_distance(a + shift, a).value == pytest.approx(9, abs=1e-3)
    assert paired.sliced_wasserstein(a + shift, a, 4000) == pytest.approx(3**0.5, rel=0.03)
    assert kernel_distance(a + shift, a).value > 100 * abs(kernel_distance(a[:250], a[250:]).value)


def test_the_pixel_rule_reads_every_shape_and_nothing_else():
    for colour, rgb in COLOURS.items():
        assert [read_picture(draw(shape, rgb, 48, 0.38, (0.48, 0.52))) for shape in SHAPES] == [
            (colour, s) for s in SHAPES
        ]
    speckles = np.random.default_rng(0).integers(0, 2, (48, 48), np.uint8) * 255
    assert read_picture(Image.fromarray(speckles)) is None
    assert read_picture(Image.new("RGB", (48, 48), "white")) is None


def test_text_stays_text_in_the_report():
    text = "<script>alert(1)</script>"
    figure = Figure("f", text, Image.new("RGB", (2, 2)))
    report = Report(text, {"ours": {"cosine": Estimate(1)}}, [figure], [text], {"fact": text}, {"fid": text})
    page = report.files()["report.html"].decode()
    assert "<script>" not in page
    assert page.count("&lt;script&gt;") == 6


def test_a_photo_with_several_captions_is_one_candidate():
    true = torch.randn(20, 8, generator=torch.Generator().manual_seed(0)).repeat(5, 1)
    assert paired.PairedScorer(true)(true)["recall_at_1"].value == 1
