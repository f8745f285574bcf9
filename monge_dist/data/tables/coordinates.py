"""Which columns are coordinates. A column is left out for its name or its type; its values alone only raise a doubt.

The functions give the reason for each column that is left out, by the column's place.
"""

import re
from collections import Counter
from collections.abc import Callable

import numpy as np

from monge_dist.config.errors import MongeError
from monge_dist.data.tables.cells import is_date, is_label, listed, plain
from monge_dist.data.tables.sheet import DATES, INDEX, Sheet
from monge_dist.data.tables.table import Table

_BESIDE_VECTORS = "beside the vectors"
_LEAST_ROWS_TO_DOUBT = 8
_LEAST_NUMBERED_COLUMNS = 8


def not_numbers(sheet: Sheet) -> dict[int, str]:
    return {n: column.other for n, column in enumerate(sheet.columns) if column.other}


def not_coordinates(sheet: Sheet) -> dict[int, str]:
    if sheet.vectors:
        return {n: _BESIDE_VECTORS for n in range(sheet.count) if n not in sheet.vectors}
    whole = [n for n, column in enumerate(sheet.columns) if column.whole_numbers is not None]
    named = {n: kind for n in whole for is_so, kind in ((is_label, INDEX), (is_date, DATES)) if is_so(sheet.name(n))}
    return {n: str(kind.other) for n, kind in named.items()} | not_numbers(sheet)


def not_embeddings(sheet: Sheet) -> dict[int, str]:
    """Where most columns are headed e0, e1, e2 and so on, any other one is about the rows."""
    stems = [match[1] if (match := re.fullmatch(r"(\D*+)\d++", name)) else None for name in sheet.names or [""]]
    stem, count = Counter(stems).most_common(1)[0]
    is_series = stem is not None and not sheet.vectors and count >= max(_LEAST_NUMBERED_COLUMNS, sheet.count / 2)
    return {n: _BESIDE_VECTORS for n, own in enumerate(stems) if is_series and own != stem} | not_coordinates(sheet)


def refuse_doubtful(sheet: Sheet, kept: list[int], key: str | None = None) -> None:
    """`key` is the setting that names the coordinates, where there is one."""
    if len(kept) < 2:
        return
    if sheet.vectors:
        advice = f"choose with {key}={sheet.name(kept[0])}" if key else "save one of them alone"
        raise MongeError(f"{sheet.origin} has several sets of vectors ({listed([*map(sheet.name, kept)])}); {advice}")
    has_fractions = any(sheet.columns[n].whole_numbers is None for n in kept)
    for n in kept:
        values = sheet.columns[n].whole_numbers
        if values is None or len(values) < _LEAST_ROWS_TO_DOUBT:
            continue
        steps = np.diff(values)
        could_be_keys = n == kept[0] and ((steps > 0).all() or (has_fractions and len(set(values)) == len(values)))
        if (steps == 1).all() or could_be_keys:
            others = _spans([other for other in kept if other != n])
            advice = f"leave it out with {key}={others}, or use it with {key}={_spans(kept)}" if key else "remove it"
            raise MongeError(
                f"{sheet.origin}: {listed([sheet.name(n)])} holds {', '.join(f'{v:.15g}' for v in values[:3])}, …, "
                f"so it may be an id or an index, and no coordinate; {advice}"
            )


def certain_table(sheet: Sheet, rule: Callable[[Sheet], dict[int, str]] = not_coordinates) -> Table:
    refuse_doubtful(sheet, sheet.besides(reasons := rule(sheet)))
    return sheet.without(reasons)


def as_fitted(sheet: Sheet, names: list[str] | None, left_out: list[str] | None, dim: int) -> Table:
    """The columns that a map reads, from what it knows of its source. Older maps do not say what was `left_out`."""
    if names and sheet.names and sheet.names[: len(names)] == names and not sheet.vectors:  # even if some recur
        return sheet.only(list(range(len(names))), "not read by the map")
    if names and sheet.names and (not sheet.vectors or sheet.has(names)):
        return sheet.only(sheet.find(names), "not read by the map")
    omitted = set(left_out or ())
    as_before = {n: "as in training" for n in range(sheet.count) if not names and sheet.name(n) in omitted}
    choices = [not_coordinates(sheet) | as_before, not_coordinates(sheet), not_embeddings(sheet)]
    if left_out is None:
        choices.insert(0, not_numbers(sheet))
    fitting = (r for r in choices if sum(sheet.vectors.get(n, 1) for n in sheet.besides(r)) == dim)
    table = sheet.without(next(fitting, not_coordinates(sheet)))
    table.require_dim(dim)
    return table


def matching_order(source: list[str], target: list[str]) -> list[int] | None:
    """Where each of the source's columns is in the target, if the two have the same names."""
    for spelled in (str, plain):
        places = {spelled(name): n for n, name in enumerate(target)}
        if len(places) == len(target) and sorted(places) == sorted(map(spelled, source)):
            return [places[spelled(name)] for name in source]
    return None


def crossed_pair(source: list[str], target: list[str]) -> tuple[str, str] | None:
    """Two names that are alike, as lat and latitude are, but stand in different places."""
    own, other = (list(map(_stems, names)) for names in (source, target))
    strays = [n for n, (a, b) in enumerate(zip(own, other, strict=True)) if a[0] not in b and b[0] not in a]
    for first, second, order in ((own, other, 1), (other, own, -1)):
        places = {first[n][0]: n for n in strays}
        for pair in ((places[stem], m)[::order] for m in strays for stem in second[m] if stem in places):
            return source[pair[0]], target[pair[1]]
    return None


def _stems(name: str) -> list[str]:
    """The name, then what it may be shortened to."""
    whole = plain(name)
    return [whole, *(whole[:end] for end in range(3, min(len(whole), 30)) if whole[end].isalpha())]


def _spans(columns: list[int]) -> str:
    runs = np.split(np.array(columns) + 1, np.flatnonzero(np.diff(columns) != 1) + 1)
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
