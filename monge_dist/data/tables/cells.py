"""What the text of a cell, or the name of a column, says."""

import re
import unicodedata
from collections.abc import Sequence

_NUMBER = re.compile(r"[+-]?((\d++[.,]?+\d*+|[.,]\d++)(e[+-]?\d++)?|nan|inf|infinity)", re.IGNORECASE | re.ASCII)
_WHOLE = re.compile(r"[+-]?\d{1,18}", re.ASCII)
_MISSING = re.compile(r"\W*+|NA|NaT|<NA>|(?i:n/a|n\.a\.|null|none|missing|nan|#n/?[advb]|#[\w/¡¿]++[!?])|Err:\d++")
# A number as a spreadsheet shows it: $5, (5), 1,234.5 or −5. The date 01.02.2024 is none.
_SHOWN = r"(?!\d\d?\.\d\d?\.\d\d)\W*+\d[\d.,'’\s]*+((?i:[ed])\W?\d++)?[^\w%]*+"
_SHOWN_NUMBER = re.compile(_SHOWN)
# Also 5 kg, USD 5 and tensor(0.5), but not 5.jpg.
_QUANTITY = re.compile(rf"(?!.*\.[A-Za-z]\w++$)([A-Z]{{3}} |[A-Z]{{1,2}}(?=\$)|[\w.]++(?=\())?{_SHOWN}[^\d\s]{{0,7}}")
_SEVERAL_NUMBERS = re.compile(
    r"([\w.]++\()?[\s\[({]*+[-+]?\d[\d.e+-]*+[\s,;|]++[-+]?\d[\d.e+-]*+([\s,;|]++[-+]?\d|[\])}]|$)"
)
_LABEL = re.compile(
    r"(?i:#|(row|obs|sample|line)?[ _.]?(id|idx|index|uid|uuid)|(row|line)[ _.]?(n[or]\.?|num|number|names?)"
    r"|.*[ _.-](id|idx)|id[ _.].*|unnamed: ?[\d.]+|level_\d+|__index_level_\d+__|\.\.\.1)|.*[a-z](Id|ID)"
)
_LEAST_SHARE_OF_NUMBERS = 0.1


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def number(cell: str) -> float:
    """Of a cell that `is_number`, whose decimal mark may be a comma."""
    return float(cell.replace(",", "."))


def is_whole(cell: str) -> bool:
    return bool(_WHOLE.fullmatch(cell))


def is_missing(cell: str) -> bool:
    return bool(_MISSING.fullmatch(cell))


def is_word(cell: str) -> bool:
    """Neither a number in any spelling nor a mark for a missing one, so it can be a column's name."""
    return not (is_number(cell) or is_missing(cell) or _SHOWN_NUMBER.fullmatch(cell))


def is_text(column: Sequence[str]) -> bool:
    """As against numbers, even ones that cannot be read. Those must be refused, and not left out."""
    if all(map(is_number, column)):
        return False
    filled = [cell for cell in column if not is_missing(cell)]
    numbers = sum(
        not is_word(cell) or bool(_QUANTITY.fullmatch(cell) or _SEVERAL_NUMBERS.match(cell)) for cell in filled
    )
    return numbers < _LEAST_SHARE_OF_NUMBERS * len(filled)


def is_label(name: str) -> bool:
    """Whether people and programs give this name to an id or an index."""
    return bool(_LABEL.fullmatch(name[-100:]))


def is_date(name: str) -> bool:
    return plain(name) in ("date", "datetime", "timestamp")


def plain(name: str) -> str:
    """Without case, spacing, NumPy's comment sign, and the apostrophe that keeps a name from being a formula."""
    return re.sub(r"[\s_.]", "", unicodedata.normalize("NFKC", name).casefold()).lstrip("#'")


def are_among(wanted: Sequence[str], names: Sequence[str]) -> bool:
    return bool(wanted) and set(map(plain, wanted)) <= set(map(plain, names))


def shown(cell: str) -> str:
    return repr(cell if len(cell) <= 60 else f"{cell[:60]}…")


def listed(names: Sequence[str]) -> str:
    texts = [name if name.isprintable() and len(name) <= 60 else shown(name) for name in names[:10]]
    return ", ".join(texts) + (f", … ({len(names):,} in all)" if len(names) > len(texts) else "")
