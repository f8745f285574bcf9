"""The lines of bash that a site profile gives a job. Those that may hold a secret travel in the job's environment."""

import re
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from monge_dist.config.errors import MongeError
from monge_dist.config.harmless import is_harmless_line, is_harmless_option, is_harmless_variable
from monge_dist.config.site import Site
from monge_dist.config.variables import expand, for_shell

_CARRIER = "MONGE_DIST_SITE_"
_STEERS_SBATCH = re.compile(r"(SLURM|SBATCH|LD_|BASH|PYTHON).*|PATH|HOME|TMPDIR")


@dataclass(frozen=True)
class Line:
    key: str  # where the profile has it
    text: str
    carrier: str | None  # the variable that holds `text`; None if the script may spell it
    variable: str = ""  # that it sets


def setup_lines(site: Site) -> Iterator[Line]:
    for number, text in enumerate(site.setup, 1):
        key = f"line {number} of the site profile's setup"
        # On the node, bash would copy such a line into the log.
        if subprocess.run(["bash", "-O", "extglob", "-n"], input=text.encode(), capture_output=True).returncode:
            raise MongeError(f"{key} is not a whole command of bash; check its quotes")
        yield Line(key, text, None if is_harmless_line(text) else f"{_CARRIER}SETUP_{number}")


def assignments(site: Site) -> Iterator[Line]:
    for name, value in site.variables().items():
        carrier = None if is_harmless_variable(name, value) else f"{_CARRIER}VARIABLE_{name}"
        yield Line(f"environment.{name}", f"export {name}={for_shell(value)}", carrier, name)
    for number, (word, option) in enumerate(zip(site.container.options, _option_names(site), strict=True), 1):
        if option:
            key = f"word {number} of container.options"
            yield Line(key, f"{option}={for_shell(word)}", _CARRIER + option.upper(), option)


def container_options(site: Site) -> list[str]:
    """As words of the script, after `assignments`."""
    names = _option_names(site)
    return [f'"${name}"' if name else word for word, name in zip(site.container.options, names, strict=True)]


def withheld_environment(site: Site) -> dict[str, str]:
    """For sbatch. A value that needs no variable of the node is there under its own name too, for `setup` to use."""
    found = {line.carrier: line.text for line in (*setup_lines(site), *assignments(site)) if line.carrier}
    for name, value in site.variables().items():
        if not (is_harmless_variable(name, value) or _STEERS_SBATCH.fullmatch(name)):
            with suppress(KeyError):
                found[name] = expand(value, {})
    return found


def _option_names(site: Site) -> list[str | None]:
    options = enumerate(site.container.options, 1)
    return [None if is_harmless_option(word) else f"container_option_{number}" for number, word in options]
