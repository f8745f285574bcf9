"""Which columns `fit`, `apply` and `shards build` take for coordinates."""

import re

import numpy as np
import pyarrow as pa
import pytest
import torch
from pyarrow import csv, parquet
from scipy import sparse

import monge_dist
from monge_dist import MongeError
from monge_dist.data.samples import Samples
from monge_dist.data.tables import open_embeddings, open_sheet
from monge_dist.data.tables.coordinates import as_fitted
from monge_dist.metrics.atoms import has_distant_atoms
from tests.support import BARE, normal, read

ROWS = 200
X = np.random.default_rng(0).normal(size=(ROWS, 2))
WIDE = np.random.default_rng(1).normal(size=(ROWS, 16))
COUNT = np.arange(ROWS)
SHUFFLED = np.random.default_rng(2).permutation(ROWS)
AB = {"a": X[:, 0], "b": X[:, 1]}


def saved(path, columns, header=True):
    """With no suffix, it stays a data frame."""
    table = pa.table(columns)
    if path.suffix == ".parquet":
        parquet.write_table(table, path)
    elif path.suffix == ".npz":
        np.savez(path, **columns)
    elif path.suffix:
        csv.write_csv(table, path, csv.WriteOptions(include_header=header))
    return path if path.suffix else table


@pytest.mark.parametrize("file", ["t.csv", "t.parquet", "t.npz", "frame"])
@pytest.mark.parametrize(
    ("name", "values", "reason"),
    [
        ("Unnamed: 0", COUNT, "an id or an index"),
        ("index", SHUFFLED.astype(float), "an id or an index"),
        ("patient_id", COUNT // 10, "an id or an index"),
        ("PassengerId", SHUFFLED, "an id or an index"),
        ("barcode", [f"AAAC-{n}" for n in COUNT], "text"),
        ("photo", [f"{n}.jpg" for n in COUNT], "text"),
        ("Date", 45_000 + COUNT % 28, "dates or times"),
        ("notes", np.full(ROWS, np.nan), "empty"),
    ],
)
def test_a_column_that_is_no_coordinate_is_left_out_by_name(tmp_path, file, name, values, reason):
    values = pa.array(values, from_pandas=True) if file == "t.csv" else values
    samples = Samples.read(saved(tmp_path / file, {name: values} | AB), None, "source")
    assert samples.values.tolist() == X.tolist()
    assert f"200 rows, 2 columns (a, b); left out: {name} ({reason})" in samples.account


@pytest.mark.parametrize(("name", "values"), [("Id", X[:, 0] ** 2), ("uv_index", COUNT % 9), ("lipid", COUNT % 7)])
def test_a_measurement_with_such_a_name_stays(tmp_path, name, values):
    assert Samples.read(saved(tmp_path / "t.csv", {name: values} | AB), None, "source").names == [name, "a", "b"]


@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize("values", [COUNT, 3 * COUNT + 1000, SHUFFLED])
def test_a_column_that_may_be_an_id_is_asked_about_and_both_answers_work(tmp_path, header, values):
    file = saved(tmp_path / "t.csv", {"n": values} | AB, header)
    with pytest.raises(MongeError, match="may be an id or an index") as refusal:
        Samples.read(file, None, "source")
    without, with_it = re.findall(r"data.source_columns=([\d-]+)", str(refusal.value))
    assert Samples.read(file, None, "source", [without]).values.tolist() == X.tolist()
    assert Samples.read(file, None, "source", [with_it]).values.tolist() == np.column_stack([values, X]).tolist()


@pytest.mark.parametrize("file", ["t.csv", "t.parquet", "frame"])
def test_a_column_that_only_begins_empty_is_not_left_out(tmp_path, file):
    columns = {"a": np.linspace(0, 1, 9000), "late": [None] * 8999 + [1.5]}
    with pytest.raises(MongeError, match="row 1, column 'late' is empty"):
        Samples.read(saved(tmp_path / file, columns), None, "source")


def test_a_histograms_bins_are_its_coordinate(tmp_path):
    samples = Samples.read(saved(tmp_path / "t.csv", {"bin": COUNT, "Mass": X[:, 0] ** 2}), "mass", "source")
    assert (samples.values[:, 0].tolist(), samples.weights.tolist()) == (COUNT.tolist(), (X[:, 0] ** 2).tolist())


def test_a_row_of_totals_is_no_sample(tmp_path):
    columns = {"name": [*"x" * ROWS, "Total"]} | {name: [*values, values.sum()] for name, values in AB.items()}
    with pytest.raises(MongeError, match="the total of the others"):
        Samples.read(saved(tmp_path / "t.csv", columns), None, "source")


@pytest.mark.parametrize("convert", [sparse.csr_matrix, sparse.coo_array, lambda x: torch.tensor(x).to_sparse()])
def test_sparse_matrices(convert):
    assert Samples.read(convert(X.clip(0)), None, "source").values.tolist() == X.clip(0).tolist()


def test_a_masked_value_is_missing():
    with pytest.raises(MongeError, match="row 4, column 1 is empty"):
        Samples.read(np.ma.masked_equal(X, X[3, 0]), None, "source")


def aligned(source, target):
    x, y = (Samples.read(pa.table(list(X.T), names=names.split(",")), None, "source") for names in (source, target))
    return y.aligned_to(x, by_position=True)


@pytest.mark.parametrize(("source", "target"), [("Lat,Lon", "lon,lat"), ("x,X", "X,x"), ("PC 1,PC 2", "pc_2,pc_1")])
def test_columns_are_matched_by_name(source, target):
    samples = aligned(source, target)
    assert (samples.values.tolist(), samples.names) == (X[:, ::-1].tolist(), target.split(",")[::-1])


@pytest.mark.parametrize(("source", "target"), [("lat,lon", "Longitude,Latitude"), ("a,b", "b,c")])
def test_names_that_match_only_across_are_refused(source, target):
    with pytest.raises(MongeError, match="stand in different places"):
        aligned(source, target)


@pytest.mark.parametrize(("source", "target"), [("lat,lon", "latitude,longitude"), ("x1,x10", "y10,y1")])
def test_other_names_keep_their_order(source, target):
    assert aligned(source, target).values.tolist() == X.tolist()


@pytest.mark.parametrize(
    ("header", "keys"), [(True, []), (False, ["data.source_columns=2-", "data.target_columns=2,3"])]
)
def test_fit_says_what_it_read_and_apply_reads_the_same(cli, tmp_path, header, keys):
    source = saved(tmp_path / "s.txt", {"id": COUNT} | AB, header)
    target = saved(tmp_path / "t.csv", {"id": COUNT, "a": X[:, 0] + 2, "b": X[:, 1]}, header)
    output = cli("fit", source, target, "--out", tmp_path / "run", "train.steps=2", *keys)
    assert f"source: 200 rows, 2 columns ({'a, b); left out: id' if header else 'column 2, column 3); left'}" in output
    assert "left out" in monge_dist.load(tmp_path / "run").report["notes"][0]
    for columns in ({"id": SHUFFLED} | AB, AB):
        new = saved(tmp_path / "new.txt", columns, header)
        assert "wrote 200 rows" in cli("apply", tmp_path / "run", new, "--out", out := tmp_path / f"{len(columns)}.npy")
        assert np.abs(np.load(out) - X - [2, 0]).mean() < 0.3


def test_an_older_map_reads_the_id_that_it_was_trained_with(tmp_path):
    sheet = open_sheet(saved(tmp_path / "t.parquet", {"id": COUNT, "embedding": WIDE.tolist(), "url": ["x"] * ROWS}))
    assert as_fitted(sheet, None, None, 17).whole().tolist() == np.column_stack([COUNT, WIDE]).tolist()
    assert as_fitted(sheet, None, None, 16).whole().tolist() == WIDE.tolist()
    with pytest.raises(MongeError, match="has 16 columns, and the map takes 17"):
        as_fitted(sheet, None, [], 17)
    named = open_sheet(saved(tmp_path / "t.csv", {"Unnamed: 0": COUNT} | AB))
    assert as_fitted(named, ["Unnamed: 0", "a", "b"], None, 3).dim == 3


@pytest.mark.parametrize(
    ("name", "columns"),
    [
        ("e.parquet", {"id": COUNT, "embedding": WIDE.tolist(), "score": X[:, 0], "caption": ["a dog"] * ROWS}),
        ("e.csv", {"label": COUNT % 3, "score": X[:, 0]} | {f"e{n}": values for n, values in enumerate(WIDE.T)}),
    ],
)
def test_embeddings_are_read_without_what_stands_beside_them(cli, tmp_path, name, columns):
    file = saved(tmp_path / name, columns)
    cli("shards", "build", "--text-emb", file, "--image-emb", file, "--unpaired", "--out", tmp_path / "shards")
    stored = read(tmp_path / "shards", "text")["text"]
    np.testing.assert_allclose(np.sort(stored, axis=0), np.sort(WIDE, axis=0), atol=2e-3)


def test_embeddings_that_are_in_doubt_are_refused(tmp_path):
    with pytest.raises(MongeError, match=r"several sets of vectors \(text, image\)"):
        open_embeddings(saved(tmp_path / "e.parquet", {"text": WIDE.tolist(), "image": WIDE.tolist()}))
    np.save(tmp_path / "e.npy", WIDE[0])
    with pytest.raises(MongeError, match="one number in each row"):
        open_embeddings(tmp_path / "e.npy")


def test_a_bare_network_onto_atoms_gets_a_note_and_no_estimate():
    x, y = normal(400, 2), np.repeat([[-1.0, 0], [1, 0]], 200, axis=0)
    report = monge_dist.fit(x, y, settings=BARE | {"train.steps": 100}).report
    assert not {"estimated_error_percent", "estimated_error_high"} & set(report)
    assert "has atoms" in report["notes"][-1]


def test_rounded_or_repeated_rows_are_no_atoms():
    values = torch.randn(20_000, 1, generator=torch.Generator().manual_seed(0))
    assert not has_distant_atoms(values.round(decimals=2))
    assert not has_distant_atoms(torch.tensor(WIDE).repeat(3, 1))
    assert has_distant_atoms(values.round())
