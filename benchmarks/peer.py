"""How much sooner `monge_dist.fit` reaches the error that OTT-JAX's `ExpectileNeuralDual` has after ten minutes.

It needs the extra `peers`. The last line is a JSON object.
"""

import json
import time
from collections.abc import Iterator

import jax
import numpy as np
import optax
import torch
from ott.neural.methods.expectile_neural_dual import ExpectileNeuralDual
from ott.neural.networks.potentials import MLP
from torch import Tensor

import monge_dist
from benchmarks.harness import data_parser
from benchmarks.planted import l2_uvp
from benchmarks.w2 import W2Problem

ROWS = 1_000_000
BATCH = 1024
OUR_BUDGETS = (15, 30, 60, 120, 240, 480)


def batches(rows: Tensor, seed: int) -> Iterator[np.ndarray]:
    values, random = rows.numpy(), np.random.default_rng(seed)
    while True:
        yield values[random.integers(len(values), size=BATCH)]


def peer_solver(width: int, steps: int) -> ExpectileNeuralDual:
    hidden = [512 if width >= 64 else 128] * 3
    schedule = optax.cosine_decay_schedule(3e-4, steps, alpha=1e-2)
    return ExpectileNeuralDual(
        width,
        MLP(dim_hidden=[*hidden, 1], act_fn=jax.nn.elu),
        MLP(dim_hidden=[*hidden, 1], act_fn=jax.nn.elu),
        optax.adam(schedule, b1=0.9, b2=0.9),
        optax.adam(schedule, b1=0.9, b2=0.7),
        expectile=0.9,
        expectile_loss_coef=0.3,
        num_train_iters=steps,
        valid_freq=10**9,
    )


def train_peer(solver: ExpectileNeuralDual, source: Tensor, target: Tensor) -> float:
    started = time.perf_counter()
    solver(*[batches(source, 0), batches(target, 1)] * 2)
    jax.block_until_ready(solver.state_f.params)
    return time.perf_counter() - started


def compare(problem: W2Problem, seconds: float) -> dict[str, float | None]:
    generator = torch.Generator().manual_seed(0)
    source, other, x = (problem.source(rows, generator) for rows in (ROWS, ROWS, 16_384))
    target, true = problem.true_map(other), problem.true_map(x)

    # The peer's schedule is fitted to the time, from a trial that is not counted.
    trial = peer_solver(problem.width, 100)
    train_peer(trial, source, target)
    steps = round(100 * seconds / train_peer(trial, source, target))
    solver = peer_solver(problem.width, steps)
    peer_seconds = train_peer(solver, source, target)
    peer_error = l2_uvp(torch.tensor(np.asarray(solver.to_dual_potentials().transport(x.numpy()))), true)

    for budget in OUR_BUDGETS:
        started = time.perf_counter()
        transport = monge_dist.fit(source, target, max_seconds=budget)
        our_seconds, our_error = time.perf_counter() - started, l2_uvp(transport(x), true)
        if our_error <= peer_error:
            break
    return {
        "peer_steps": steps,
        "peer_seconds": round(peer_seconds),
        "peer_l2_uvp": round(peer_error, 3),
        "our_seconds": round(our_seconds, 1),
        "our_l2_uvp": round(our_error, 3),
        "sooner_by": round(peer_seconds / our_seconds, 1) if our_error <= peer_error else None,
    }


def main() -> None:
    parser = data_parser(__doc__)
    parser.add_argument("widths", nargs="*", type=int, default=[16, 64])
    parser.add_argument("--seconds", type=float, default=600, help="the peer's time")
    options = parser.parse_args()
    results = {}
    for width in options.widths:
        results[f"w2-{width}"] = compare(W2Problem(options.data / "w2-benchmark", width), options.seconds)
        print(f"w2-{width}", results[f"w2-{width}"], flush=True)
    print(json.dumps(results))


if __name__ == "__main__":
    main()
