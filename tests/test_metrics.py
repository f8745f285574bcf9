import math

import numpy as np
import pytest
import torch
from PIL import Image

from monge_dist.evaluation import metrics
from monge_dist.evaluation.report import Figure, Report
from monge_dist.evaluation.shapes import COLOURS, SHAPES, draw, read_picture


def test_energy_distance_between_normals_has_its_closed_form():
    torch.manual_seed(0)
    a, b = torch.randn(2, 6000, 1)
    between = 2 / math.sqrt(math.pi) * math.exp(-1 / 4) + math.erf(1 / 2)  # E|N(1, 2)|
    assert metrics.energy_distance(a, b + 1) == pytest.approx(2 * between - 4 / math.sqrt(math.pi), rel=0.1)


def test_scores_follow_their_definitions_in_pieces_of_any_size(monkeypatch):
    monkeypatch.setattr(metrics, "_PIECE_ENTRIES", 700)
    true = np.random.default_rng(0).normal(size=(100, 8))
    mapped = 5 * true + 3 * np.random.default_rng(1).normal(size=(100, 8))
    a, b = (values / np.linalg.norm(values, axis=1, keepdims=True) for values in (mapped, true))

    def distance(p, q):
        return np.linalg.norm(p[:, None] - q, axis=2)[~np.eye(100, dtype=bool)].mean()

    expected = {
        "cosine": (a * b).sum(axis=1).mean(),
        "recall_at_1": ((a @ b.T).argmax(axis=1) == np.arange(100)).mean(),
        "energy": 2 * distance(a, b) - distance(a, a) - distance(b, b),
    }
    assert metrics.paired_scores(torch.tensor(mapped), torch.tensor(true)) == pytest.approx(expected, abs=1e-5)


def test_the_pixel_rule_reads_every_shape_and_nothing_else():
    for colour, rgb in COLOURS.items():
        assert [read_picture(draw(shape, rgb, 48, 0.38, (0.48, 0.52))) for shape in SHAPES] == [
            (colour, s) for s in SHAPES
        ]
    speckles = np.random.default_rng(0).integers(0, 2, (48, 48), np.uint8) * 255
    assert read_picture(Image.fromarray(speckles)) is None
    assert read_picture(Image.new("RGB", (48, 48), "white")) is None


def test_text_stays_text_in_the_report(tmp_path):
    text = "<script>alert(1)</script>"
    Report(
        text, {"fact": text}, {"ours": {"cosine": 1}}, {}, [text], [Figure("f", text, Image.new("RGB", (2, 2)))]
    ).write(tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert "<script>" not in page
    assert page.count("&lt;script&gt;") == 5
