"""A report outlives its baselines, metrics and figures."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import monge_dist
from monge_dist import MongeError
from monge_dist.apps.text_to_image.showing import failing_together
from monge_dist.metrics.baselines import kernel_map
from tests.support import tiny
from tests.test_other_tasks import files, overrides  # noqa: F401

pytestmark = pytest.mark.xdist_group("failing reports")


def fail(*_, **__):
    raise np.linalg.LinAlgError("no luck at https://host/a?token=hunter2")


def report_of(run, *failed):
    report, page = json.loads((run / "report.json").read_text()), (run / "report.html").read_text()
    for name in failed:
        assert report["not_computed"][name].startswith("it failed")
        assert f"Not computed: {name}, since it failed" in page
    assert "hunter2" not in page
    return report


def test_the_kernel_map_weighs_repeated_rows():
    """Nine tenths of the source are one point, whose image is the mean of the target's upper nine tenths."""
    source = torch.cat([torch.linspace(-4, -3, 20), torch.ones(180)])[:, None]
    target = torch.linspace(10, 11, 200)[:, None]
    mapped = kernel_map(source, target, 0.001, torch.tensor([[1.0], [-3.5]]))
    assert mapped.flatten().tolist() == pytest.approx([10.55, 10.05], abs=0.01)


def test_text_to_image(cli, shards, tmp_path, monkeypatch):
    cli("train", "products", "--out", tmp_path, *tiny(shards))
    app = "monge_dist.apps.text_to_image"
    for name in (
        "comparison.kernel_map",
        "report.train_paired_prior",
        "report.charts.principal_plane",
        "report.Gallery",
    ):
        monkeypatch.setattr(f"{app}.{name}", fail)
    monkeypatch.setattr("monge_dist.data.manifest.Manifest.kept_pairs", 10)
    monkeypatch.setattr(f"{app}.comparison.gaussian_map", lambda *given: given[-1] * torch.nan)
    assert "LinAlgError" in cli("evaluate", tmp_path, "evaluate.sweep=true")
    failed = ["kernel", "gaussian", "the sweep of kernel", "paired_prior", "the figure pca", "pictures"]
    assert list(report_of(tmp_path, *failed)["scores"]) == ["ours", "identity", "true"]
    assert (tmp_path / "cosines.png").exists()


@pytest.mark.parametrize(
    ("task", "module", "broken", "failed"),
    [
        ("lighting", "apps.lighting.report", ["gaussian_map", "picture_grid"], ["linear", "the figure grid"]),
        ("inpainting", "apps.inpainting.report", ["_biharmonic", "picture_grid"], ["biharmonic", "the figure grid"]),
        ("population", "apps.population.report", ["ot.emd2", "_draw"], ["exact", "the figure world"]),
        ("gradient_field", "apps.gradient_field.report", ["_train", "_error_maps"], ["icnn", "the figure errors"]),
    ],
)
def test_the_other_tasks(cli, files, tmp_path, monkeypatch, task, module, broken, failed):  # noqa: F811
    cli("train", task, "--out", tmp_path, *overrides(task, files), "train.steps=3")
    for name in broken:
        monkeypatch.setattr(f"monge_dist.{module}.{name}", fail)
    cli("evaluate", tmp_path)
    assert report_of(tmp_path, *failed)["scores"]["ours"]


def test_fit(tmp_path, monkeypatch):
    monkeypatch.setattr("monge_dist.metrics.scatter.draw_map", fail)
    monge_dist.fit(*np.random.default_rng(0).normal(size=(2, 300, 2)), out=tmp_path, settings={"train.steps": 2})
    assert report_of(tmp_path, "the figure map")["diagnosis"]


def test_a_rank_gives_up_the_pictures_when_another_does():
    world = SimpleNamespace(rank=0, gather=lambda own: [own, b"rank 1: out of memory"])
    with pytest.raises(MongeError, match="rank 1: out of memory"), failing_together(world):
        pass
