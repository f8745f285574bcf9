"""Large arrays on memory that has been used before.

Fresh memory costs a page fault and a page of zeros for every 4 KB, which takes longer than the copy that fills it.
"""

import math
import os
import weakref
from collections import deque

import numpy as np
from numpy.typing import DTypeLike

Content = bytes | memoryview

_MOST_SPARE = 8
_HEADROOM = 1.25  # so that the next array, which is a little larger, fits too; untouched pages cost nothing
_ALIGNMENT = 4096


class Recycler:
    """For arrays of similar sizes. An array's memory is used again only when it and every view of it are gone."""

    def __init__(self) -> None:
        self.spare: deque[memoryview] = deque(maxlen=_MOST_SPARE)

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike = np.uint8) -> np.ndarray:
        dtype, count = np.dtype(dtype), math.prod(shape)
        if dtype.hasobject:
            return np.empty(shape, dtype)
        memory = self._memory(count * dtype.itemsize)
        # NumPy makes the last array in a chain of views the base of them all, and the memoryview ends that chain.
        base = np.frombuffer(memory, dtype, count)
        weakref.finalize(base, self.spare.append, memory)
        return base.reshape(shape)

    def _memory(self, size: int) -> memoryview:
        try:
            if len(memory := self.spare.pop()) >= size:  # the newest is the likeliest to be in the CPU's cache
                return memory
        except IndexError:
            pass
        fresh = np.empty(int(_HEADROOM * size) + _ALIGNMENT, np.uint8)
        return fresh[-fresh.ctypes.data % _ALIGNMENT :].data


def read_local(path: str | os.PathLike[str], start: int, size: int, recycler: Recycler | None = None) -> memoryview:
    """Up to `size` bytes of a file, in three system calls."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        content, done = (recycler.empty((size,)) if recycler else np.empty(size, np.uint8)).data, 0
        while done < size and (count := os.preadv(descriptor, [content[done:]], start + done)):
            done += count
        return content[:done].toreadonly()
    finally:
        os.close(descriptor)
