"""A Slurm site profile. `docs/recipe-keys.md` is generated from this type too."""

import os
import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from monge_dist.config.choices import as_listed
from monge_dist.config.errors import MongeError
from monge_dist.config.harmless import is_harmless_variable
from monge_dist.config.loading import find_file, flatten, override, parse, parse_overrides
from monge_dist.config.paths import read_toml
from monge_dist.config.specs import Spec
from monge_dist.config.variables import as_meant, expand, spells_credential

VariableName = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]
OptionName = Annotated[str, Field(pattern=r"^[a-z][a-z0-9-]*$")]
VariableValue = Annotated[str, BeforeValidator(lambda value: str(value).lower() if isinstance(value, bool) else value)]
_SWITCHES = {"true": True, "false": False}
OptionValue = Annotated[
    str | bool, BeforeValidator(lambda value: _SWITCHES.get(as_listed(str(value), _SWITCHES), value))
]
_PREFIX = "site."
_GPU_OPTIONS = ("gpus-per-node", "gres", "gpus-per-task", "gpus")
_WITHHELD = ("environment.", "setup", "container.options")
_STORES = ("AWS_", "FSSPEC_", "GOOGLE_", "AZURE_", "HF_", "HUGGINGFACE_", "TORCH_HOME", "XDG_CACHE_HOME")


class Container(Spec):
    image: str | None = None
    """A file or a URI, as the runtime spells it. Unset, the jobs run on the nodes themselves."""
    runtime: Literal["apptainer", "singularity", "pyxis"] = "apptainer"
    """`apptainer`, `singularity` or `pyxis`."""
    mounts: list[str] = []
    """`PATH` or `SOURCE:TARGET`, beside the home, working and temporary folders and those that the command names."""
    options: list[str] = []
    """Further words for `apptainer exec`, or under Pyxis for `srun`."""


class Site(Spec):
    partition: str | None = None
    """Unset, the cluster's default."""
    account: str | None = None
    """The account to charge."""
    time: str = Field("04:00:00", pattern=r"^(\d+-)?\d+(:\d+){0,2}$", examples=["04:00:00", "2-12:00:00"])
    """The limit of each attempt, as sbatch spells it."""
    gpus_per_node: int = Field(0, ge=0, le=4096)
    """Each gets one rank. With 0, the ranks run on CPUs."""
    gpu_option: Literal["gpus-per-node", "gres", "gpus-per-task", "gpus", "none"] = "gpus-per-node"
    """The sbatch option that asks for them: `gpus-per-node`, `gres`, `gpus-per-task`, `gpus`, or `none` where they
    come with the node."""
    gpu_type: str | None = Field(None, pattern=r"^[^\s:,]+$")
    """Slurm's name for the kind of GPU, such as `h100`."""
    ranks_per_node: int = Field(1, gt=0, le=4096)
    """On nodes without GPUs."""
    cpus_per_rank: int = Field(1, gt=0)
    """Cores for each rank."""
    task_memory: str | None = Field(None, pattern=r"(?i)^\d+[KMGT]?$", examples=["32G"])
    """For each task of a shard build. Unset, one rank's share of `sbatch.mem`, or 32G where that is `"0"`."""
    warning_seconds: int = Field(120, gt=0, lt=2**16)
    """How long before the time limit the job saves and requeues. It must cover one round and one save."""
    max_requeues: int = Field(20, ge=0)
    """How often a job may requeue itself."""
    modules: list[str] = []
    """For `module load`."""
    setup: list[str] = []
    """Lines of bash, run as they are after `modules` and before `environment`. The job ends if one fails."""
    container: Container = Container()
    python: str | None = None
    """The interpreter on the nodes. Unset, the one that runs `submit`, or in a container `python`."""
    interface: str | None = None
    """The network interface between the nodes, such as `ib0`."""
    master_address: str | None = None
    """Where the ranks reach the job's first node, with `{node}` for its name. Unset, that name alone."""
    environment: dict[VariableName, VariableValue] = {}
    """Variables to export. The script spells only [well-known settings](slurm.md#secrets)."""
    sbatch: dict[OptionName, OptionValue] = {}
    """Further sbatch options, such as `mem = "0"`, `qos = "long"` or `exclusive = true`."""
    cpu_sbatch: dict[OptionName, OptionValue] = {}
    """Options that override those for jobs with no GPU, such as `partition = "cpu"`. `false` removes one."""

    @model_validator(mode="after")
    def _scripts_hold_no_credentials(self) -> Self:
        for key, value in flatten(self.model_dump()):
            texts = [text for text in (value if isinstance(value, list) else [value]) if isinstance(text, str)]
            if any("\0" in text for text in texts):
                raise ValueError(f"{key} has a null character")
            if key.endswith("sbatch.export") and "=" in str(value):
                raise ValueError(f"{key} would put a value in the script; move it to the table `environment`")
            if not key.startswith(_WITHHELD) and any(map(spells_credential, texts)):
                raise ValueError(
                    f"{key} would put a credential in the script; leave it out, and give it in the table `environment`"
                )
        return self

    @model_validator(mode="after")
    def _warns_after_the_start(self) -> Self:
        days, _, clock = self.time.rpartition("-")
        numbers = list(map(int, re.findall(r"\d+", clock)))
        units = (3600, 60, 1) if days or len(numbers) == 3 else (60, 1)
        seconds = 86400 * int(days or 0) + sum(number * unit for number, unit in zip(numbers, units, strict=False))
        if 0 < seconds <= self.warning_seconds:
            raise ValueError(f"time={self.time} leaves no time before warning_seconds={self.warning_seconds}")
        return self

    def variables(self) -> dict[str, str]:
        """`environment`, with `$$` for each dollar sign that is text."""
        return {name: as_meant(name, value) for name, value in self.environment.items()}

    def storage_environment(self) -> dict[str, str]:
        """For the checks before queueing, which must see the stores and the caches that the job will."""
        values, stores = dict(os.environ), {}
        for name, value in self.variables().items():
            try:
                values[name] = expand(value, values)
            except KeyError as unset:
                if name.startswith(_STORES):
                    used = f"${unset.args[0]}" if is_harmless_variable(name, value) else "a variable"
                    raise MongeError(
                        f"environment.{name} uses {used}, which is not set here, so the job's files cannot be "
                        f"checked; export it first, set {name} in `setup`, or write $$ for a dollar sign"
                    ) from None
            if name.startswith(_STORES):
                stores[name] = values[name]
        return stores

    @property
    def node_ranks(self) -> int:
        return self.gpus_per_node or self.ranks_per_node


def split_site_words(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """The recipe's overrides, and the profile's without their prefix."""
    own = [word for word in words if word.lower().startswith(_PREFIX)]
    return [word for word in words if word not in own], [word[len(_PREFIX) :] for word in own]


def load_site(name: str, overrides: Sequence[str] = ()) -> Site:
    tables: dict[str, Any] = {}
    for values in (read_toml(find_file(name, "slurm")), parse_overrides(overrides)):
        tables = _with_gpu_keys(override(tables, {_as_sbatch_spells(key): value for key, value in flatten(values)}))
    return parse(Site, tables, shows_values=False)


def _as_sbatch_spells(key: str) -> str:
    table, mark, option = key.partition("sbatch.")
    return table + mark + option.lower().replace("_", "-").lstrip("-")


def _with_gpu_keys(tables: dict[str, Any]) -> dict[str, Any]:
    """Move a GPU request out of the table `sbatch`, so that each job makes one request, with its own count."""
    if not isinstance(options := tables.get("sbatch"), dict):
        return tables
    if str(options.get("gpus-per-node")).lower() == "false":
        del options["gpus-per-node"]
        tables["gpu_option"] = "none"
    requests = []
    for option in _GPU_OPTIONS:
        items = str(options.pop(option, "") or "").split(",")
        if option == "gres":
            gpus = [item for item in items if item.partition(":")[0] == "gpu"]
            if others := ",".join(item for item in items if item not in gpus):
                options["gres"] = others
            items = [item.partition(":")[2] or "1" for item in gpus]
        requests += [(option, item) for item in items if item]
    if len(requests) > 1:
        raise MongeError("the table `sbatch` asks for GPUs more than once; keep one option, with one type of GPU")
    return tables | _gpu_keys(tables, *requests[0]) if requests else tables


def _gpu_keys(tables: dict[str, Any], option: str, request: str) -> dict[str, Any]:
    kind, _, count = request.rpartition(":")
    if not re.fullmatch(r"[0-9]{1,9}", count):
        kind, count = request, "1"
    is_per_node = option in ("gres", "gpus-per-node")
    gpus = tables.get("gpus_per_node") or (int(count) if is_per_node else tables.get("ranks_per_node", 1))
    if option != "gpus" and int(count) != (gpus if is_per_node else 1):
        raise MongeError(
            f"sbatch.{option} asks for {count} GPUs, but gpus_per_node={gpus} and each rank uses one; "
            f"make them agree, or leave out sbatch.{option} and set gpu_option={option}"
        )
    return {"gpus_per_node": gpus, "gpu_option": option} | ({"gpu_type": kind} if kind else {})
