import numpy as np
import pyarrow as pa
import pytest
import torch
from pyarrow import parquet
from safetensors.torch import load_file, save_file

from monge_dist import MongeError
from monge_dist.data.storage import Location
from monge_dist.data.tables import Table, open_table, table_writer
from monge_dist.data.tables.table import is_finite, is_nonzero

VALUES = np.array([[1.5, -2], [0.25, 1000], [3, 4.125]])


def read(path):
    table = open_table(path)
    return np.concatenate(list(table.chunks())), table.names


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("1.5,-2\n0.25,1e3\n3,4.125", None),
        ("a,b\n1.5,-2\n0.25,1000\n3,4.125\n", ["a", "b"]),
        ("\ufeffa,b\r\n1.5,-2\r\n0.25,1000\r\n3,4.125\r\n", ["a", "b"]),
        ("\ufeff1.5,-2\n0.25,1000\n3,4.125\n", None),
        ("a;b\n1,5;-2\n0,25;1000\n3;4,125\n", ["a", "b"]),
        ("a\tb\n1.5\t-2\n0.25\t1000\n3\t4.125\n", ["a", "b"]),
        ("1.5 -2\n0.25 1000\n3 4.125\n", None),
        ("\n\na, b\n\n1.5, -2\n,\n  \n0.25, 1000\n3, 4.125\n\n", ["a", "b"]),
        ("My export\n\na,b\n1.5,-2\n0.25,1000\n3,4.125\n", ["a", "b"]),
        ("a,b\nm,kg\n1.5,-2\n0.25,1000\n3,4.125\n", ["a", "b"]),
        ("My export;\na;b\n1,5;-2\n0,25;1000\n3;4,125\n", ["a", "b"]),
        ('"a","b"\n"1,5","-2"\n"0,25","1000"\n"3","4,125"\n', ["a", "b"]),
        ("a,b,\n1.5,-2,\n0.25,1000,\n3,4.125,\n", ["a", "b"]),
        (",a,b\n0,1.5,-2\n1,0.25,1000\n2,3,4.125\n", ["a", "b"]),
        ("0,1\n1.5,-2.0\n0.25,1000.0\n3.0,4.125\n", ["0", "1"]),
    ],
)
def test_csv_as_people_save_it(tmp_path, text, names):
    (tmp_path / "t.CSV").write_bytes(text.encode())
    values, found_names = read(tmp_path / "t.CSV")
    assert values.tolist() == VALUES.tolist()
    assert found_names == names


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("a,b\n", "no rows of numbers"),
        ("a,city\n1,Rome\n2,Oslo\n", "row 2, column 'city' holds 'Rome'"),
        ("1,Rome\n2,Oslo\n", "row 1, column 2 holds 'Rome'"),
        ("a,b\n1,2\n3,\n", "row 2, column 'b' is empty or NaN"),
        ("a,b\n1,2\ninf,4\n", "row 2, column 'a' is infinite"),
        ("a,b\n1,2\n1,2\n1,2,3\n", "Expected 2 columns, got 3"),
        (",a,b\n0,1.5,2\n1,,\n2,3.5,4\n", "row 2, column 'a' is empty or NaN"),
        ('a\n1.5\n""\n2.5\n', "column 'a' holds"),
        ("0,1,2\n5,6,7\n8,9,9\n", "a header or data"),
        ("a,b\nNA,NA\n1,2\n", "column 'a' holds 'NA'"),
        ("1,05\n2,25\n", "decimal commas"),
        ("a\n1,5\n2,25\n", "decimal commas"),
        ("a\tb\n1,500\t2\n", "decimals or thousands"),
    ],
)
def test_bad_csv_is_named(tmp_path, text, message):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(MongeError, match=f"t.csv.*{message}"):
        read(tmp_path / "t.csv")


@pytest.mark.parametrize("array", [VALUES, np.asfortranarray(VALUES), VALUES.astype(">f4"), np.arange(4)])
def test_npy_layouts(tmp_path, array):
    np.save(tmp_path / "t.npy", array)
    assert read(tmp_path / "t.npy")[0].tolist() == array.reshape(len(array), -1).tolist()


def test_npy_that_is_pickled_or_cut_is_refused(tmp_path):
    file = tmp_path / "t.npy"
    np.save(file, np.array([{}, {}]))
    with pytest.raises(MongeError, match="type object"):
        read(file)
    np.save(file, VALUES)
    file.write_bytes(file.read_bytes()[:-4])
    with pytest.raises(MongeError, match="cut short"):
        read(file)


def test_bf16_safetensors_and_parquet_lists(tmp_path):
    save_file({"x": torch.tensor(VALUES).bfloat16()}, tmp_path / "t.safetensors")
    parquet.write_table(pa.table({"embedding": VALUES.tolist()}), tmp_path / "t.parquet")
    assert read(tmp_path / "t.safetensors")[0].tolist() == read(tmp_path / "t.parquet")[0].tolist() == VALUES.tolist()


@pytest.mark.parametrize(
    ("suffix", "load"),
    [
        ("npy", np.load),
        ("safetensors", lambda path: load_file(path)["values"]),
        ("parquet", lambda path: np.array(parquet.read_table(path))),
        ("csv", lambda path: np.loadtxt(path, delimiter=",", skiprows=1)),
        ("tsv", lambda path: np.loadtxt(path, delimiter="\t", skiprows=1)),
    ],
)
def test_other_programs_read_what_is_written(tmp_path, suffix, load):
    path = tmp_path / f"t.{suffix}"
    table = Table("values", 2, ["a", "b"], lambda: iter([VALUES[:2], VALUES[2:]]), 3)
    table_writer(Location.of(path))(table, np.dtype("f4"))
    assert load(path).tolist() == read(path)[0].tolist() == VALUES.tolist()


def test_a_column_name_stays_text_in_a_spreadsheet(tmp_path):
    table = Table("values", 2, ["=1+1", "b,c"], lambda: iter([VALUES]), 3)
    table_writer(Location.of(tmp_path / "t.csv"))(table, np.dtype("f4"))
    assert (tmp_path / "t.csv").read_text().splitlines()[0] == '\'=1+1,"b,c"'


@pytest.mark.parametrize("header", ["2019,2020", "x,2020"])
def test_a_header_of_years_is_no_data_row(tmp_path, header):
    (tmp_path / "t.csv").write_text(header + "\n" + "0.5,1.5\n" * 10)
    values, names = read(tmp_path / "t.csv")
    assert (len(values), names) == (10, header.split(","))


def test_wanted_columns_are_picked_past_a_text_column(tmp_path):
    (tmp_path / "t.csv").write_text("id,B,a\nu1,2,1\n")
    parquet.write_table(pa.table({"id": ["u1"], "B": [2], "a": [1]}), tmp_path / "t.parquet")
    for name in ("t.csv", "t.parquet"):
        assert open_table(tmp_path / name, ["a", "b"]).whole().tolist() == [[1, 2]]


def test_every_half_precision_value_is_classed_as_numpy_does():
    values = np.arange(2**16, dtype=np.uint16).view(np.float16)
    for rows in (values[:, None], np.stack([np.zeros_like(values), values], axis=1)):
        assert (is_finite(rows) == np.isfinite(values)).all()
        assert (is_nonzero(rows) == (values != 0)).all()
