"""Small distributions with known maps between them, which recipes name as `example:NAME`."""

from collections.abc import Callable

import numpy as np

from monge_dist.config.choices import choose

ROWS = 50_000
CAP_COLATITUDE = np.pi / 4


def _directions(random: np.random.Generator) -> np.ndarray:
    angles = random.uniform(0, 2 * np.pi, ROWS)
    return np.stack([np.cos(angles), np.sin(angles)], axis=1)


def _annulus(inner: float, outer: float) -> Callable[[np.random.Generator], np.ndarray]:
    return lambda random: np.sqrt(random.uniform(inner**2, outer**2, (ROWS, 1))) * _directions(random)


def _cap(pole: int) -> Callable[[np.random.Generator], np.ndarray]:
    def sample(random: np.random.Generator) -> np.ndarray:
        heights = random.uniform(np.cos(CAP_COLATITUDE), 1, (ROWS, 1))
        return np.hstack([np.sqrt(1 - heights**2) * _directions(random), pole * heights])

    return sample


def gaussian_law(dim: int, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """A mean, and a factor L of the covariance LᵀL, with deviations from ½ to 2 along random axes."""
    axes = np.linalg.qr(random.standard_normal((dim, dim)))[0]
    return random.standard_normal(dim), np.geomspace(0.5, 2, dim)[:, None] * axes


def _gaussian(dim: int) -> Callable[[np.random.Generator], np.ndarray]:
    def sample(random: np.random.Generator) -> np.ndarray:
        mean, factor = gaussian_law(dim, random)
        return mean + random.standard_normal((10 * ROWS, dim)) @ factor

    return sample


_EXAMPLES: dict[str, Callable[[np.random.Generator], np.ndarray]] = {
    "outer_annulus": _annulus(4, 6),
    "inner_annulus": _annulus(1, 2),
    "north_cap": _cap(1),
    "south_cap": _cap(-1),
    "gaussian_a_2d": _gaussian(2),
    "gaussian_b_2d": _gaussian(2),
    "gaussian_a_16d": _gaussian(16),
    "gaussian_b_16d": _gaussian(16),
    "gaussian_3d": lambda random: random.standard_normal((ROWS, 3)),
}


def example_rows(name: str) -> np.ndarray:
    name = choose(name, _EXAMPLES, "example")
    return _EXAMPLES[name](np.random.default_rng(list(name.encode())))
