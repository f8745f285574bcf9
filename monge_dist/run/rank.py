"""The program that the launcher starts for each rank. Its plan arrives from the launcher on standard input."""

import os
import pickle
import sys
import threading
from contextlib import suppress

from monge_dist.config.errors import MongeError
from monge_dist.config.signals import STOPPED_EXIT_CODE
from monge_dist.run.train import train_here


def _end_with_launcher() -> None:
    """The pipe closes when the launcher dies, and the run folder's lock dies with it."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def main() -> None:
    sys.path[:], plan = pickle.load(sys.stdin.buffer)  # the path first, so that a user's cost can be found
    threading.Thread(target=_end_with_launcher, daemon=True).start()
    try:
        finished = train_here(pickle.loads(plan))
    except (MongeError, OSError) as error:
        # The launcher reports the first fault. Later ones are the other ranks losing contact.
        with suppress(FileExistsError), open(sys.argv[1], "x") as fault_file:
            fault_file.write(str(error))
        sys.exit(1)
    sys.exit(0 if finished else STOPPED_EXIT_CODE)


if __name__ == "__main__":
    main()
