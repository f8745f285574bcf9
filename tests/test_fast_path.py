"""The compiled path on the CPU, and what happens when it cannot be trusted."""

from functools import partial

import pytest
import torch

from tests.support import PROGRAM, last_checkpoint, relative_error, run_process, tiny


@pytest.fixture
def train(cli, shards, tmp_path):
    def run(out, *overrides):
        return cli("train", "products", "--out", tmp_path / out, *tiny(shards, *overrides))

    return run


def difference(runs, found, expected):
    return relative_error(last_checkpoint(runs / found), last_checkpoint(runs / expected), "exp_avg")


def test_compiled_updates_train_as_plain_ones_and_compile_once_for_all_shapes(train, tmp_path):
    from torch._dynamo.utils import counters

    settings, graphs = ["train.steps=12", "map.lr=1e-4"], counters["stats"]["unique_graphs"]
    assert "compiling" not in train("plain", *settings)
    assert "compiled updates match the plain path" in train("fast", *settings, "engine.compile=true")
    assert counters["stats"]["unique_graphs"] - graphs == 2  # T's and f's
    assert 0 < difference(tmp_path, "fast", "plain") < 1e-3


@pytest.mark.parametrize(
    "overrides",
    ["map.kind=mlp engine.precision=bf16", "map.kind=skip map.frequency=2 potential.kind=gated", "data.shards={ids}"],
)
def test_every_kind_of_text_run_traces_as_one_graph(train, id_shards, monkeypatch, overrides):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))  # all but the slow last stage
    monkeypatch.setattr("monge_dist.engines.precision.has_bf16", lambda _: False)
    assert "are in use" in train("fast", "engine.compile=true", *overrides.format(ids=id_shards).split())


def test_the_closed_forms_stay_in_fp32_in_the_compiled_backward_pass(train, tmp_path, monkeypatch):
    """At the start the gradients of the cost and of f nearly cancel, so rounding either one spoils T's."""
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    settings = ["engine.precision=bf16", "train.steps=1", "map.updates=1", "map.kind=mlp", "train.batch=225"]
    train("plain", *settings)
    assert "are in use" in train("fast", *settings, "engine.compile=true")
    found, expected = (last_checkpoint(tmp_path / run) for run in ("fast", "plain"))
    assert relative_error(found, expected, "engine.map.optimizer.state.0.exp_avg") < 1e-3


def broken(function, **_):
    def run(piece):
        raise RuntimeError("no compiler here")

    return run


def stale(function, **_):
    first = []

    def run(piece):
        first.append(piece)
        return function(first[0])

    return run


def wrong_in_one_small_gradient(function, **_):
    def run(piece):
        objective, sums = function(piece)
        nodes, leaves = [objective.grad_fn], []
        for node in nodes:
            leaves += [node.variable] if hasattr(node, "variable") else []
            nodes += [parent for parent, _ in node.next_functions if parent and parent not in nodes]
        return objective + 1e-6 * leaves[-1].sum(), sums

    return run


@pytest.mark.parametrize(
    ("compiler", "reason"),
    [
        (broken, "RuntimeError: no compiler here"),
        (stale, "differs from"),
        (wrong_in_one_small_gradient, "differs from"),
    ],
)
def test_a_fast_path_that_fails_its_check_gives_way_to_the_plain_one(train, tmp_path, monkeypatch, compiler, reason):
    train("plain")
    monkeypatch.setattr(torch, "compile", compiler)
    output = train("fast", "engine.compile=true")
    assert reason in output
    assert "taking the plain path" in output
    assert difference(tmp_path, "fast", "plain") == 0


def test_a_fast_path_that_fails_later_loses_no_update(train, tmp_path, monkeypatch):
    calls = []

    def tiring(function, **_):
        def run(piece):
            calls.append(piece)
            return function(piece) if len(calls) < 8 else broken(function)(piece)

        return run

    train("plain")
    monkeypatch.setattr(torch, "compile", tiring)
    assert "are in use" in train("fast", "engine.compile=true")
    assert len(calls) == 8
    assert difference(tmp_path, "fast", "plain") == 0


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["transformer", "mlp"])
@pytest.mark.parametrize("engine", ["engine.kind=single", "engine.kind=deepspeed engine.zero_stage=1"])
def test_cuda_graphs_are_the_default_on_a_gpu(train, shards, tmp_path, kind, engine):
    train("plain", f"map.kind={kind}", "engine.compile=false")
    settings = tiny(shards, f"map.kind={kind}", *engine.split())
    output = run_process(*PROGRAM, "train", "products", "--out", tmp_path / "fast", *settings, timeout=900)
    assert "CUDA graphs match the plain path" in output
    assert difference(tmp_path, "fast", "plain") < 1e-2
