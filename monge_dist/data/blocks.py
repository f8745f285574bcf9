"""A block of rows as the members of one WebDataset sample."""

import io
import json
from collections.abc import Callable, Iterable

import numpy as np

from monge_dist.core.ragged import Column, Ragged, Rows

INDEX_KEY = "__index__/blocks"  # WebDataset readers pass over names of this form
TEXT_FIELDS = ("key", "caption", "thumbnail")
RAGGED_FIELDS = ("tokens", "token_ids")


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


def decode_block(read_member: Callable[[str], bytes], fields: Iterable[str]) -> Rows:
    def array(name: str) -> np.ndarray:
        """Without the copy that `np.load` makes, so it is read-only."""
        file = io.BytesIO(content := read_member(f"{name}.npy"))
        np.lib.format.read_magic(file)
        shape, _, dtype = np.lib.format.read_array_header_1_0(file)
        return np.frombuffer(content, dtype, offset=file.tell()).reshape(shape)

    def column(name: str) -> Column:
        if name in RAGGED_FIELDS:
            return Ragged(array(name), array(f"{name}_lengths").astype(np.int64))
        if name in TEXT_FIELDS:
            return np.array(json.loads(read_member(f"{name}.json")), dtype=object)
        return array(name)

    return {name: column(name) for name in fields}


def _npy(array: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, np.ascontiguousarray(array), allow_pickle=False)
    return buffer.getvalue()
