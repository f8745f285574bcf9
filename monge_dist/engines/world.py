"""The ranks of a job."""

import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from importlib import import_module
from tempfile import TemporaryDirectory

import torch
from torch import Tensor, distributed

from monge_dist.config.errors import MongeError
from monge_dist.config.ranks import RENDEZVOUS_VARIABLE, environment, launched_ranks, loopback_environment
from monge_dist.config.specs import EngineSpec
from monge_dist.core.gpus import take_gpu, usable_gpus
from monge_dist.engines.watchdog import Watchdog

_GRACE_SECONDS = 30  # torch gives up so much later than the watchdog does


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1
    watchdog: Watchdog | None = None

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def reach_exchange(self) -> None:
        """Call it before waiting for the other ranks, so that a stalled job knows who is behind."""
        if self.watchdog:
            self.watchdog.reached += 1

    def sum(self, values: Tensor) -> Tensor:
        if self.size > 1:
            self.reach_exchange()
            distributed.all_reduce(values)
        return values

    def total(self, *values: float) -> list[float]:
        if self.size == 1:
            return list(values)
        return self.sum(torch.tensor(values, dtype=torch.float64, device=self.device)).tolist()

    def share(self, content: bytes) -> bytes:
        """The main rank's `content`, on every rank."""
        if self.size == 1:
            return content
        size = int(self.sum(torch.tensor(len(content) * self.is_main, device=self.device)))
        if not size:
            return b""
        buffer = torch.frombuffer(bytearray(content if self.is_main else size), dtype=torch.uint8).to(self.device)
        distributed.broadcast(buffer, src=0)
        return buffer.cpu().numpy().tobytes()

    def gather(self, content: bytes) -> list[bytes]:
        """Every rank's `content`, on every rank."""
        if self.size == 1:
            return [content]
        sizes = [int(size) for size in self.total(*(len(content) * (rank == self.rank) for rank in range(self.size)))]
        own = torch.frombuffer(bytearray(content.ljust(max(1, *sizes))), dtype=torch.uint8).to(self.device)
        found = [torch.empty_like(own) for _ in sizes]
        distributed.all_gather(found, own)
        return [buffer[:size].cpu().numpy().tobytes() for buffer, size in zip(found, sizes, strict=True)]

    def copy_from_main(self, module: torch.nn.Module) -> None:
        if self.size > 1:
            self.reach_exchange()
            for tensor in module.state_dict().values():
                distributed.broadcast(tensor, src=0)


@contextmanager
def join_world(spec: EngineSpec, joins_launcher: bool = True) -> Iterator[World]:
    """Join the ranks that the launcher's environment describes, or stand alone."""
    with usable_gpus(spec.device) as gpus:
        if joins_launcher and launched_ranks() is not None:
            with _process_group(spec, gpus) as world:
                yield world
        elif spec.kind in ("ddp", "deepspeed"):  # they need a process group even when it has one member
            with (
                TemporaryDirectory() as folder,
                environment(loopback_environment(0, 1, folder)),
                _process_group(spec, gpus) as world,
            ):
                yield world
        else:
            yield World(torch.device("cuda" if gpus else "cpu"))


@contextmanager
def _process_group(spec: EngineSpec, gpus: int) -> Iterator[World]:
    if distributed.is_initialized():
        raise MongeError("this process is in a process group already; use engine.kind=single, or nproc above 1")
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    device = torch.device("cuda", take_gpu(gpus)) if gpus else torch.device("cpu")
    patience, watchdog = timedelta(seconds=spec.timeout + _GRACE_SECONDS), None
    try:
        url = os.environ.get(RENDEZVOUS_VARIABLE, "env://")
        store = next(distributed.rendezvous(url, rank, size, timeout=patience))[0]
        store.set_timeout(patience)
        _check_devices(store, rank, size, str(torch.cuda.get_device_properties(device).uuid) if gpus else "")
        _import_before_the_group(spec, device)
        own_keys = distributed.PrefixStore("group", store)
        backend = "nccl" if gpus else "gloo"
        distributed.init_process_group(backend, timeout=patience, world_size=size, rank=rank, store=own_keys)
        if size > 1:
            watchdog = Watchdog(store, rank, size, spec.timeout)
        world = World(device, rank, size, watchdog)
        with environment(_naming_the_gpu(device)):
            yield world
        world.total(0)
        if watchdog:
            watchdog.close()
        _destroy_group()
    except RuntimeError as error:
        if isinstance(error, distributed.DistError) or "gloo" in str(error):
            cause = watchdog.find_culprits() if watchdog else str(error).splitlines()[0]
            raise MongeError(f"rank {rank} lost contact with the others: {cause}") from error
        raise
    finally:
        if watchdog:
            watchdog.close()
        if distributed.is_initialized() and (size == 1 or not gpus):  # NCCL would wait for the other ranks
            _destroy_group()


def _check_devices(store: distributed.Store, rank: int, size: int, gpu: str) -> None:
    """Before NCCL starts, which would fail obscurely or hang. `gpu` is a UUID, or empty on a CPU."""
    store.set(f"device/{rank}", f"{socket.gethostname()} {gpu}")
    places = [place.decode().rpartition(" ") for place in store.multi_get([f"device/{n}" for n in range(size)])]
    if not any(uuid for _, _, uuid in places):
        return
    for number, (host, _, uuid) in enumerate(places):
        if not uuid:
            raise MongeError(f"rank {number} on {host} has no GPU, and other ranks have one")
        if (first := places.index(places[number])) != number:
            raise MongeError(f"ranks {first} and {number} share one GPU on {host}; start one rank for each GPU")


def _naming_the_gpu(device: torch.device) -> dict[str, str]:
    """DeepSpeed takes the local rank as its GPU's index, and wants Open MPI's to agree."""
    names = os.environ.keys() & {"LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"}
    return dict.fromkeys(names, str(device.index)) if device.type == "cuda" else {}


def _import_before_the_group(spec: EngineSpec, device: torch.device) -> None:
    """These modules have the group as a default argument. Imported later, they would keep its threads alive."""
    import_module("torch.distributed.nn")
    if spec.kind == "deepspeed":
        os.environ["DS_ACCELERATOR"] = device.type  # read on import; unset, DeepSpeed guesses and warns
        import_module("deepspeed")


def _destroy_group() -> None:
    """Through DeepSpeed once it is in use, since it holds on to a group of its own."""
    comm = sys.modules.get("deepspeed.comm")
    (comm if comm and comm.is_initialized() else distributed).destroy_process_group()
