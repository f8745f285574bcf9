"""A block of rows as the members of one WebDataset sample."""

import io
import json
from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np

from monge_dist.core.ragged import Ragged, Rows
from monge_dist.data.gathering import OpenBlock
from monge_dist.data.manifest import Extent
from monge_dist.data.recycling import Content

INDEX_KEY = "__index__/blocks"  # WebDataset readers pass over names of this form
TEXT_FIELDS = ("key", "caption", "thumbnail")
RAGGED_FIELDS = ("tokens", "token_ids")
_NPY_PREFIX = 10  # the magic string, the version and the length of the header


def encode_block(rows: Rows) -> dict[str, bytes]:
    members = {}
    for name, column in rows.items():
        if isinstance(column, Ragged):
            members[f"{name}.npy"] = _npy(column.values)
            members[f"{name}_lengths.npy"] = _npy(column.lengths.astype(np.int32))
        elif name in TEXT_FIELDS:
            members[f"{name}.json"] = json.dumps(column.tolist()).encode()
        else:
            members[f"{name}.npy"] = _npy(column)
    return members


def decode_block(read_member: Callable[[str], Content], fields: Sequence[str]) -> OpenBlock:
    def values(name: str) -> np.ndarray:
        if name in TEXT_FIELDS:
            return np.array(json.loads(bytes(read_member(f"{name}.json"))), dtype=object)
        return _array(read_member(f"{name}.npy"))

    lengths = {name: values(f"{name}_lengths").astype(np.int64) for name in fields if name in RAGGED_FIELDS}
    return OpenBlock(fields, lengths, values)


def _array(content: Content) -> np.ndarray:
    """Without the copy that `np.load` makes, so it is read-only."""
    start = _NPY_PREFIX + int.from_bytes(content[_NPY_PREFIX - 2 : _NPY_PREFIX], "little")
    shape, dtype = _parse_header(bytes(content[:start]))
    return np.frombuffer(content, dtype, offset=start).reshape(shape)


@lru_cache(maxsize=4096)  # NumPy parses it as Python source, which takes as long as reading a small member
def _parse_header(header: bytes) -> tuple[tuple[int, ...], np.dtype]:
    file = io.BytesIO(header)
    np.lib.format.read_magic(file)
    shape, _, dtype = np.lib.format.read_array_header_1_0(file)
    return shape, dtype


class ShardIndex:
    """Each block's members, by name. A rank needs few blocks of any one shard, so only their entries are parsed."""

    def __init__(self, content: Content) -> None:
        self.content = bytes(content)  # a JSON list of flat objects, whose keys hold no braces
        characters = np.frombuffer(self.content, np.uint8)
        self.starts, self.ends = np.flatnonzero(characters == ord("{")), np.flatnonzero(characters == ord("}"))

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, block: int) -> dict[str, Extent]:
        return json.loads(self.content[self.starts[block] : self.ends[block] + 1])


def _npy(array: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, np.ascontiguousarray(array), allow_pickle=False)
    return buffer.getvalue()
