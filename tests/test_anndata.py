"""AnnData objects and .h5ad files."""

import numpy as np
import pandas
import pytest
import scipy.sparse
import torch

import monge_dist
from monge_dist import MongeError
from tests.support import normal

anndata = pytest.importorskip("anndata")
LINEAR = {"candidates": ["linear"]}


@pytest.fixture
def cells():
    days = np.repeat([2, 3, 7], 400)
    obs = pandas.DataFrame(
        {"day": pandas.Categorical(days.astype(str)), "kind": ["T", "B"] * 600, "depth": normal(1200, 1)[:, 0]}
    )
    values = (normal(1200, 3) + days[:, None]).astype(np.float32)
    return anndata.AnnData(
        scipy.sparse.csr_matrix(values),
        obs.set_index(pandas.Index([f"cell {n}" for n in range(1200)])),
        pandas.DataFrame({"symbol": list("abc")}, index=["ID2", "CD4", "GATA1"]),
        layers={"doubled": 2 * values},
        obsm={"X_pca": -values[:, :2]},
    )


@pytest.mark.parametrize(("key", "shift"), [(None, 2), ("doubled", 4), ("X_pca", -2)])
def test_one_object_gives_both_sides_and_takes_the_result(cells, key, shift):
    def values(data):
        return data.obsm[key] if key == "X_pca" else data.to_df(key).to_numpy()

    found = monge_dist.fit(cells, source_where="day=2", target_condition="day", representation=key, settings=LINEAR)
    assert found.conditions == ["day=3", "day=7"]
    before = values(early := cells[cells.obs.day == "2"].copy()).copy()
    mapped = found(early, condition=4)
    pandas.testing.assert_frame_equal(mapped.obs, early.obs)
    pandas.testing.assert_frame_equal(mapped.var, early.var)
    assert np.mean(values(mapped) - before) == pytest.approx(shift, rel=0.1)
    np.testing.assert_array_equal(values(early), before)
    assert key != "doubled" or not np.shares_memory(mapped.X, mapped.layers[key])
    assert list(found.mass(early, 4).index) == list(early.obs_names)


def test_genes_are_matched_by_name(cells):
    target = cells[800:, ::-1].copy()
    target.X = target.X.toarray() + np.array([50, 0, 0])
    found = monge_dist.fit(cells[:400], target, settings=LINEAR)
    assert found(cells[:400, [1, 2, 0]]).to_df().mean().to_dict() == pytest.approx(
        {"ID2": 7, "CD4": 7, "GATA1": 57}, abs=0.2
    )


@pytest.mark.filterwarnings("ignore:Variable names are not unique")
def test_genes_may_share_a_name(cells):
    cells.var_names = ["CD4", "CD4", "kind"]
    assert monge_dist.fit(cells[:400], cells[800:], settings=LINEAR)(cells[:400]).X.mean() == pytest.approx(7, abs=0.2)


def test_the_commands_read_and_write_h5ad(cli, cells, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cells.write_h5ad("cells.h5ad")
    sides = ["cells.h5ad", "cells.h5ad", "--source-where", "day=2", "--target-where", "day=3", "--unbalanced"]
    conditions = ["--source-condition", "kind", "--target-condition", "kind", "--representation", "X_pca"]
    cli("fit", *sides, *conditions, "--out", "run", "candidates=linear")
    cli("apply", "run", "cells.h5ad", "--out", "mapped.h5ad")
    written, found = anndata.read_h5ad("mapped.h5ad"), monge_dist.load("run")
    pandas.testing.assert_frame_equal(written.obs.drop(columns="mass"), cells.obs)
    np.testing.assert_allclose(written.obsm["X_pca"], found(cells).obsm["X_pca"], atol=1e-5)
    np.testing.assert_allclose(written.obs.mass, found.mass(cells), rtol=1e-4)
    assert (written.X != cells.X).nnz == 0

    (tmp_path / "cut.h5ad").write_bytes((tmp_path / "cells.h5ad").read_bytes()[:3000])
    assert "not a readable .h5ad" in cli("apply", "run", "cut.h5ad", "--out", "mapped.h5ad", fails=True)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"source_where": "day=2", "representation": "pca"}, "can be X, doubled, X_pca"),
        ({"source_where": "day=5"}, "no row of the source has day=5"),
        ({"source_where": "day"}, "write it as day=2"),
        ({"source_where": "kind=NK"}, "no category 'NK'"),
    ],
)
def test_a_wrong_request_names_its_cause(cells, options, cause):
    with pytest.raises(MongeError, match=cause):
        monge_dist.fit(cells, **options)


def test_pairs_are_read_in_the_sides_representation(cells):
    x, y = (monge_dist.Distribution.of(cells, role, representation="doubled") for role in ("source", "target"))
    pairs = monge_dist.Problem(x, y, epsilon=1, pairs=(cells[:20], cells[20:40])).pairs
    np.testing.assert_allclose(pairs.whole(torch.device("cpu"))[1].sum(), cells.layers["doubled"][20:40].sum(), 1e-5)
