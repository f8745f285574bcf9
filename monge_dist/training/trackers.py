"""Where the curves go: TensorBoard, and accelerate's trackers. One that fails is dropped, and the run goes on."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from monge_dist.config.errors import describe


class _TensorBoard:
    """accelerate's cannot take back the points of an attempt that was lost."""

    def __init__(self, folder: Path, step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.writer = SummaryWriter(str(folder), purge_step=step + 1, flush_secs=10)

    def log(self, values: Mapping[str, float], step: int) -> None:
        for name, value in values.items():
            self.writer.add_scalar(name, value, step)

    def finish(self) -> None:
        self.writer.close()


class Trackers:
    def __init__(self, names: Sequence[str], folder: Path, project: str, settings: Mapping[str, Any]) -> None:
        self.names, self.folder, self.project, self.settings = names, folder, project, settings
        self.open: dict[str, Any] = {}

    def start(self, step: int, warn: Callable[[str], None]) -> None:
        self.warn = warn
        for name in self.names:
            with self._dropping(name):
                self.open[name] = (
                    _TensorBoard(self.folder, step) if name == "tensorboard" else self._of_accelerate(name)
                )

    def record(self, step: int, values: Mapping[str, Any]) -> None:
        """Numbers go to all, and pictures to TensorBoard."""
        numbers = {key: value for key, value in values.items() if isinstance(value, float | int)}
        for name, tracker in list(self.open.items()):
            with self._dropping(name):
                tracker.log(numbers, step=step)
                for key in values.keys() - numbers.keys() if name == "tensorboard" else ():
                    tracker.writer.add_image(key, np.asarray(values[key]), step, dataformats="HWC")

    def close(self) -> None:
        for name in list(self.open):
            with self._dropping(name):
                self.open.pop(name).finish()

    def _of_accelerate(self, name: str) -> Any:
        from accelerate import tracking

        # Only the main rank is here. To learn that, a tracker and its logger would start accelerate's global state.
        tracking.logger = logging.getLogger(tracking.__name__)
        kind: Any = type(name, (tracking.LOGGER_TYPE_TO_CLASS[name],), {"main_process_only": False})
        tracker = kind(self.project, *[str(self.folder.with_name(name))] * kind.requires_logging_directory)
        tracker.start()
        tracker.store_init_configuration({k: str(v) if isinstance(v, list) else v for k, v in self.settings.items()})
        return tracker

    @contextmanager
    def _dropping(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.open.pop(name, None)
            where = self.folder if name == "tensorboard" else name
            self.warn(f"warning: cannot write the curves to {where} ({describe(error)}); going on without them")
