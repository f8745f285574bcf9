"""The words that put a job's program in the profile's container."""

import os
import re
import shlex
from collections.abc import Iterable
from pathlib import Path

from monge_dist.cluster.withheld import container_options
from monge_dist.config.errors import MongeError
from monge_dist.config.site import Site
from monge_dist.config.variables import for_shell

# The script's `$scratch` has the stop file and the rendezvous. Only the folder round it is on every node.
_TEMPORARY_FOLDER = '"${scratch%/*}:${scratch%/*}"'


def container_words(site: Site, texts: Iterable[str], has_gpus: bool) -> tuple[list[str], list[str]]:
    """Options for srun, and the words before the program, both quoted. The paths among `texts` are mounted."""
    if not (container := site.container).image:
        return [], []
    image, options = for_shell(container.image), container_options(site)
    mounts = [_TEMPORARY_FOLDER, *(shlex.quote(f"{folder}:{folder}") for folder in _folders_of(texts))]
    mounts += [for_shell(mount if ":" in mount else f"{mount}:{mount}") for mount in container.mounts]
    joined, here = ",".join(mounts), shlex.quote(os.getcwd())
    if container.runtime == "pyxis":
        words = [f"--container-image={image}", f"--container-mounts={joined}", f"--container-workdir={here}"]
        return [*words, "--container-mount-home", *options], []
    return [], [container.runtime, "exec", *["--nv"] * has_gpus, "--bind", joined, "--pwd", here, *options, image]


def _folders_of(texts: Iterable[str]) -> list[Path]:
    """The fewest folders that hold these paths, and the places that their links lead to."""
    folders = {Path.cwd()}
    for text in (re.sub(r"^(--[\w-]+=)?(local-dir:|file://)?", "", text) for text in texts):
        if text.startswith(("/", "../", "~/")) or os.path.exists(text):
            path = Path(os.path.abspath(os.path.expanduser(text)))
            folder = next(folder for folder in (path, *path.parents) if os.path.isdir(folder))
            folders |= {folder, folder.resolve()}
    folders.discard(Path("/"))
    outermost = sorted(folder for folder in folders if folders.isdisjoint(folder.parents))
    if unfit := [folder for folder in outermost if re.search("[,:]", str(folder))]:
        raise MongeError(f"a container cannot mount {unfit[0]}: its name has a comma or a colon")
    return outermost
