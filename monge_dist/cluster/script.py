"""A job and a site profile as a plain sbatch script."""

import os
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from monge_dist.cluster.container import container_words
from monge_dist.cluster.inherited import inherited
from monge_dist.cluster.resources import resources
from monge_dist.cluster.withheld import assignments, setup_lines, withheld_environment
from monge_dist.config.errors import MongeError, public_urls
from monge_dist.config.paths import PACKAGE_FOLDER, shipped_folder
from monge_dist.config.secrets import hide
from monge_dist.config.site import Site
from monge_dist.config.variables import for_shell


@dataclass(frozen=True)
class BatchJob:
    name: str
    arguments: Sequence[str]  # of monge-dist
    logs: Path
    nodes: int = 0  # filled with ranks; with 0, the job is one process
    array: int = 0
    after_tasks: int = 0  # of the job before it, which must all succeed
    needs_gpu: bool = True
    time: str | None = None
    progress: Path | None = None  # the progress file, of a job that saves and stops on a warning
    files: Mapping[Path, str] = field(default_factory=dict)  # that the script writes when it starts
    urls: Sequence[str] = ()  # and paths that it opens, with their credentials

    def environment(self, site: Site) -> dict[str, str]:
        """For sbatch: what the job inherits, and what the script leaves out."""
        return inherited(os.environ, self._options(site)) | self._withheld(site)

    def script(self, site: Site) -> str:
        templates = Environment(
            loader=FileSystemLoader(shipped_folder("slurm")),
            trim_blocks=True,
            keep_trailing_newline=True,
            undefined=StrictUndefined,
        )
        templates.filters |= {"quote": lambda text: shlex.quote(str(text)), "option": _quote_option, "word": for_shell}
        pieces, gpus = (site.master_address or "{node}").split("{node}"), self._gpus(site)
        srun_options, prefix = container_words(site, [*self.arguments, *self.urls], has_gpus=gpus > 0)
        python = "python" if site.container.image else sys.executable
        program = [*prefix, for_shell(site.python) if site.python else shlex.quote(python), "-m", "monge_dist"]
        return templates.get_template("job.sbatch.jinja").render(
            job=self,
            site=site,
            gpus=gpus,
            options={name: value for name, value in self._options(site).items() if value},
            setup=list(setup_lines(site)),
            assignments=list(assignments(site)),
            runs_from_here=Path.cwd() == PACKAGE_FOLDER.parent,
            master_address="${first_node}".join(for_shell(piece) if piece else "" for piece in pieces),
            srun_options=srun_options,
            command=" ".join([*program, shlex.join(map(public_urls, self.arguments))]),
        )

    def _withheld(self, site: Site) -> dict[str, str]:
        return withheld_environment(site) | hide([*self.arguments, *self.urls])

    def _gpus(self, site: Site) -> int:
        """On each of its nodes."""
        return self.needs_gpu * (site.gpus_per_node if self.nodes else min(1, site.gpus_per_node))

    def _options(self, site: Site) -> dict[str, object]:
        """Those that the profile removes are False."""
        log = f"{str(self.logs).replace('%', '%%')}/{self.name}-{'%A_%a' if self.array else '%j'}.log"
        options: dict[str, object] = {
            "job-name": f"monge-{self.name}",
            "time": self.time or site.time,
            "array": f"0-{self.array - 1}" if self.array else None,
            "chdir": os.getcwd(),
            "output": log,
            "open-mode": "append",
            "export": "ALL",
            "requeue": True,
            "signal": self.progress and f"B:USR1@{site.warning_seconds}",
        }
        options |= resources(site, self.nodes, self._gpus(site))
        listed = str(options["export"] or "ALL").split(",")
        if "ALL" not in map(str.upper, listed) and (withheld := self._withheld(site)):
            options["export"] = ",".join([*(name for name in listed if name.upper() not in ("NONE", "NIL")), *withheld])
        return {name: value for name, value in options.items() if value is not None}


def _quote_option(value: object) -> str:
    """sbatch reads quotes as a shell does, but has no way to spell a line break, and takes backslashes its own way."""
    if re.search(r"[\x00-\x1f\\]", str(value)):
        raise MongeError(f"sbatch cannot take {value!r}: it has a backslash or a control character")
    return shlex.quote(str(value))
