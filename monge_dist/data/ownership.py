"""Which files in a folder are this program's. It replaces and removes no others.

A name is recorded before its file is written, as an empty file in a hidden folder. Such a record needs no lock, is
whole after a kill at any moment, and works on an object store too.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from monge_dist.config.errors import MongeError
from monge_dist.data.storage import Location, final_name

RECORDS_NAME = ".monge-dist"
_SUFFIX = ".own"  # so that no search for *.json or *.png finds a record


@dataclass(frozen=True)
class Ledger:
    folder: Location
    proven: Callable[[], Iterable[str]] = tuple  # keys of files with no record, whose content shows whose they are
    key: Callable[[str], str] = str  # of a file's name: one record can stand for many files
    kept_in: Location | None = None  # unless that is the folder itself

    def recorded(self) -> set[str]:
        return {name.removesuffix(_SUFFIX) for name in self._records.sizes() if name.endswith(_SUFFIX)}

    def record(self, *keys: str) -> None:
        recorded = self.recorded()
        for key in (key for key in keys if key not in recorded):
            (self._records / f"{key}{_SUFFIX}").touch()

    def sort(self) -> tuple[set[str], set[str]]:
        """The names in the folder: ours, with their drafts, and the others."""
        names = self.folder.sizes().keys() - {RECORDS_NAME}  # first, since a record is older than its file
        keys = self.recorded().union(self.proven())
        own = {name for name in names if self.key(final_name(name)) in keys}
        return own, names - own

    def claim(self, *names: str) -> None:
        """Before these are written. Refuses if one of them is someone else's."""
        if taken := sorted(self.sort()[1].intersection(names)):
            raise not_ours(self.folder / taken[0])
        self.record(*self.proven(), *map(self.key, names))

    def remove(self, is_obsolete: Callable[[str], bool]) -> None:
        """Those of our files, and then their records."""
        obsolete = set(filter(is_obsolete, own := self.sort()[0]))
        for name in obsolete:
            (self.folder / name).remove()
        gone, left = ({self.key(final_name(name)) for name in names} for names in (obsolete, own - obsolete))
        self.forget(*gone - left)

    def remove_drafts(self, *names: str) -> None:
        """Those that a killed process left of these files, which are ours, and which no other is writing now."""
        for name in self.folder.sizes():
            if name != (final := final_name(name)) and final in names:
                (self.folder / name).remove()

    def forget(self, *keys: str) -> None:
        for key in keys:
            (self._records / f"{key}{_SUFFIX}").remove()
        self._records.remove_if_empty()

    @property
    def _records(self) -> Location:
        return self.kept_in or self.folder / RECORDS_NAME


def not_ours(file: Location) -> MongeError:
    return MongeError(f"{file} would be replaced, and nothing shows that monge-dist wrote it; move it away first")
