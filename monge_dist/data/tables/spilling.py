"""A table that is too large for memory, in a temporary file."""

import os
from collections.abc import Iterable, Iterator
from itertools import chain
from tempfile import TemporaryFile, gettempdir
from typing import IO, Any

import numpy as np

from monge_dist.config.errors import MongeError

_MOST_BYTES_IN_MEMORY = 2**29


class Spilled(np.memmap):
    """Its file has no name, so it goes when the process does. The ranks that this process starts share it."""

    file: IO[bytes] | None = None

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self.file is None:  # a part of the array
            return np.asarray(self).__reduce_ex__(protocol)
        return Spilled, (f"/proc/{os.getpid()}/fd/{self.file.fileno()}", self.dtype, "r", 0, self.shape)


def joined(chunks: Iterable[np.ndarray]) -> np.ndarray:
    kept, size, chunks = [], 0, iter(chunks)
    for chunk in chunks:
        kept.append(chunk)
        if (size := size + chunk.nbytes) > _MOST_BYTES_IN_MEMORY and len(kept) > 1:
            return _spilled(chain(kept, chunks), np.result_type(*{chunk.dtype for chunk in kept}), chunk.shape[1])
    return kept[0] if len(kept) == 1 else np.concatenate(kept)


def _spilled(chunks: Iterator[np.ndarray], dtype: np.dtype, dim: int) -> Spilled:
    file, rows = TemporaryFile(buffering=0), 0  # noqa: SIM115  # it lives as long as the array
    for chunk in chunks:
        rows += len(chunk)
        try:
            np.ascontiguousarray(chunk, dtype).tofile(file)
        except OSError as error:
            raise MongeError(f"no room in {gettempdir()} for a copy of the data ({error}); set TMPDIR") from error
    values = Spilled(file, dtype, "r", 0, (rows, dim))
    values.file = file
    return values
