import pytest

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
