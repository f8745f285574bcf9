"""The whole trainer on a device that is not the CPU; see stand_in.py. Its graphs replay as CUDA's do."""

import json
import sys
from statistics import median

import numpy as np
import pandas
import pytest
import torch

from monge_dist.config.build import BuildSpec
from monge_dist.engines.world import World
from monge_dist.launch.build import build
from tests.rank_jobs import run_job
from tests.support import ON_CPU, ROOT, last_checkpoint, normal, photo, relative_error, run_process, tiny

pytestmark = pytest.mark.xdist_group("stand-in")

STEPS = ["train.steps=20", "map.lr=1e-4", "potential.lr=1e-4"]  # slow enough for rounding to stay small
TEXT = {
    "tokens": [],
    "pooled": ["map.kind=mlp"],
    "plain": ["engine.compile=false"],
    "pieces": ["train.accumulate=2", "optimizer.clip=0.001"],
    "bf16": ["engine.precision=bf16"],
    "fp16": ["engine.precision=fp16"],
}
OTHERS = ("annulus", "gradient_field", "inpainting")
TABLES = {
    "contest": ["candidates=sorting,network"],
    "conditional": ["data.target_condition=dose", "data.held_out_conditions=1"],
    "unbalanced": ["unbalanced=true"],
    "stochastic": ["objective=entropic", "epsilon=0.5", "data.target_condition=dose"],
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory, shards, id_shards):
    folder = tmp_path_factory.mktemp("stand-in")
    (folder / "photos").mkdir()
    for number in range(60):
        photo(number).save(folder / f"photos/{number}.png")
    build(BuildSpec(inputs=[str(folder / "photos")], pixels=8), str(folder / "pixels"))

    jobs = {name: {"recipe": "products", "overrides": tiny(shards, *STEPS, *more)} for name, more in TEXT.items()}
    for name in ("tokens", "pooled", "pieces"):
        run_job(jobs[name], folder / f"{name}-cpu", World(torch.device("cpu")))
    jobs["ids"] = {"recipe": "products", "overrides": tiny(id_shards, *STEPS)}
    jobs["stopped"] = jobs["tokens"] | {"stop_at": 7, "folder": "resumed"}
    jobs["resumed"] = jobs["tokens"]
    jobs["wide"] = {"recipe": "embeddings", "overrides": tiny(shards, "map.width=2048", "train.steps=1")}
    small = ["train.steps=20", "train.batch=16", "optimizer.kind=adamw", "engine.kind=single"]
    jobs |= {name: {"recipe": name, "overrides": list(small)} for name in OTHERS}
    jobs["inpainting"]["overrides"] += [f"data.shards={folder / 'pixels'}", "map.width=8", "potential.width=8"]
    jobs["prior"] = {"recipe": "prior", "overrides": [f"data.shards={shards}", *small, "bank=32", "map.width=16"]}
    doses, tables = np.arange(300) % 3, {"source": folder / "x.csv", "target": folder / "y.csv"}
    counts = (10 + 3 * normal(300, 2, 1) @ [[1, 0.9], [0, 0.4]] + doses[:, None]).round()
    pandas.DataFrame(normal(300, 2), columns=["a", "b"]).to_csv(tables["source"], index=False)
    pandas.DataFrame(counts, columns=["a", "b"]).assign(dose=doses).to_csv(tables["target"], index=False)
    on_tables = [*small, "data.target_columns=a,b", *(f"data.{side}={path}" for side, path in tables.items())]
    jobs |= {name: {"recipe": "annulus", "overrides": [*on_tables, *more]} for name, more in TABLES.items()}
    (folder / "jobs.json").write_text(json.dumps(jobs))
    run_process(sys.executable, "-m", "tests.stand_in_jobs", folder / "jobs.json", cwd=ROOT, env=ON_CPU)
    return folder


def facts(runs, name):
    found = json.loads((runs / "facts.json").read_text())[name]
    assert "error" not in found, found["error"]
    return found


@pytest.mark.parametrize("name", [*TEXT, "ids", "prior", *OTHERS, *TABLES])
def test_a_round_waits_once_and_moves_its_data_at_once(runs, name):
    found = facts(runs, name)
    assert "finished at step 20" in found["output"]
    assert "warning" not in found["output"]
    between_validations = [waits for step, waits in enumerate(found["waits"], start=1) if step % 2]
    assert set(between_validations) == {1}
    assert median(found["transfers"]) <= 3


@pytest.mark.parametrize("name", ["tokens", "pooled", "pieces"])
def test_replayed_graphs_are_the_default_and_train_as_the_cpu_does(runs, name):
    assert "CUDA graphs match the plain path" in facts(runs, name)["output"]
    found, expected = last_checkpoint(runs / name), last_checkpoint(runs / f"{name}-cpu")
    for part in ("map.optimizer", "potential.optimizer", "exp_avg", "average.map.network"):
        assert relative_error(found, expected, part) < 1e-3, part


@pytest.mark.parametrize("name", TABLES)
def test_a_tables_report_has_its_figures(runs, name):
    assert (runs / name / "map.png").exists()
    assert "failed" not in facts(runs, name)["output"]


def test_a_few_graphs_serve_all_batches(runs):
    assert facts(runs, "pooled")["graphs"] == 2
    assert 2 < facts(runs, "tokens")["graphs"] < 20  # of 60 updates
    assert facts(runs, "plain")["graphs"] == 0


def test_batches_that_were_sent_ahead_are_not_lost_by_a_stop(runs):
    assert "resumed from step 7" in facts(runs, "resumed")["output"]
    assert relative_error(last_checkpoint(runs / "resumed"), last_checkpoint(runs / "tokens"), "") == 0


def test_the_device_holds_no_second_optimiser_state(runs):
    found, noise_table = facts(runs, "wide"), 4 * 2**22
    # The weights, their gradient, two moments and the average.
    assert 5 <= (found["bytes"] - 2 * noise_table) / found["weight_bytes"] < 5.5
