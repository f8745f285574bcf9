"""Tables of many shapes with a planted Monge map, and the simple maps that `fit` has to match on them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

TEST_ROWS = 2000
SHRINKS = (0.9, 0.6, 0.3, 0.1, 0.03, 0.003, 1e-8)

# Rows × columns : source : map. Each set has its own seeds.
SETS = {
    "development": """
        100x1:normal:shift 100x1:normal:bent 300x1:skewed:columns 3000x1:normal:bent 30000x1:skewed:linear
        100x2:normal:linear 200x2:blood:bent 1000x2:normal:bent 2000x2:blood:linear 10000x2:skewed:bent
        100x5:mixed:diagonal 500x5:normal:bent 1500x8:climate:linear 1500x8:climate:bent 3000x4:mixed:shift
        10000x8:normal:bent 10000x8:mixed:columns 100000x10:skewed:bent 2000x11:proteins:diagonal 300x11:proteins:linear
        100x20:normal:shift 1000x20:mixed:linear 3000x20:skewed:columns 2000x20:cells:bent 10000x30:mixed:bent
        30000x16:normal:linear 200x50:mixed:diagonal 5000x50:normal:linear 600x64:digits:shift 600x64:digits:linear
        500x100:cells:shift 2000x100:cells:linear 2000x100:cells:diagonal 2000x100:cells:bent 10000x100:normal:bent
        500x200:normal:shift 3000x200:normal:shift 3000x200:mixed:linear 100x500:normal:diagonal 3000x512:clip:shift
        1000x512:clip:linear 300x1000:mixed:linear 1000x2000:normal:diagonal 2500x2000:mixed:shift
    """,
    "final": """
        150x1:skewed:shift 120x1:skewed:bent 700x1:normal:columns 8000x1:skewed:bent 100000x1:normal:linear
        100x3:mixed:linear 400x2:normal:bent 1200x2:blood:bent 3000x2:blood:diagonal 15000x3:mixed:bent
        130x6:normal:diagonal 800x4:skewed:bent 1000x8:climate:shift 1400x8:climate:columns 4000x6:normal:shift
        12000x5:skewed:bent 20000x12:normal:columns 100000x6:mixed:bent 2500x11:proteins:bent 400x11:proteins:shift
        100x30:mixed:shift 1500x15:normal:linear 2500x25:mixed:columns 2000x10:cells:linear 10000x20:normal:bent
        20000x24:skewed:diagonal 250x40:normal:linear 4000x60:mixed:diagonal 500x64:digits:diagonal 700x64:digits:bent
        300x100:cells:linear 2000x100:cells:shift 1500x50:cells:columns 2000x70:cells:bent 20000x60:mixed:bent
        700x300:normal:shift 4000x150:skewed:shift 2000x250:normal:linear 150x800:mixed:shift 2000x512:clip:diagonal
        3000x512:clip:linear 500x1200:normal:linear 600x2000:mixed:shift 2200x1500:normal:diagonal
    """,
}
SEEDS = {"development": 0, "final": 2}


@dataclass(frozen=True)
class Planted:
    name: str
    x: np.ndarray
    y: np.ndarray
    new: np.ndarray
    true: np.ndarray  # the map's value at `new`

    def error(self, mapped: np.ndarray) -> float:
        return float(100 * np.square(mapped - self.true).sum(axis=1).mean() / self.true.var(axis=0).sum())


def names_of(which: str) -> list[str]:
    return SETS[which].split()


def planted(name: str, which: str, data: Path) -> Planted:
    shape, source, kind = name.split(":")
    rows, dim = map(int, shape.split("x"))
    random = np.random.default_rng([SEEDS[which], *name.encode()])
    pool = _source(source, 2 * rows + TEST_ROWS, dim, random, data)
    true_map = _true_map(kind, pool, random)
    x, other, new = np.split(pool, [rows, 2 * rows])
    return Planted(name, x, true_map(other), new, true_map(new))


def _source(kind: str, rows: int, dim: int, random: np.random.Generator, data: Path) -> np.ndarray:
    from sklearn.datasets import load_digits

    real: dict[str, Callable[[], np.ndarray]] = {
        "cells": lambda: np.load(data / "cells/day_2.npy"),
        "clip": lambda: np.load(data / "clip-products/train_image.npy"),
        "climate": lambda: np.loadtxt(data / "climate/gcm_p.csv", delimiter=",", skiprows=1),
        "proteins": lambda: np.loadtxt(data / "sachs/sachs.tsv", skiprows=1),
        "blood": lambda: np.loadtxt(data / "hematopoiesis/mouse_hematopoiesis.csv", delimiter=",", skiprows=1)[:, 1:],
        "digits": lambda: load_digits().data,
    }
    if kind in real:
        return random.permutation(real[kind]()[:, :dim].astype(float))[:rows]
    values = random.standard_normal((rows, dim))
    values = np.exp(0.5 * values) if kind == "skewed" else values
    return values if kind == "normal" else values * np.arange(1, dim + 1) ** -0.5 @ _rotation(dim, random)


def _rotation(dim: int, random: np.random.Generator) -> np.ndarray:
    return np.linalg.qr(random.standard_normal((dim, dim)))[0]


def _true_map(kind: str, pool: np.ndarray, random: np.random.Generator) -> Callable[[np.ndarray], np.ndarray]:
    """Each is the gradient of a convex function."""
    mean, spreads, dim = pool.mean(axis=0), pool.std(axis=0) + 1e-9, pool.shape[1]
    offset, gains = spreads * random.standard_normal(dim), np.exp(0.4 * random.standard_normal(dim))
    if kind in ("shift", "diagonal"):
        return lambda x: x * (gains if kind == "diagonal" else 1) + offset
    if kind == "linear":
        axes = _rotation(dim, random)
        return lambda x: (x @ axes * gains) @ axes.T + offset
    # Steps across the columns, or across at most 16 directions.
    axes = np.eye(dim) if kind == "columns" else _rotation(dim, random)[:, :16]
    widths, places = (pool @ axes).std(axis=0) + 1e-9, 0.5 * random.standard_normal(axes.shape[1])
    return lambda x: 0.5 * x + (1.5 * widths * np.tanh(3 * ((x - mean) @ axes / widths - places))) @ axes.T


def closed_forms(problem: Planted) -> Iterator[tuple[str, np.ndarray]]:
    """Their outputs on the new rows. They are written apart from the package's own."""
    x, y, new = (
        rows - side.mean(axis=0)
        for rows, side in zip((problem.x, problem.y, problem.new), (problem.x, problem.y, problem.x), strict=True)
    )
    mean, dim = problem.y.mean(axis=0), x.shape[1]
    yield "shift", mean + new
    yield "scalar", mean + new * np.linalg.norm(y) / np.linalg.norm(x)
    yield "diagonal", mean + new * y.std(axis=0) / np.maximum(x.std(axis=0), 1e-12 * x.std()) * (x.std(axis=0) > 0)
    if dim == 1:
        yield "sorting", mean + np.interp(new, np.sort(x[:, 0]), np.sort(y[:, 0]))
        return
    covariances = [side.T @ side / len(side) for side in (x, y)]
    for shrink in SHRINKS if dim <= 600 else SHRINKS[:4:2]:
        for name, plain in (("diagonal", np.diag), ("sphere", lambda v: v.mean() * np.eye(dim)))[: 1 + (dim <= 600)]:
            a, b = ((1 - shrink) * own + shrink * plain(np.diag(own) + 1e-9 * own.max()) for own in covariances)
            root, inverse_root = _powers(a, 0.5, -0.5)
            yield (
                f"linear, {shrink:g} to the {name}",
                mean + new @ inverse_root @ _powers(root @ b @ root, 0.5)[0] @ inverse_root,
            )


def _powers(matrix: np.ndarray, *exponents: float) -> list[np.ndarray]:
    values, basis = np.linalg.eigh(matrix)
    return [basis * np.maximum(values, 1e-15 * values[-1]) ** exponent @ basis.T for exponent in exponents]
