"""The program that the launcher starts for each rank. Its work arrives from the launcher on standard input."""

import os
import pickle
import signal
import sys
import threading

from monge_dist.config.errors import MongeError
from monge_dist.config.ranks import report_fault, run_and_exit
from monge_dist.config.signals import STOPPED_EXIT_CODE


def _end_with_launcher() -> None:
    """The pipe closes when the launcher dies, and the run folder's lock dies with it."""
    os.read(sys.stdin.fileno(), 1)
    signal.raise_signal(signal.SIGKILL)


def main() -> None:
    work = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_end_with_launcher, daemon=True).start()
    try:
        finished = pickle.loads(work)()
    except (MongeError, OSError) as error:
        report_fault(str(error))
        sys.exit(1)
    sys.exit(0 if finished else STOPPED_EXIT_CODE)


if __name__ == "__main__":
    run_and_exit(main)
