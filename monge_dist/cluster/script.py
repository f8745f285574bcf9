"""A job and a site profile as a plain sbatch script."""

import os
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from monge_dist.config.errors import MongeError, redact
from monge_dist.config.paths import shipped_folder
from monge_dist.config.secrets import hide, is_secret
from monge_dist.config.site import Site


@dataclass(frozen=True)
class BatchJob:
    name: str
    arguments: Sequence[str]  # of monge-dist
    logs: Path
    nodes: int = 0  # filled with ranks; with 0, the job is one process
    array: int = 0
    needs_gpu: bool = True
    time: str | None = None
    requeues: Path | None = None  # the progress file, of a job that stops on a warning and requeues
    files: Mapping[Path, str] = field(default_factory=dict)  # that the script writes when it starts
    urls: Sequence[str] = ()  # in those files, with their credentials

    def secrets(self, site: Site) -> dict[str, str]:
        """What the script leaves out, and sbatch's environment must hold."""
        hidden = {name: value for name, value in site.environment.items() if is_secret(name, value)}
        return hidden | hide([*self.arguments, *self.urls])

    def script(self, site: Site) -> str:
        templates = Environment(
            loader=FileSystemLoader(shipped_folder("slurm")),
            trim_blocks=True,
            keep_trailing_newline=True,
            undefined=StrictUndefined,
        )
        templates.filters |= {"quote": lambda value: shlex.quote(str(value)), "option": _quote_option}
        pieces = (site.master_address or "{node}").split("{node}")
        return templates.get_template("job.sbatch.jinja").render(
            job=self,
            site=site,
            options=self._options(site),
            environment={name: value for name, value in site.environment.items() if not is_secret(name, value)},
            master_address="${first_node}".join(shlex.quote(piece) if piece else "" for piece in pieces),
            command=shlex.join([site.python or sys.executable, "-m", "monge_dist", *map(redact, self.arguments)]),
        )

    def _options(self, site: Site) -> dict[str, object]:
        log = f"{str(self.logs).replace('%', '%%')}/{self.name}-{'%A_%a' if self.array else '%j'}.log"
        options: dict[str, object] = {
            "job-name": f"monge-{self.name}",
            "partition": site.partition,
            "account": site.account,
            "time": self.time or site.time,
            "nodes": self.nodes or 1,
            "ntasks-per-node": site.node_ranks if self.nodes else 1,
            "cpus-per-task": site.cpus_per_rank,
            "gpus-per-node": self.needs_gpu and (site.gpus_per_node if self.nodes else min(1, site.gpus_per_node)),
            "array": self.array and f"0-{self.array - 1}",
            "chdir": os.getcwd(),
            "output": log,
            "open-mode": "append",
            "export": "ALL",
            "requeue": True,
            "signal": self.requeues and f"B:USR1@{site.warning_seconds}",
        }
        return {name: value for name, value in (options | site.sbatch).items() if value}


def _quote_option(value: object) -> str:
    """sbatch reads quotes as a shell does, but has no way to spell a line break, and takes backslashes its own way."""
    if re.search(r"[\x00-\x1f\\]", str(value)):
        raise MongeError(f"sbatch cannot take {value!r}: it has a backslash or a control character")
    return shlex.quote(str(value))
