"""Signals that ask a run to save and stop."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
STOPPED_EXIT_CODE = 75  # EX_TEMPFAIL: the same command will go on from where this one stopped
STOP_FILE_VARIABLE = "MONGE_DIST_STOP_FILE"  # a file whose existence means the same


@contextmanager
def warnings_held_back() -> Iterator[None]:
    """A scheduler's signal waits until `on_stop_signal` is ready for it. Ctrl-C still acts at once."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGTERM, signal.SIGUSR1))
    try:
        yield
    finally:
        if signal.sigpending() & set(STOP_SIGNALS):
            with on_stop_signal(lambda _: None):  # the command is ending anyway, with its own exit code
                pass
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


@contextmanager
def on_stop_signal(react: Callable[[int], None]) -> Iterator[None]:
    """Call `react` instead of dying. A signal that a launcher held back during start-up is delivered now."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handlers = {number: signal.signal(number, lambda number, _: react(number)) for number in STOP_SIGNALS}
    mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        for number, handler in handlers.items():
            signal.signal(number, handler)
