"""Which character separates the cells of a text table, by CleverCSV's measure of consistency."""

import re
from collections.abc import Sequence

DELIMITERS = "\t;|,"  # in a tie, the first wins
_SCORED_LINES = 40
_PAST_THE_FIRST_CELLS = re.compile(r"^((?:[^\t;|,]*+[\t;|,]){40}).*")
_LONG_CELL = re.compile(r'([^\t;|,"]{100})[^\t;|,"]++')


def find_delimiter(lines: Sequence[str], among: str = DELIMITERS) -> str | None:
    """`lines` are a file's first. The later half counts, which is past any title. None means one column.

    A space in `among` stands for a run of them.
    """
    lines = [line for line in lines if line.strip(f" \r\n{DELIMITERS}")]
    later = [re.sub(" {2,}", " ", line.strip(" \r\n")) for line in lines[len(lines) // 2 :][-_SCORED_LINES:]]
    candidates = [mark for mark in among if 3 * sum(mark in line for line in later) > len(later)]
    unquoted = [re.sub('"[^"]*"', "", line) for line in later]
    if " " in candidates and any(3 * sum(f"{mark} " in line for line in unquoted) > len(later) for mark in DELIMITERS):
        candidates.remove(" ")  # it only follows the separator
    if len(candidates) < 2:
        return next(iter(candidates), None)
    if "\t" in candidates and all(re.search("[^;|,]\t", line) for line in later):  # no text has a tab in every line
        return "\t"

    from clevercsv.consistency import ConsistencyDetector
    from clevercsv.dialect import SimpleDialect

    # Its work grows with the text, and a line's start tells as much as the whole.
    text = "\n".join(_LONG_CELL.sub(r"\1", _PAST_THE_FIRST_CELLS.sub(r"\1", line)) for line in later)
    dialects = [SimpleDialect(mark, quote, "") for mark in candidates for quote in ('"', "")]
    scores = ConsistencyDetector().compute_consistency_scores(text.replace("\0", ""), dialects)
    return max(dialects, key=lambda dialect: scores[dialect].Q or 0).delimiter
