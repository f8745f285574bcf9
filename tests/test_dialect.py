import pytest

from monge_dist.data.tables import open_table
from monge_dist.data.tables.dialect import DELIMITERS, find_delimiter


@pytest.mark.parametrize(
    ("line", "delimiter"),
    [
        ("{n},5;2,25", ";"),
        ('"{n},5","2,25"', ","),
        ('{n}.jpg,"a dog; a cat"', ","),
        ("{n}.jpg#0\ta dog , running", "\t"),
        ("a dog, running\thttps://example.org/{n}.jpg?w=3;h=4", "\t"),
        ("{n}.jpg| 0| a dog, running", "|"),
        ("a dog number {n}", None),
    ],
)
def test_the_delimiter_is_found_below_a_title(line, delimiter):
    assert find_delimiter(["Results; May, 2024\n", "\n", *(line.format(n=n) + "\n" for n in range(9))]) == delimiter


@pytest.mark.parametrize(("line", "delimiter"), [("  {n}.5   -2.25", " "), ("{n}.5, -2.25", ","), ("{n}.5", None)])
def test_spaces_separate_only_where_they_may(line, delimiter):
    assert find_delimiter([line.format(n=n) for n in range(9)], DELIMITERS + " ") == delimiter


@pytest.mark.parametrize(
    ("text", "names", "values"),
    [
        ("a,b,\n0,4.5,3,\n1,8.5,2,\n", ["a", "b"], [[4.5, 3], [8.5, 2]]),
        ("a;\n0;5.5;\n1;7.25;\n", ["a"], [[5.5], [7.25]]),
        ("My export\n3.5,8,\n2.5,9.5,\n", None, [[3.5, 8], [2.5, 9.5]]),
        ("My export\nPC_1\n0 7.5\n1 5.5\n", ["PC_1"], [[7.5], [5.5]]),
        ("Results of May, 2024\n\nRome,1.5\nOslo,2.5\n", None, [[1.5], [2.5]]),
        ("Results of May, 2024\ncity,a\nRome,1.5\nOslo,2.5\n", ["a"], [[1.5], [2.5]]),
        ("New York,2024\n\nRome,2023\n\nOslo,2021\n", None, [[2024], [2023], [2021]]),
        ("1.5, 2024-01-01 12:00:00\n2.5, 2024-01-02 12:00:00\n", None, [[1.5], [2.5]]),
        ("# by the lab\n\n1.5 2 3 4\n2.5 1 1 1\n", None, [[1.5, 2, 3, 4], [2.5, 1, 1, 1]]),
    ],
)
def test_row_names_dated_titles_and_spaces_after_separators(tmp_path, text, names, values):
    (tmp_path / "table.csv").write_text(text)
    table = open_table(tmp_path / "table.csv")
    assert (table.names, table.whole().tolist()) == (names, values)
