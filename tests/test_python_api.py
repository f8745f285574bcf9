"""As a researcher with a notebook would use it."""

import pickle
import sys
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator
from torch import nn

import monge_dist
from monge_dist import Cost, MongeError, MongeTransport
from tests.support import BARE, PROGRAM, bend, error, normal, run_process

ENOUGH, FEW = (BARE | {"train.steps": steps} for steps in (200, 5))


def frame(values, columns, **options):
    return pd.DataFrame(values, columns=columns.split(), **options)


@pytest.fixture(scope="module")
def tables():
    source = frame(normal(3000, 2), "a b", index=np.arange(3000)[::-1] * 2).assign(city="Oslo")
    return source, monge_dist.fit(source, frame(bend(normal(3000, 2, 1)), "u v"), settings=ENOUGH)


@pytest.mark.xdist_group("tables")
class TestAFittedMap:
    def test_takes_and_gives_data_frames(self, tables):
        source, transport = tables
        mapped = transport(source[["city", "b", "a"]])
        assert (list(mapped.columns), list(mapped.index)) == (["u", "v"], list(source.index))
        assert error(lambda _: torch.tensor(mapped.values), None, bend(source[["a", "b"]].values)) < 1
        assert ((transport.inverse(mapped[["v", "u"]]) - source[["a", "b"]]) ** 2).values.mean() < 1e-4
        np.testing.assert_allclose(transport.interpolate(source, 0.5), (mapped.values + source[["a", "b"]].values) / 2)
        assert transport.potential(mapped).index.equals(source.index)
        assert transport(source.head(0)).shape == (0, 2)
        with pytest.raises(MongeError, match="needs one column 'b'"):
            transport(source[["a", "city"]])

    def test_takes_arrays_however_they_lie(self, tables):
        x, transport = normal(5000, 2), tables[1]
        expected = transport(x)
        assert (type(expected), expected.dtype, transport(x.astype("f4")).dtype) == (
            torch.Tensor,
            torch.double,
            torch.float,
        )
        torch.testing.assert_close(transport(x[::-1]), expected.flip(0), atol=1e-5, rtol=0)
        for same in (x[:1][::-1], x[:1].astype(">f8"), np.broadcast_to(x[0], (1, 2)), x[:1].tolist(), x[0]):
            torch.testing.assert_close(transport(same).double().reshape(1, 2), expected[:1], atol=1e-5, rtol=0)
        with pytest.raises(MongeError, match="rows of real numbers"):
            transport(np.array([["a", "b"]]))

    def test_shows_itself(self, tables, tmp_path):
        source, transport = tables
        assert "from 2 dimensions (a, b) to 2 dimensions (u, v), under the cost quadratic" in str(transport)
        assert transport.plot()._repr_png_().startswith(b"\x89PNG")
        transport.save(tmp_path / "map.safetensors")
        with pytest.raises(MongeError, match="holds no rows"):
            monge_dist.load(tmp_path / "map.safetensors").plot()
        assert len(monge_dist.load(tmp_path / "map.safetensors").plot(source, transport(source)).axes) == 2
        assert pickle.loads(pickle.dumps(transport))(source).equals(transport(source))

    def test_is_applied_backwards_and_half_way(self, tables, cli, tmp_path, monkeypatch):
        source, transport = tables
        monkeypatch.chdir(tmp_path)
        transport.save("map.safetensors")
        source.to_csv("x.csv", index=False)
        transport(source).to_csv("y.csv", index=False)
        cli("apply", "map.safetensors", "y.csv", "--inverse", "--out", "back.csv")
        assert ((pd.read_csv("back.csv") - source[["a", "b"]].reset_index(drop=True)) ** 2).values.mean() < 1e-4
        cli("apply", "map.safetensors", "x.csv", "--at", "0.25", "--out", "part.npy")
        np.testing.assert_allclose(np.load("part.npy"), transport.interpolate(source, 0.25), atol=1e-4)
        assert "between 0 and 1" in cli("apply", "map.safetensors", "x.csv", "--at", "2", "--out", "z.npy", fails=True)

    def test_is_fine_tuned_on_a_shifted_target(self, tables, tmp_path):
        x, y = normal(300, 2, 7), bend(normal(300, 2, 8)) + 50
        tuned, fresh = (monge_dist.fit(x, y, init=init, settings=FEW) for init in (tables[1], None))
        assert error(tuned, x, bend(x) + 50) < error(fresh, x, bend(x) + 50) / 2
        with pytest.raises(MongeError, match="source_dim=2, and this problem 3"):
            monge_dist.fit(normal(99, 3), normal(99, 3), init=tables[1])

    def test_a_fine_tuned_run_resumes_without_its_first_map(self, tables, cli, tmp_path):
        tables[1].save(first := tmp_path / "first.safetensors")
        np.save(x := tmp_path / "x.npy", normal(300, 2))
        words = ["train", tmp_path / "run/recipe.toml", "--out", tmp_path / "run"]
        cli("fit", x, x, "--out", tmp_path / "run", f"train.init={first}", "train.steps=30")
        first.unlink()
        assert "resumed from step 30" in cli(*words, "train.steps=32")


def test_the_sphere_has_its_inverse_and_its_great_circles():
    x, y = normal(2000, 32) + 1, 5 * (bend(normal(2000, 32, 1)) - 1)
    transport = monge_dist.fit(x, y, "cosine", settings={"train.steps": 30})
    directions = x / np.linalg.norm(x, axis=1, keepdims=True)
    assert error(lambda y: nn.functional.normalize(transport.inverse(y)), transport(x), directions) < 0.5
    half, angle = transport.interpolate(x, 0.5), Cost.of("geodesic")
    torch.testing.assert_close(angle(torch.tensor(x), half), angle(half, transport(x)))


def test_a_cost_interpolates_only_along_geodesics_that_it_knows():
    class Stretched(Cost):
        def __call__(self, x, y):
            return ((x - y) * torch.tensor([1, 3]).to(x)).square().sum(dim=1)

    x, y = normal(200, 2), normal(200, 2, 1)
    with pytest.raises(MongeError, match="those of python:Stretched are not known"):
        monge_dist.fit(x, y, Stretched(), settings=FEW).interpolate(x, 0.5)
    transport = monge_dist.fit(x, y, Stretched(geodesics=torch.lerp), settings=FEW)
    np.testing.assert_allclose(transport.interpolate(x, 0.5), (x + transport(x).numpy()) / 2)
    assert monge_dist.fit(x, y, Cost.of("pnorm", p=3), settings=FEW).description.cost.p == 3


def network(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 48), nn.SiLU(), nn.Linear(48, 48), nn.SiLU(), nn.Linear(48, outputs))


def test_the_users_own_networks_learn_and_are_never_imported_by_a_file(tmp_path):
    own, x = nn.Sequential(nn.BatchNorm1d(2), network(2, 2), nn.Dropout(0.01)), normal(4000, 2)
    before, random = own[1][0].weight.clone(), torch.get_rng_state()
    transport = monge_dist.fit(
        x, bend(normal(4000, 2, 1)), map=own, potential=network, settings=BARE | {"train.steps": 400}
    )
    assert error(transport, x, bend(x)) < 2
    assert torch.equal(own[1][0].weight, before)
    assert torch.equal(torch.get_rng_state(), random)

    transport.save(file := tmp_path / "map.safetensors")
    with pytest.raises(MongeError, match="never imports code"):
        monge_dist.load(file)
    with pytest.raises(MongeError, match="the network that it was trained with"):
        monge_dist.load(file, map=network)
    with pytest.raises(MongeError, match="as potential="):
        monge_dist.load(file, map=own).potential(x)
    again = monge_dist.load(file, map=own, potential=network)
    assert torch.equal(again(x), transport(x))
    assert torch.equal(again.potential(x), transport.potential(x))


@pytest.mark.parametrize(
    ("own", "message"),
    [(nn.Linear(3, 2), "failed on a batch"), (nn.Linear(2, 3), r"into \(5, 2\), not"), (nn.Identity(), "no weights")],
)
def test_a_network_that_does_not_fit_is_refused(own, message):
    with pytest.raises(MongeError, match=message):
        monge_dist.fit(normal(99, 2), normal(99, 2, 1), map=own)


def test_a_users_solver_runs_in_the_loop():
    class Shrinking(monge_dist.SaddleSolver):
        def phases(self, source, target):
            def loss(x):
                return {"loss": (self.networks["map"](x) - 0.9 * x).square().sum(dim=1)}

            return [monge_dist.Phase.of("map", self.settings.map, [source], loss)]

        def dual_pair(self, *_):
            return None

    x = normal(500, 2)
    assert error(monge_dist.fit(x, 0.9 * x[::-1] ** 1, solver=Shrinking, settings=ENOUGH), x, 0.9 * x) < 0.01


def test_progress_shows_in_a_notebook_and_not_in_a_pipe(monkeypatch, capsys):
    monge_dist.fit(normal(99, 2), normal(99, 2, 1), settings=FEW)
    assert capsys.readouterr() == ("", "")
    monkeypatch.setitem(sys.modules, "ipykernel", SimpleNamespace())
    monge_dist.fit(normal(99, 2), normal(99, 2, 1), settings=FEW)
    assert "%|" in capsys.readouterr().err


def test_the_import_and_a_small_fit_stay_light():
    script = """if True:
        import sys, monge_dist, numpy
        print("torch" in sys.modules)
        monge_dist.fit(*numpy.random.rand(2, 99, 2), settings={"train.steps": 2})
        print(sorted(sys.modules.keys() & {"deepspeed", "diffusers", "matplotlib", "sklearn", "torch._dynamo"}))
    """
    assert run_process(PROGRAM[0], "-c", script) == "False\n[]\n"


def test_the_estimator_passes_scikit_learns_checks():
    check_estimator(MongeTransport(settings={"train.steps": 2}))


def test_the_estimator_adapts_a_pipeline_and_honours_set_output():
    x, target = frame(normal(3000, 2), "a b"), frame(bend(normal(3000, 2, 1)), "a b")[["b", "a"]]
    labels = bend(x.values)[:, 0]
    pipeline = make_pipeline(MongeTransport(target=target, settings=ENOUGH), Ridge()).fit(x, labels)
    assert pipeline.score(x, labels) > 0.99  # 0.91 without the map
    assert type(pipeline[0].transform(x)) is np.ndarray
    mapped = pipeline[0].set_output(transform="pandas").transform(x[5:9])
    assert (list(mapped.columns), list(mapped.index)) == (["a", "b"], [5, 6, 7, 8])
    np.testing.assert_allclose(pipeline[0].inverse_transform(mapped), x[5:9], atol=0.01)


def test_the_estimator_refuses_to_invert_rows_of_another_width_as_scikit_learn_does():
    estimator = MongeTransport(target=normal(300, 2, 1), settings={"candidates": "linear"}).fit(normal(300, 2))
    with pytest.raises(ValueError, match="3"):
        estimator.inverse_transform(normal(5, 3))


def test_one_row_of_a_data_frame_is_read_by_its_names():
    frame = pd.DataFrame(normal(300, 2), columns=["a", "b"])
    transport = monge_dist.fit(frame, frame + np.array([5, -5]), settings={"candidates": "linear"})
    row = frame[["b", "a"]].assign(label="first").iloc[0]
    assert transport(row).to_dict() == pytest.approx(transport(frame).iloc[0].to_dict())
    assert (transport.mass(row), transport.is_far(row)) == (1, False)


def test_lists_and_whole_numbers_keep_their_digits_where_the_map_needs_them():
    x = 1.7e9 + (300 * normal(300, 2)).round().astype(np.float64)
    transport = monge_dist.fit(x, x - 1.7e9 + 0.5, settings={"candidates": "linear"})
    for given in (x.tolist(), x.astype(np.int64), torch.tensor(x).long()):
        torch.testing.assert_close(transport(given), transport(x))


@pytest.mark.parametrize("name", ["quadratic", "pnorm"])
def test_a_built_in_cost_between_directions_stays_so(name):
    cost, x = monge_dist.Cost.of(name).between_directions(), normal(300, 3) + 1
    transport = monge_dist.fit(x, normal(300, 3, 1) - 1, cost, settings={"train.steps": 5})
    torch.testing.assert_close(transport(7 * x), transport(x), atol=1e-4, rtol=0)
