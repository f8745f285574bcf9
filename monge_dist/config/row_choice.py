"""A choice of a table's rows, as users write it: `day=2`, `day=3,7` or `day!=4`."""

from typing import NamedTuple

from monge_dist.config.errors import MongeError


class RowChoice(NamedTuple):
    column: str
    is_negated: bool
    values: str

    @staticmethod
    def of(text: str) -> "RowChoice":
        name, mark, values = text.partition("=")
        if not mark:
            raise MongeError(f"{text!r} chooses no rows; write it as day=2, day=3,7 or day!=4")
        return RowChoice(name.removesuffix("!").strip(), name.endswith("!"), values)

    def opposite(self) -> "RowChoice":
        return self._replace(is_negated=not self.is_negated)

    def __str__(self) -> str:
        return f"{self.column}{'!' * self.is_negated}={self.values}"
