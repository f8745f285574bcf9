"""Ranks on this machine, as child processes."""

import os
import pickle
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import cloudpickle

from monge_dist.config.errors import MongeError
from monge_dist.config.ranks import loopback_environment
from monge_dist.config.signals import STOP_SIGNALS, STOPPED_EXIT_CODE, on_stop_signal
from monge_dist.run.plan import RunPlan


def launch(plan: RunPlan, ranks: int) -> bool:
    """Returns whether the run finished. A stop signal is passed on, and a second Ctrl-C ends the ranks at once."""
    children: list[subprocess.Popen] = []
    signals: list[int] = []

    def pass_on(number: int) -> None:
        signals.append(number)
        for child in children:
            child.send_signal(signal.SIGKILL if signals.count(signal.SIGINT) > 1 else signal.SIGTERM)

    with TemporaryDirectory() as meeting_place, on_stop_signal(pass_on):
        fault_file = Path(meeting_place, "fault")
        try:
            # The children inherit this mask, which holds a signal back until they can act on it.
            signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
            children += [_start(loopback_environment(r, ranks, meeting_place), fault_file) for r in range(ranks)]
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
            _send(replace(plan, joins_launcher=True), children)
            return _wait(children, fault_file)
        finally:
            for child in children:
                with suppress(BrokenPipeError), child:
                    child.kill()


def _start(environment: dict[str, str], fault_file: Path) -> subprocess.Popen:
    command = [sys.executable, "-m", "monge_dist.run.rank", str(fault_file)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, env=os.environ | environment)


def _send(plan: RunPlan, children: list[subprocess.Popen]) -> None:
    """Through a private pipe: the plan can hold credentials, arrays and a user's function, none of them on disk."""
    content = cloudpickle.dumps(plan)
    for child in children:
        assert child.stdin is not None
        with suppress(BrokenPipeError):  # `_wait` reports the dead rank
            pickle.dump((sys.path, content), child.stdin)
            child.stdin.flush()


def _wait(children: list[subprocess.Popen], fault_file: Path) -> bool:
    while True:
        codes = [child.poll() for child in children]
        if failed := [(code, rank) for rank, code in enumerate(codes) if code and code != STOPPED_EXIT_CODE]:
            code, rank = min(failed)  # a killed rank is the cause of the others' failures
            if code < 0:
                raise MongeError(f"rank {rank} was killed by {signal.Signals(-code).name}; the same command resumes")
            raise MongeError(fault_file.read_text() if fault_file.exists() else f"rank {rank} failed")
        if None not in codes:
            return codes[0] == 0
        time.sleep(0.05)
