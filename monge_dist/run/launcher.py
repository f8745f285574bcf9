"""Ranks on this machine, as child processes."""

import os
import signal
import subprocess
import sys
import time
from tempfile import TemporaryDirectory

from monge_dist.config.errors import MongeError
from monge_dist.config.ranks import loopback_environment
from monge_dist.config.recipe import Recipe
from monge_dist.config.signals import STOP_SIGNALS, STOPPED_EXIT_CODE, on_stop_signal
from monge_dist.run.folder import RunFolder


def launch(recipe: Recipe, folder: RunFolder, ranks: int) -> bool:
    """Returns whether the run finished. A stop signal is passed on, and a second Ctrl-C ends the ranks at once."""
    children: list[subprocess.Popen] = []
    signals: list[int] = []

    def pass_on(number: int) -> None:
        signals.append(number)
        for child in children:
            child.send_signal(signal.SIGKILL if signals.count(signal.SIGINT) > 1 else signal.SIGTERM)

    with TemporaryDirectory() as meeting_place, on_stop_signal(pass_on):
        try:
            # The children inherit this mask, which holds a signal back until they can act on it.
            signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
            children += [_start(recipe, folder, loopback_environment(r, ranks, meeting_place)) for r in range(ranks)]
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
            return _wait(children)
        finally:
            for child in children:
                with child:
                    child.kill()


def _start(recipe: Recipe, folder: RunFolder, environment: dict[str, str]) -> subprocess.Popen:
    command = [sys.executable, "-m", "monge_dist.run.rank", str(folder.path)]
    child = subprocess.Popen(command, stdin=subprocess.PIPE, env=os.environ | environment, text=True)
    assert child.stdin is not None
    # Through a pipe, because the saved recipe has its credentials removed and a command line is public.
    print(recipe.model_dump_json(), file=child.stdin, flush=True)
    return child


def _wait(children: list[subprocess.Popen]) -> bool:
    while True:
        codes = [child.poll() for child in children]
        failed = [(code, rank) for rank, code in enumerate(codes) if code not in (None, 0, STOPPED_EXIT_CODE)]
        if failed:
            code, rank = min(failed, key=lambda failure: failure[0] or 0)  # a killed rank takes the others with it
            how = f"was killed by {signal.Signals(-code).name}" if code and code < 0 else "failed"
            raise MongeError(f"rank {rank} {how}; the same command resumes from the last checkpoint")
        if None not in codes:
            return codes[0] == 0
        time.sleep(0.05)
