"""The recipe that `fit` uses: rules in the cost, the dimension, the number of rows and the time budget."""

from typing import Any


def fit_defaults(
    objective: str,
    takes_turns: bool,
    dim: int,
    rows: float,
    max_seconds: float | None,
    own_width: int = 0,
    conditions: int = 1,
) -> dict[str, Any]:
    """`rows` is the effective number on the smaller side, and `own_width` the widest layer of the user's networks.

    With many `conditions`, `rows` are those at each. They share a network, so each learns something from the others.
    """
    rows, own_rows = rows * conditions**0.5, rows
    steps = _between(600, 18 * rows**0.5, 10_000) * conditions**0.15
    # 1 for a run of half a minute. Longer runs pay for wider networks and larger batches.
    effort = min(max_seconds / 30, rows / 2000) if max_seconds else steps / 2000
    growth = max(effort, 0.3) ** 0.2
    units = 26 * min(dim, 64) ** (1 / 3) * growth
    if max_seconds and objective == "two_way":  # many rows hold detail that only a wider network can draw
        units = max(units, min(units * min((rows / 20_000) ** 0.25, dim**0.4), 104 * effort**0.3))
    # With few rows for its dimension, a network learns their accidents before it finds the map's few directions.
    is_thin = objective == "two_way" and 10 <= dim <= 256 and rows < 100_000
    decay = round(min(1, 100 * dim / own_rows) * min(1, dim / 40), 2) * is_thin
    steps, units = steps * (1 - decay / 2), units * (1 - 0.45 * decay)
    hidden = 16 * round(_between(32, units, 256) / 16)
    batch = 128 * round(_between(256, min((1024 if dim < 8 else 512) * growth, rows / 5), 4096) / 128)
    lr = _between(0, 0.05 / (min(dim, 256) + 2) ** 0.4, min(0.02, 1.6 / max(hidden, own_width)))
    network = {
        "kind": "skip",
        "width": hidden,
        "layers": 3,
        "lr": lr,
    }
    tables: dict[str, Any] = {
        "task": "arrays",
        "objective": objective,
        "data": {"noise": round(min(0.25, 2 / own_rows**0.5), 3) if own_rows < 100_000 else 0},
        "map": network,
        "train": {"steps": round(steps), "batch": batch, "schedule": "linear", "ema": 0.99},
        "optimizer": {"kind": "soap", "betas": [0.5, 0.99], "weight_decay": decay},
        "checkpoint": {"every": 2000},
        "log": {"every": 50},
    }
    # Fewer rows teach a network nothing, and sorting solves one column.
    tables["train"]["patience"] = 0.3 if dim > 1 and min(rows, 2 * own_rows) >= max(300, 10 * dim) else 0
    if objective == "entropic":
        tables["map"] = network | {"lr": round(lr / 2, 5)}
        tables["potential"] = network | {"lr": round(lr / 3, 5)}
        tables["train"] |= {"batch": batch // 2}
    if takes_turns:  # a map and a potential
        tables["map"] = network | {"lr": round(lr / 4, 5), "updates": 2}
        tables["potential"] = network | {"lr": round(lr / 6, 5), "batches": 2}
        tables["train"] |= {"steps": round(steps / 2), "batch": batch // 2}
    if max_seconds:  # a small set has nothing more to teach after so many steps
        tables["train"] |= {"max_seconds": max_seconds, "steps": max(3 * tables["train"]["steps"], round(rows))}
        if objective == "two_way" and effort >= 2:  # its large batches are steady enough for a shorter memory
            tables["optimizer"]["betas"] = [0.7, 0.95]
            sharpness = _between(1, 10 / dim, 2.5) if rows >= 100_000 else 1
            network |= {"sharpness": sharpness, "lr": _between(0, lr / sharpness**1.5, lr)}
    elif objective == "two_way" and dim <= 4 and rows <= 5000:
        # The set's own sampling error outweighs what more steps or a larger batch would mend.
        tables["train"] |= {"steps": max(400, round(steps * rows / 5000)), "batch": 192}
    return tables


def _between(low: float, value: float, high: float) -> float:
    return float(f"{min(max(value, low), high):.3g}")
