"""A Slurm site profile. `docs/recipe-keys.md` is generated from this type too."""

import re
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Annotated, Self

from pydantic import Field, model_validator

from monge_dist.config.loading import find_file, override, parse, parse_overrides
from monge_dist.config.paths import read_toml
from monge_dist.config.ranks import environment
from monge_dist.config.specs import Spec

VariableName = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]
OptionName = Annotated[str, Field(pattern=r"^[a-z][a-z0-9-]*$")]
SITE_PREFIX = "site."


class Site(Spec):
    partition: str | None = None
    """Unset, the cluster's default."""
    account: str | None = None
    """The account to charge."""
    time: str = Field("04:00:00", pattern=r"^(\d+-)?\d+(:\d+){0,2}$")
    """The limit of each attempt, as sbatch spells it."""
    gpus_per_node: int = Field(0, ge=0)
    """Each gets one rank. With 0, the ranks run on CPUs."""
    ranks_per_node: int = Field(1, gt=0)
    """On nodes without GPUs."""
    cpus_per_rank: int = Field(1, gt=0)
    """Cores for each rank."""
    warning_seconds: int = Field(120, gt=0, lt=2**16)
    """How long before the time limit the job saves and requeues. It must cover one round and one save."""
    max_requeues: int = Field(20, ge=0)
    """How often a job may requeue itself."""
    modules: list[str] = []
    """For `module load`."""
    python: str | None = None
    """The interpreter on the nodes. Unset, the one that runs `submit`."""
    interface: str | None = None
    """The network interface between the nodes, such as `ib0`."""
    master_address: str | None = None
    """Where the ranks reach the job's first node, with `{node}` for its name. Unset, that name alone."""
    environment: dict[VariableName, str] = {}
    """Variables to export. Those that look like credentials go to sbatch's environment, not into the script."""
    sbatch: dict[OptionName, str | bool] = {}
    """Further sbatch options, such as `mem = "0"`, `qos = "long"` or `exclusive = true`."""

    @model_validator(mode="after")
    def _warns_after_the_start(self) -> Self:
        days, _, clock = self.time.rpartition("-")
        numbers = list(map(int, re.findall(r"\d+", clock)))
        units = (3600, 60, 1) if days or len(numbers) == 3 else (60, 1)
        seconds = 86400 * int(days or 0) + sum(number * unit for number, unit in zip(numbers, units, strict=False))
        if 0 < seconds <= self.warning_seconds:
            raise ValueError(f"time={self.time} leaves no time before warning_seconds={self.warning_seconds}")
        return self

    def storage_environment(self) -> AbstractContextManager:
        """For the checks before queueing, which must see the store that the job will."""
        stores = ("AWS_", "FSSPEC_", "GOOGLE_", "AZURE_", "HF_")
        return environment({name: value for name, value in self.environment.items() if name.startswith(stores)})

    @property
    def node_ranks(self) -> int:
        return self.gpus_per_node or self.ranks_per_node


def load_site(name: str, overrides: Sequence[str] = ()) -> Site:
    return parse(Site, override(read_toml(find_file(name, "slurm")), parse_overrides(overrides)))
