"""The environment variables through which a launcher describes the ranks."""

import faulthandler
import gc
import os
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import NoReturn

from monge_dist.config.errors import redact

RENDEZVOUS_VARIABLE = "MONGE_DIST_RENDEZVOUS"
FAULT_FILE_VARIABLE = "MONGE_DIST_FAULT_FILE"
_SECONDS_TO_FAIL = 5


def launched_ranks() -> int | None:
    """The number of ranks, if a launcher such as torchrun started this process as one of them."""
    return int(os.environ["WORLD_SIZE"]) if {"RANK", "LOCAL_RANK", "WORLD_SIZE"} <= os.environ.keys() else None


def is_main_process() -> bool:
    return launched_ranks() is None or os.environ["RANK"] == "0"


def report_fault(fault: str) -> None:
    """Our launcher reports the first fault: later ones follow from it."""
    if file := os.environ.get(FAULT_FILE_VARIABLE):
        with suppress(FileExistsError), open(file, "x") as report:
            report.write(fault)
    else:
        print(f"error: {redact(fault)}", file=sys.stderr)


def abort(fault: str) -> NoReturn:
    """End this rank at once, from any thread, even while its main thread hangs in a collective."""
    report_fault(fault)
    _fail_within(0.01)
    while True:
        time.sleep(1)


def run_and_exit(program: Callable[[], object]) -> NoReturn:
    """End with the program's exit code, once its process groups are gone.

    A thread of gloo that frees a tensor during Python's shutdown aborts the process. Those threads are joined when the
    last reference to their group goes, and DDP's and DeepSpeed's lie in cycles, or in the frames of an exception.
    """
    gc.set_threshold(50_000)  # by default, collecting takes a fifth of the time of importing torch
    code: int | str | None = 1
    try:
        program()
        code = 0
    except SystemExit as ended:
        code = ended.code
    finally:
        if isinstance(code, str):
            print(code, file=sys.stderr)
            code = 1
        if code == 1 and launched_ranks():  # a collective that is under way may never end
            _fail_within(_SECONDS_TO_FAIL)
    for number in (signal.SIGTERM, signal.SIGUSR1) if launched_ranks() else ():
        signal.signal(number, signal.SIG_IGN)  # a scheduler's late warning must not change the exit code
    if "torch.distributed.nn" in sys.modules:  # as it is before any group starts
        gc.collect()
    if "triton" not in sys.modules:  # it would report its frozen objects as leaks
        gc.freeze()  # or the shutdown walks all of torch's objects several times more
    sys.exit(code)


def _fail_within(seconds: float) -> None:
    """Python's watchdog ends the process with code 1. It needs neither the main thread nor the GIL."""
    with suppress(OSError):
        sys.stdout.flush()
    faulthandler.dump_traceback_later(seconds, exit=True, file=os.open(os.devnull, os.O_WRONLY))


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
        for name in os.environ.keys() - saved.keys():
            del os.environ[name]
        os.environ.update(saved.items() - os.environ.items())


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
