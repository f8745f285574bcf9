"""The ranks of a job."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from tempfile import TemporaryDirectory

import torch
from torch import Tensor, distributed

from monge_dist.config.errors import MongeError
from monge_dist.config.ranks import RENDEZVOUS_VARIABLE, environment, launched_ranks, loopback_environment
from monge_dist.config.specs import EngineSpec
from monge_dist.core.hardware import default_device
from monge_dist.engines.roll_call import RollCall

_GRACE_SECONDS = 30  # torch gives up so much later than the roll call does


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1
    roll_call: RollCall | None = None

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def reach_exchange(self) -> None:
        """Call it before waiting for the other ranks, so that a stalled job knows who is behind."""
        if self.roll_call:
            self.roll_call.reached += 1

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
    if joins_launcher and launched_ranks() is not None:
        with _process_group(os.environ.get(RENDEZVOUS_VARIABLE, "env://"), spec.timeout) as world:
            yield world
    elif spec.kind in ("ddp", "deepspeed"):  # they need a process group even when it has one member
        with (
            TemporaryDirectory() as folder,
            environment(loopback_environment(0, 1, folder)),
            _process_group(os.environ[RENDEZVOUS_VARIABLE], spec.timeout) as world,
        ):
            yield world
    else:
        yield World(default_device())


@contextmanager
def _process_group(rendezvous: str, timeout: float) -> Iterator[World]:
    from accelerate import PartialState

    if distributed.is_initialized():
        raise MongeError("this process is in a process group already; use engine.kind=single, or nproc above 1")
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    on_gpu = torch.cuda.is_available()
    if on_gpu and int(os.environ["LOCAL_RANK"]) >= torch.cuda.device_count():
        raise MongeError(f"more ranks than the {torch.cuda.device_count()} GPUs of this machine; lower --nproc")
    roll_call = None
    try:
        # Without `cpu`, accelerate makes each CPU rank a job of its own, and says nothing.
        patience = timedelta(seconds=timeout + _GRACE_SECONDS)
        state = PartialState(cpu=not on_gpu, init_method=rendezvous, rank=rank, world_size=size, timeout=patience)
        if not distributed.is_initialized() or (state.process_index, state.num_processes) != (rank, size):
            raise MongeError(f"rank {rank} of {size} came up as {state.process_index} of {state.num_processes}")
        if size > 1:
            roll_call = RollCall(distributed.distributed_c10d._get_default_store(), rank, size, timeout)
        world = World(state.device if on_gpu else torch.device("cpu"), rank, size, roll_call)
        yield world
        world.total(0)
        if roll_call:
            roll_call.close()
        distributed.destroy_process_group()
    except RuntimeError as error:
        if isinstance(error, distributed.DistError) or "gloo" in str(error):
            cause = roll_call.find_culprits() if roll_call else str(error).splitlines()[0]
            raise MongeError(f"rank {rank} lost contact with the others: {cause}") from error
        raise
    finally:
        if roll_call:
            roll_call.close()
        if distributed.is_initialized() and size == 1:
            distributed.destroy_process_group()
        PartialState._reset_state()
