"""What the host does for `cc3m`: its launches, its waits for the device, and its time when arithmetic does not count.

With --against CHECKOUT, the same is measured on that copy of the project, such as a released one. It prints JSON.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from unittest import mock

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from benchmarks.harness import trainer_for
from benchmarks.synthetic import write_synthetic_shards

TINY_WIDTH = 8
TINY = [f"map.{key}={TINY_WIDTH}" for key in ("width", "head_width")] + ["map.heads=1", f"potential.width={TINY_WIDTH}"]
_OPERATORS = ("aten::", "c10d::", "mkldnn::", "inductor::")
_KERNELS = ("cpp_fused", "triton_")


def _events(work: Callable[[], object]) -> list:
    on_gpu = [ProfilerActivity.CUDA] * torch.cuda.is_available()
    with profile(activities=[ProfilerActivity.CPU, *on_gpu]) as profiler, record_function("work"):
        work()
    events = [event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CPU]
    span = next(event for event in events if event.name == "work").time_range
    return [event for event in events if span.start <= event.time_range.start <= span.end]


def _is_launch(event) -> bool:
    return event.name.startswith(_OPERATORS) or any(name in event.name for name in _KERNELS)


def _is_outermost(event) -> bool:
    while event := event.cpu_parent:
        if _is_launch(event):
            return False
    return True


def launches_per_update(trainer) -> int:
    """Operator calls, views included, and compiled kernels in one update of T, with no graph replayed.

    A CPU's compiled kernels show only if they were built under `profiled_kernels`.
    """
    engine, calls = trainer.engine, []
    with mock.patch.object(engine, "update", side_effect=lambda *a, f=engine.update: calls.append(a) or f(*a)):
        trainer.run_round()
    unrecorded = {phase: getattr(fast, "gradient", fast) for phase, fast in getattr(engine, "fast", {}).items()}
    with mock.patch.object(engine, "fast", unrecorded, create=True):
        engine.update(*calls[0])
        return sum(_is_launch(event) and _is_outermost(event) for event in _events(lambda: engine.update(*calls[1])))


def profiled_kernels():
    from torch._inductor import config

    return config.patch({"cpp.enable_kernel_profile": True})


def syncs_per_round(trainer) -> int:
    """On a GPU, CUDA's own count. On a CPU, the calls that would wait on a GPU: reads of values, and `synchronize`."""
    if trainer.world.device.type == "cuda":
        return sum("Synchronize" in event.name for event in _events(trainer.run_round))
    owners = [(torch.Tensor, "tolist"), (torch.Tensor, "numpy"), (torch.Tensor, "cpu"), (torch.cpu, "synchronize")]
    if deepspeed := sys.modules.get("deepspeed"):
        owners += [(type(deepspeed.get_accelerator()), "synchronize")]
    with ExitStack() as stack:
        spies = [
            stack.enter_context(mock.patch.object(owner, name, autospec=False, new=_counted(getattr(owner, name))))
            for owner, name in owners
        ]
        events = _events(trainer.run_round)
    reads = sum(
        event.name in ("aten::item", "aten::is_nonzero", "aten::nonzero") and _is_outermost(event) for event in events
    )
    return reads + sum(spy.calls for spy in spies)


def _counted(function: Callable) -> Callable:
    def spy(*arguments, **options):
        spy.calls += 1
        return function(*arguments, **options)

    spy.calls = 0
    return spy


def measure(overrides: list[str]) -> dict[str, float]:
    with TemporaryDirectory() as folder:
        write_synthetic_shards(Path(folder), 20_000, TINY_WIDTH)
        with trainer_for("cc3m", [f"data.shards={folder}", *TINY, *overrides]) as trainer, profiled_kernels():
            trainer.monitor.say = print
            getattr(trainer, "speed_up", lambda: None)()
            seconds = []
            for _ in range(40):
                started = time.perf_counter()
                trainer.run_round()
                seconds.append(time.perf_counter() - started)
            return {
                "host_ms_per_update": round(1e3 * median(seconds) / sum(p.updates for p in trainer.task.phases), 2),
                "launches_per_update": launches_per_update(trainer),
                "syncs_per_round": syncs_per_round(trainer),
            }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, metavar="CHECKOUT")
    parser.add_argument("--as-is", action="store_true", help="do not add engine.compile=true")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="recipe keys to override")
    options = parser.parse_args()
    result: dict = measure(["engine.compile=true"] * (not options.as_is) + options.overrides)
    if options.against:
        command = [sys.executable, "-P", __file__, "--as-is", *options.overrides]
        output = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(options.against)})
        result["against"] = other = json.loads(output.splitlines()[-1])
        result["less_host_time"] = round(other["host_ms_per_update"] / result["host_ms_per_update"], 2)
    print(json.dumps(result))


if __name__ == "__main__":
    main()
