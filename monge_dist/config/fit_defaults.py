"""The recipe that `fit` uses: rules in the cost, the width, the number of rows and the time budget."""

from typing import Any

_LEAST_SPHERE_WIDTH_FOR_TWO_WAY = 32  # below it, the sphere is too far from flat


def default_objective(cost: str, width: int) -> str:
    is_flat = cost == "quadratic" or (cost == "cosine" and width >= _LEAST_SPHERE_WIDTH_FOR_TWO_WAY)
    return "two_way" if is_flat else "saddle"


def fit_defaults(objective: str, width: int, rows: float, max_seconds: float | None) -> dict[str, Any]:
    """`rows` is the effective number on the smaller side."""
    steps = _between(600, 18 * rows**0.5, 10_000)
    # 1 for a run of half a minute. Longer runs pay for wider networks and larger batches.
    effort = min(max_seconds / 30, rows / 2000) if max_seconds else steps / 2000
    growth = max(effort, 0.3) ** 0.2
    units = 26 * min(width, 64) ** (1 / 3) * growth
    if max_seconds and objective == "two_way":  # many rows hold detail that only a wider network can draw
        units = max(units, min(units * min((rows / 20_000) ** 0.25, width**0.4), 104 * effort**0.3))
    hidden = 16 * round(_between(32, units, 256) / 16)
    batch = 128 * round(_between(256, min((1024 if width < 8 else 512) * growth, rows / 5), 4096) / 128)
    lr = _between(0, 0.05 / (min(width, 256) + 2) ** 0.4, min(0.02, 1.6 / hidden))
    network = {
        "kind": "skip",
        "width": hidden,
        "layers": 3,
        "lr": lr,
    }
    tables: dict[str, Any] = {
        "task": "arrays",
        "objective": objective,
        "data": {"noise": round(min(0.25, 2 / rows**0.5), 3) if rows < 100_000 else 0},
        "map": network,
        "train": {"steps": round(steps), "batch": batch, "schedule": "linear", "ema": 0.99},
        "optimizer": {"kind": "soap", "betas": [0.5, 0.99]},
        "checkpoint": {"every": 2000},
        "log": {"every": 50},
    }
    if objective in ("saddle", "wasserstein_gan"):
        tables["map"] = network | {"lr": round(lr / 4, 5), "updates": 2}
        tables["potential"] = network | {"lr": round(lr / 6, 5), "batches": 2}
        tables["train"] |= {"steps": round(steps / 2), "batch": batch // 2}
    if max_seconds:  # a small set has nothing more to teach after so many steps
        tables["train"] |= {"max_seconds": max_seconds, "steps": max(3 * tables["train"]["steps"], round(rows))}
    return tables


def _between(low: float, value: float, high: float) -> float:
    return float(f"{min(max(value, low), high):.3g}")
