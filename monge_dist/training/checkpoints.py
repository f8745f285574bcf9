"""A folder of checkpoints. Each is one file, written atomically, with its checksum in its name."""

import hashlib
import re
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from monge_dist.config.errors import MongeError
from monge_dist.data.ownership import Ledger
from monge_dist.data.storage import Location, final_name

_NAME = re.compile(r"step-(\d+)-([0-9a-f]{16})\.safetensors")


class Checkpoints:
    def __init__(self, ledger: Ledger, keep: int) -> None:
        """It resumes from any checkpoint in the ledger's folder, and prunes only those that the ledger records."""
        self.ledger, self.folder, self.keep = ledger, ledger.folder, keep
        self.writer = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self.writing: Future | None = None

    def newest_first(self) -> list[tuple[int, Location]]:
        found = [(int(match[1]), name) for name in self.folder.sizes() if (match := _NAME.fullmatch(name))]
        return [(step, self.folder / name) for step, name in sorted(found, reverse=True)]

    def of_others(self) -> list[str]:
        return sorted({name for name in map(final_name, self.ledger.sort()[1]) if _NAME.fullmatch(name)})

    def save(self, step: int, encode: Callable[[], bytes], best_step: int | None) -> None:
        """Writes while training goes on. The checkpoint of `best_step` outlives the pruning."""
        self.finish_saving()
        self.writing = self.writer.submit(self._write, step, encode, best_step)

    def finish_saving(self, wait: bool = True) -> None:
        """Raises if the last save failed."""
        if self.writing and (wait or self.writing.done()):
            writing, self.writing = self.writing, None
            writing.result()

    def _write(self, step: int, encode: Callable[[], bytes], best_step: int | None) -> None:
        content = encode()
        saved = self.folder / f"step-{step:09d}-{_checksum(content)}.safetensors"
        try:
            if not saved.exists():  # or another folder saved the same bytes, and they stay its own
                self.ledger.record(saved.name)
            saved.write(content)
        except (OSError, MongeError) as error:
            raise MongeError(f"cannot write {saved}: {error}; earlier checkpoints are intact") from error
        # Any other checkpoint from this step on is one that a resume found damaged.
        own = self.ledger.recorded()
        older = [(at, location.name) for at, location in self.newest_first() if at < step and location.name in own]
        kept = {saved.name, *(name for n, (at, name) in enumerate(older, 1) if n < self.keep or at == best_step)}
        self.ledger.remove(lambda name: name not in kept)

    def read_newest(self, warn: Callable[[str], None]) -> bytes:
        """The newest checkpoint that is whole, or nothing if none was ever saved."""
        found = self.newest_first()
        for _, location in found:
            if content := read_checkpoint(location):
                return content
            warn(f"checkpoint {location} is damaged; falling back to the one before it")
        if found:
            raise MongeError(f"every checkpoint in {self.folder} is damaged; remove them to start again")
        return b""


def is_checkpoint(location: Location) -> bool:
    return bool(_NAME.fullmatch(location.name))


def read_checkpoint(location: Location) -> bytes | None:
    """None if it is damaged."""
    return location.read_checked(lambda content: _checksum(content) in location.name)


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
