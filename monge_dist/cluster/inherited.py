"""Which variables of the submitting shell a job inherits. That shell may itself be in a job, or be a rank."""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

from monge_dist.config.ranks import environment

if TYPE_CHECKING:
    from monge_dist.config.site import Site

# These say which cluster, who pays and where to run. By the sbatch option that each stands for, if any.
_CHOICES = {
    "SLURM_CONF": None,
    "SLURM_CONF_SERVER": None,
    "SLURM_JWT": None,
    "SLURM_MPI_TYPE": None,
    "SLURM_CLUSTERS": "clusters",
    "SLURM_HINT": "hint",
    "SBATCH_ACCOUNT": "account",
    "SBATCH_CLUSTERS": "clusters",
    "SBATCH_CLUSTER_CONSTRAINT": "cluster-constraint",
    "SBATCH_CONSTRAINT": "constraint",
    "SBATCH_HINT": "hint",
    "SBATCH_NETWORK": "network",
    "SBATCH_PARTITION": "partition",
    "SBATCH_QOS": "qos",
    "SBATCH_RESERVATION": "reservation",
    "SBATCH_WCKEY": "wckey",
}
_OF_ANOTHER_JOB = re.compile(
    r"(SLURMD?|SBATCH|SRUN|SALLOC|SQUEUE|SCONTROL|_SLURM_SPANK|TORCHELASTIC|PMI|OMPI_COMM_WORLD)_.*"
    r"|PMIX_(?!MCA_).*"
    r"|((LOCAL|GROUP|ROLE|NODE)_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)"
    r"|(CUDA|ROCR|HIP)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|ZE_AFFINITY_MASK"
    r"|MONGE_DIST_(BUILD_TASK|FAULT_FILE|GPUS|RENDEZVOUS|STOP_FILE|SITE_.*)"
)


def inherited(variables: Mapping[str, str], options: Collection[str] = ()) -> dict[str, str]:
    """`options` are those that the script sets. sbatch would let a variable override them."""
    dropped = {name for name in variables if _OF_ANOTHER_JOB.fullmatch(name)}
    dropped -= {name for name, option in _CHOICES.items() if option not in options}
    if "SLURM_JOB_ID" in variables:
        dropped.add("TMPDIR")  # many sites remove it when that job ends
    if "MONGE_DIST_RENDEZVOUS" in variables:
        dropped |= {"GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"}  # loopback
    return {name: value for name, value in variables.items() if name not in dropped}


@contextmanager
def as_in_a_job(site: "Site") -> Iterator[None]:
    """For the checks before queueing. Import fsspec and the hub's client inside it: they read their variables once."""
    with environment(site.storage_environment()):
        os.environ.pop("RANK", None)  # only a first rank checks everything
        yield
