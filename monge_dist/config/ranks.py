"""The environment variables through which a launcher describes the ranks."""

import os
import socket
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import NoReturn

from monge_dist.config.errors import redact

RENDEZVOUS_VARIABLE = "MONGE_DIST_RENDEZVOUS"
FAULT_FILE_VARIABLE = "MONGE_DIST_FAULT_FILE"


def launched_ranks() -> int | None:
    """The number of ranks, if a launcher such as torchrun started this process as one of them."""
    return int(os.environ["WORLD_SIZE"]) if {"RANK", "LOCAL_RANK", "WORLD_SIZE"} <= os.environ.keys() else None


def is_main_process() -> bool:
    return launched_ranks() is None or os.environ["RANK"] == "0"


def abort(fault: str) -> NoReturn:
    """End this rank at once, from any thread. Our launcher reports the first fault: later ones follow from it."""
    if file := os.environ.get(FAULT_FILE_VARIABLE):
        with suppress(FileExistsError), open(file, "x") as report:
            report.write(fault)
    else:
        print(f"error: {redact(fault)}", file=sys.stderr)
    leave(1)


def leave(code: int) -> NoReturn:
    """Skip Python's shutdown, in which a thread of gloo or Arrow that frees a Python object aborts the process."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)


def loopback_environment(rank: int, ranks: int, folder: str) -> dict[str, str]:
    """For ranks on one machine. They meet through a file, because torch's TCP store listens on every interface."""
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    return {
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(ranks),
        "LOCAL_WORLD_SIZE": str(ranks),
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        RENDEZVOUS_VARIABLE: f"file://{folder}/rendezvous",
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(max(1, usable_cores() // ranks))),
    }


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    saved = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(saved)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
