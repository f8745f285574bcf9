import io
from collections import Counter
from random import Random

import numpy as np
import pyarrow as pa
import pytest
import torch
from pyarrow import parquet
from safetensors.torch import load_file, save_file
from scipy import sparse

from monge_dist import MongeError
from monge_dist.data.storage import Location
from monge_dist.data.tables import Table, csv_files, open_table, table_writer
from monge_dist.data.tables.table import is_finite, is_nonzero
from scripts.fuzz_tables import CHECKS

TENSOR = pa.FixedShapeTensorArray.from_numpy_ndarray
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
        ('"a" "b"\n"1" 1.5 -2\n"2" 0.25 1000\n"3" 3 4.125\n', ["a", "b"]),
        ("a\tb\nx\t1.5\t-2\ny\t0.25\t1000\nz\t3\t4.125\n", ["a", "b"]),
        ("# a b\n  1.5     -2\n  0.25  1000\n  3  4.125 \n# the end of it\n", ["a", "b"]),
        ("# made today\n# a,b\n1.5,-2\n0.25,1000\n3,4.125\n", ["a", "b"]),
        ("sep=;\na;b\n1.5;-2\n0.25;1000\n3;4.125\n", ["a", "b"]),
        ("Rate,0.5\n\na,b\n1.5,-2\n0.25,1000\n3,4.125\n", ["a", "b"]),
        ("a,b\n1.5,-2,\n0.25,1000,\n3,4.125,\n", ["a", "b"]),
        ('a,note,b\n1.5,"one,\ntwo",-2\n0.25,a 5" disk,1000\n3,,4.125\n', ["a", "b"]),
        ("Rome,1.5,-2\nOslo,0.25,1000\nBern,3,4.125\n", None),
        (",,a,b\n0,0,1.5,-2\n0,1,0.25,1000\n1,0,3,4.125\n", ["a", "b"]),
        (",0,1\n0,1.5,-2\n1,0.25,1000\n2,3,4.125\n", ["0", "1"]),
        ("id,1,2\nx,1.5,-2\ny,0.25,1000\nz,3,4.125\n", ["1", "2"]),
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
        ("a,b\n1,2\n\n3,Rome\n", "row 4, column 'b' holds 'Rome'"),
        ("a,b\n1,5 kg\n2,6 kg\n", "row 2, column 'b' holds '5 kg'"),
        ('a,b\n1,"[0.5, -1.5]"\n2,"[2.5, 1]"\n', "row 2, column 'b' holds"),
        ("a,b\n1,tensor(0.5)\n2,tensor(1.5)\n", "row 2, column 'b' holds"),
        ("1,5 -2,5\n3,5 -4,5\n", "row 1, column 2 holds"),
        ("u1,,\nu2,1.5,2\nu3,2.5,2\n", "row 1, column 2 is empty"),
        ("3.5\n1.5,2\n2.5,3\n4.5,5\n", "row 1 has 1 cells"),
        ("a,b\n1.5,2\na,b\n2.5,3\n3.5,4\n", "row 3, column 'a' holds 'a'"),
        ("a,b\n1.5,2,3\n2.5,3,4\n", "the header in line 1 has 2 cells"),
        ('a,b\n1,x\n2,"y\n3,z"\n4,w\n', "quotation mark before 'y"),
        ("1.234;2.345\n3.456;987\n", "point in 1.234 may mark decimals or thousands"),
        ("a\tb\n1.234\t2.345\n3.456\t987\n", "point in 1.234 may mark decimals or thousands"),
        ("a;b\n1.234;2,5\n987;3,5\n", "row 2, column 'a' holds '1.234'"),
        ("0\n0.5\n1.5\n", r"line 1 \(0\) may be a header or data"),
        ("0,1\n0.5,0.25\n1.5,2.5\n", "a header or data"),
        ("3,7\n" + "0.5,1.5\n" * 10, "a header or data"),
        ("id,city\n1,Rome\n2,Oslo\n", r"no coordinates, only id \(an id or an index\), city \(text\)"),
        ("a,b\n1,2\n3,\n", "row 2, column 'b' is empty or NaN"),
        ("a,b\n1,2\ninf,4\n", "row 2, column 'a' is infinite"),
        ("a,b\n1,2\n1,2\n1,2,3\n", "row 4 has 3 cells, and the others have 2"),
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


@pytest.mark.parametrize("cell", ["#DIV/0!", "$5", '"1,234.5"', "NA", "5 kg"])
@pytest.mark.parametrize("rest", ["", ",2.5"])
def test_a_damaged_first_row_is_not_taken_for_a_header(tmp_path, cell, rest):
    (tmp_path / "t.csv").write_text(f"{cell}{rest}\n" + f"0.5{rest}\n" * 12)
    with pytest.raises(MongeError, match=r"row 1, column 1 holds|line 1 \(5 kg\) may be"):
        read(tmp_path / "t.csv")


@pytest.mark.parametrize("first", [[7, 3], [5], [0, 0], [1, 2.5]])
def test_whole_numbers_above_fractions_are_data(tmp_path, first):
    rows = [first, *[[0.5] * len(first)] * 12]
    np.savetxt(tmp_path / "t.csv", rows, "%g", ",")
    assert read(tmp_path / "t.csv")[0].tolist() == rows


def test_wanted_names_settle_a_doubtful_header(tmp_path):
    (tmp_path / "t.csv").write_text("0\n0.5\n1.5\n")
    assert open_table(tmp_path / "t.csv", ["0"]).whole().tolist() == [[0.5], [1.5]]


@pytest.mark.parametrize("check", [check for checks in CHECKS.values() for check in checks])
@pytest.mark.filterwarnings("ignore")
def test_tables_written_in_many_ways_and_damaged_in_many(tmp_path, check):
    outcomes = Counter(check(tmp_path, Random(seed)) for seed in range(150))
    assert outcomes["in doubt"] < 15


def test_a_long_cell_is_read_past_or_named(tmp_path):
    (tmp_path / "t.csv").write_text(f"a,note\n1.5,{'word ' * 40_000}\n2.5,short\n")
    assert read(tmp_path / "t.csv")[0].tolist() == [[1.5], [2.5]]
    (tmp_path / "t.csv").write_text(f"a,b\n1.5,{'x' * 200_000}\n2.5,1\n3.5,2\n")
    with pytest.raises(MongeError, match=r"row 2, column 'b' holds 'x{60}…'"):
        read(tmp_path / "t.csv")


@pytest.mark.parametrize("rows_before", [0, 30_000])
def test_a_line_past_the_limit_is_refused_without_reading_it_all(tmp_path, monkeypatch, rows_before):
    file = io.BytesIO(b"1.5,2\n" * rows_before + b"1.5," * 2**23)
    file.close = lambda: None
    monkeypatch.setattr(Location, "open", lambda _: file.seek(0) or file)
    with pytest.raises(MongeError, match="a line of more than 1 MiB"):
        read(tmp_path / "t.csv")
    assert file.tell() < 2**23


def test_cells_that_span_lines_are_not_cut_between_blocks(tmp_path, monkeypatch):
    (tmp_path / "t.csv").write_text("a,note\n" + "".join(f'{n}.5,"one\ntwo\nthree"\n' for n in range(200)))
    monkeypatch.setattr(csv_files, "_BLOCK_BYTES", 101)
    assert read(tmp_path / "t.csv")[0][:, 0].tolist() == [n + 0.5 for n in range(200)]


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("t.txt", np.savetxt),
        ("t.npz", np.savez_compressed),
        ("t.npz", lambda path, x: np.savez(path, x=x, label=[0, 1, 0], names=np.array([{}]), version=2)),
        ("t.npz", lambda path, x: sparse.save_npz(path, sparse.csc_matrix(x))),
        ("t.npy", lambda path, x: np.save(path, x[:, None])),
        ("t.npy", lambda path, x: np.save(path, np.asfortranarray(x[:, :, None, None]))),
        ("t.npy", lambda path, x: np.save(path, np.rec.fromarrays([[5, 3, 9], *x.T], names="id,a,b"))),
        ("t.parquet", lambda path, x: parquet.write_table(pa.table({"x": x[:, None].tolist()}), path)),
        ("t.parquet", lambda path, x: parquet.write_table(pa.table({"x": TENSOR(x)}), path)),
    ],
)
def test_other_ways_to_save_a_matrix(tmp_path, name, save):
    save(tmp_path / name, VALUES)
    assert read(tmp_path / name)[0].tolist() == VALUES.tolist()


@pytest.mark.parametrize("lists", [[[1.5, 2], [3.5], [4, 5, 6]], [[1.5, 2], None], [None, [1.5, 2]]])
def test_lists_of_unequal_length_are_refused(tmp_path, lists):
    parquet.write_table(pa.table({"x": lists}), tmp_path / "t.parquet")
    with pytest.raises(MongeError, match="column 'x' holds lists that differ in length"):
        read(tmp_path / "t.parquet")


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
