"""What the first rows of an input hold: enough to choose a model, to check the options, and to show the user."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from monge_dist.core.ragged import Rows, row_count
from monge_dist.data.sources.unit import Tally, Unit

_EXAMPLES = 3
_ENOUGH_ROWS = 512


@dataclass
class Glimpse:
    kinds: set[frozenset[str]] = field(default_factory=set)  # the fields that rows have together
    dims: dict[str, int] = field(default_factory=dict)  # of stored embeddings
    examples: dict[str, str] = field(default_factory=dict)  # captions, by their image's name
    skipped: Tally = field(default_factory=Tally)

    def look_at(self, units: Iterable[Unit]) -> None:
        """The start of the first that has rows."""
        for unit in units:
            seen = 0
            for rows in filter(row_count, unit.chunks(self.skipped)):
                self._note(rows)
                if (seen := seen + row_count(rows)) >= _ENOUGH_ROWS or "caption" in rows:
                    break
            if seen:
                return

    def has(self, *fields: str) -> bool:
        """Any of them."""
        return any(not kind.isdisjoint(fields) for kind in self.kinds)

    def _note(self, rows: Rows) -> None:
        captions = np.asarray(rows.get("caption", []))
        self.kinds.add(frozenset(name for name in rows if name != "caption" or any(captions)))
        self.dims |= {name: np.asarray(rows[name]).shape[1] for name in ("image", "text") if name in rows}
        for number, caption in enumerate(captions):
            if len(self.examples) == _EXAMPLES:
                break
            name = np.asarray(rows["key"])[number] if "key" in rows else f"row {number + 1}"
            if caption:
                self.examples.setdefault(name + " (no image)" * rows.keys().isdisjoint(["photo", "image"]), caption)
