"""Nested state as one safetensors file. There is no pickle in it, so opening one runs no code."""

import hashlib
import json
from collections.abc import Callable
from typing import Any

import safetensors.torch
from torch import Tensor

from monge_dist.config.errors import MongeError

FORMAT_VERSION = 3
_METADATA_KEY = "monge_dist"
_BLANK = "0" * 64  # in the place of a file's checksum, while that is computed
_ADDED_IN_VERSION_2: dict[str, dict[str, Any]] = {
    "checkpoint": {
        "skipped": [0, {}],
        "skipped_shards": {},
        "best": [None, float("inf")],
        "last_good": None,
        "description": None,
    },
    "map": {},
}


class DamagedFile(MongeError):
    pass


def host_copy(state: Any) -> Any:
    """A deep copy that takes no room on the device."""
    if isinstance(state, Tensor):
        return state.detach().to("cpu", copy=True)
    if isinstance(state, dict):
        return {key: host_copy(item) for key, item in state.items()}
    return list(map(host_copy, state)) if isinstance(state, list | tuple) else state


def serialize(kind: str, state: dict[str, Any]) -> bytes:
    return snapshot(kind, state)()


def snapshot(kind: str, state: dict[str, Any]) -> Callable[[], bytes]:
    """Copy `state` now, to be encoded later. It may hold tensors, dicts, lists, tuples and JSON's scalars."""
    tensors: dict[str, Tensor] = {}

    def outline(value: Any, path: str) -> Any:
        if isinstance(value, Tensor):
            # A matrix keeps its layout, since that decides how products with it round.
            transposed = value.dim() == 2 and not value.is_contiguous()
            tensors[path[1:]] = (value.T if transposed else value).detach().contiguous().to("cpu", copy=True)
            return {"transposed" if transposed else "tensor": path[1:]}
        if isinstance(value, dict):  # as pairs, since an optimiser's keys are integers
            return {"dict": [[key, outline(item, f"{path}/{key}")] for key, item in value.items()]}
        if isinstance(value, list | tuple):
            return [outline(item, f"{path}/{number}") for number, item in enumerate(value)]
        return value

    header = {"kind": kind, "format_version": FORMAT_VERSION, "state": outline(state, "")}

    def encode() -> bytes:
        if kind != "map":  # a checkpoint's checksum is in its name
            return safetensors.torch.save(tensors, metadata={_METADATA_KEY: json.dumps(header)})
        blank = safetensors.torch.save(tensors, metadata={_METADATA_KEY: json.dumps({"sha256": _BLANK} | header)})
        return blank.replace(_BLANK.encode(), hashlib.sha256(blank).hexdigest().encode(), 1)

    return encode


def deserialize(kind: str, content: bytes, origin: str) -> dict[str, Any]:
    def fill(value: Any) -> Any:
        if isinstance(value, dict) and "transposed" in value:
            return tensors[value["transposed"]].T
        if isinstance(value, dict):
            return tensors[value["tensor"]] if "tensor" in value else {key: fill(item) for key, item in value["dict"]}
        return [fill(item) for item in value] if isinstance(value, list) else value

    try:
        tensors = safetensors.torch.load(content)
        # safetensors hands out metadata only for files on a local disk.
        header_size = int.from_bytes(content[:8], "little")
        header = json.loads(json.loads(content[8 : 8 + header_size])["__metadata__"][_METADATA_KEY])
        if header["format_version"] > FORMAT_VERSION:
            raise MongeError(f"{origin} has format version {header['format_version']}; upgrade monge-dist")
        # One that has a checksum is checked whatever version it claims.
        if "sha256" in header or (header["kind"] == "map" and header["format_version"] >= 3):
            blank = content.replace(header["sha256"].encode(), _BLANK.encode(), 1)
            if hashlib.sha256(blank).hexdigest() != header["sha256"]:
                raise ValueError("its checksum differs")
        if header["kind"] != kind:
            raise MongeError(f"{origin} is a {header['kind']}, not a {kind}")
        return (_ADDED_IN_VERSION_2[kind] if header["format_version"] == 1 else {}) | fill(header["state"])
    except (safetensors.SafetensorError, LookupError, ValueError, TypeError, AttributeError, RuntimeError) as error:
        raise DamagedFile(f"{origin} is damaged, or is not a monge-dist {kind}: {error}") from error
