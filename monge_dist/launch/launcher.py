"""Ranks on this machine, as child processes."""

import os
import pickle
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from monge_dist.config.errors import MongeError
from monge_dist.config.ranks import FAULT_FILE_VARIABLE, launched_ranks, loopback_environment
from monge_dist.config.signals import STOP_SIGNALS, STOPPED_EXIT_CODE, on_stop_signal
from monge_dist.core.gpus import gpu_count


def check_nproc(nproc: int | None, launched: int | None, gpus: int) -> None:
    if launched is not None and nproc is not None:
        raise MongeError("--nproc starts ranks itself; leave it out under torchrun or another launcher")
    if nproc and 0 < gpus < nproc:
        raise MongeError(f"--nproc {nproc} is more than the {gpus} GPUs of this machine")


def on_ranks(work: Callable[[], bool], nproc: int | None, device: str | None = None) -> None:
    """Do `work` in this process, which may be another launcher's rank, or in each of `nproc` new ones."""
    check_nproc(nproc, launched_ranks(), gpu_count(device))
    if nproc and nproc > 1:
        launch(work, nproc)
    else:
        work()


def launch(work: Callable[[], bool], ranks: int, saves_on_signal: bool = False) -> bool:
    """Returns whether the work finished. If it `saves_on_signal`, only a second Ctrl-C ends the ranks at once."""
    children: list[subprocess.Popen] = []
    signals: list[int] = []

    def pass_on(number: int) -> None:
        signals.append(number)
        for child in children:
            is_gentle = saves_on_signal and signals.count(signal.SIGINT) < 2
            child.send_signal(signal.SIGTERM if is_gentle else signal.SIGKILL)

    with TemporaryDirectory() as meeting_place, on_stop_signal(pass_on):
        fault_file = Path(meeting_place, "fault")
        try:
            # The children inherit this mask, which holds a signal back until they can act on it.
            signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
            children += [_start(loopback_environment(r, ranks, meeting_place), fault_file) for r in range(ranks)]
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
            _send(work, children)
            return _wait(children, fault_file)
        finally:
            for child in children:
                with suppress(BrokenPipeError), child:
                    child.kill()


def _start(environment: dict[str, str], fault_file: Path) -> subprocess.Popen:
    # Without -P, Python would import from the working folder, which may be someone else's run.
    command = [sys.executable, "-P", "-m", "monge_dist.launch.rank"]
    environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    environment[FAULT_FILE_VARIABLE] = str(fault_file)
    return subprocess.Popen(command, stdin=subprocess.PIPE, env=os.environ | environment)


def _send(work: Callable[[], bool], children: list[subprocess.Popen]) -> None:
    """Through a private pipe: the work can hold credentials, arrays and a user's function, none of them on disk."""
    import cloudpickle

    content = cloudpickle.dumps(work)
    for child in children:
        assert child.stdin is not None
        with suppress(BrokenPipeError):  # `_wait` reports the dead rank
            pickle.dump(content, child.stdin)
            child.stdin.flush()


def _wait(children: list[subprocess.Popen], fault_file: Path) -> bool:
    while True:
        codes = [child.poll() for child in children]
        if failed := [(code, rank) for rank, code in enumerate(codes) if code and code != STOPPED_EXIT_CODE]:
            code, rank = min(failed)  # a killed rank is the cause of the others' failures
            if code < 0 and not fault_file.exists():
                raise MongeError(f"rank {rank} was killed by {signal.Signals(-code).name}; the same command resumes")
            raise MongeError(fault_file.read_text() if fault_file.exists() else f"rank {rank} failed")
        if None not in codes:
            return codes[0] == 0
        time.sleep(0.05)
