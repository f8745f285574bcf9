"""Neural Monge maps from unpaired samples. Importing this package does not import torch."""

import os
from typing import TYPE_CHECKING

from monge_dist.config.errors import MongeError

if TYPE_CHECKING:
    from torch import nn

__all__ = ["MongeError", "load"]


def load(run: str | os.PathLike[str]) -> "nn.Module":
    """The trained map of a run folder or an exported file, on the CPU, with its weights frozen."""
    from monge_dist.run.export import ExportedMap

    return ExportedMap(run).module
