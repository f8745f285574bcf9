"""What a job asks Slurm for: its nodes, cores, memory and GPUs."""

import math
import re

from monge_dist.config.site import Site

Options = dict[str, object]

_SHAPE_OF_A_RUN = ("nodes", "ntasks", "ntasks-per-node", "ntasks-per-socket", "mincpus", "switches", "segment")
_ABOUT_GPUS = ("gpu-bind", "gpu-freq", "gres-flags", "cpus-per-gpu", "mem-per-gpu", "ntasks-per-gpu", "gpus-per-socket")
_MEMORY = ("mem", "mem-per-cpu", "mem-per-gpu")
_MEGABYTES = {"K": 2**-10, "": 1, "M": 1, "G": 2**10, "T": 2**20}
_TASK_MEMORY = "32G"


def resources(site: Site, nodes: int, gpus: int) -> Options:
    """`gpus` are those on each node. With `nodes` as 0, the job is one process, and shares its node."""
    options: Options = {
        "partition": site.partition,
        "account": site.account,
        "nodes": nodes or 1,
        "ntasks-per-node": site.node_ranks if nodes else 1,
        "cpus-per-task": site.cpus_per_rank,
    }
    # Where Slurm does not count GPUs, only a whole node keeps two jobs off the same one.
    shares_node = not nodes and not (gpus and site.gpu_option == "none")
    options |= _for_one_process(site) if shares_node else site.sbatch
    if gpus:
        return _with_gpus(options, site, nodes or 1, gpus)
    if "mem-per-gpu" in options:
        options["mem"] = options["mem-per-gpu"]
    if site.cpu_sbatch.keys() & _MEMORY:
        options = _without(options, _MEMORY)
    return _without(options, _ABOUT_GPUS) | site.cpu_sbatch


def _for_one_process(site: Site) -> Options:
    options = _without(dict(site.sbatch), _SHAPE_OF_A_RUN)
    if options.get("exclusive") not in ("user", "mcs"):  # these keep out other people's jobs only
        options.pop("exclusive", None)
    if site.task_memory:
        return _without(options, _MEMORY) | {"mem": site.task_memory}
    if size := re.fullmatch(r"(\d{1,15})([KMGT]?)B?", str(options.get("mem")).upper()):
        megabytes = math.ceil(int(size[1]) * _MEGABYTES[size[2]] / site.node_ranks)
        options["mem"] = f"{megabytes}M" if megabytes else _TASK_MEMORY  # 0 stands for all of a node's
    return options


def _with_gpus(options: Options, site: Site, nodes: int, gpus: int) -> Options:
    if site.gpu_option == "none":
        return options
    count = {"gpus": nodes * gpus, "gpus-per-task": 1}.get(site.gpu_option, gpus)
    request = f"{site.gpu_type}:{count}" if site.gpu_type else str(count)
    if site.gpu_option == "gres":
        request = f"gpu:{request},{options['gres']}" if options.get("gres") else f"gpu:{request}"
    return options | {site.gpu_option: request}


def _without(options: Options, names: tuple[str, ...]) -> Options:
    return {name: value for name, value in options.items() if name not in names}
