"""Points on the Earth as unit vectors, which have no seam at the date line or the poles."""

from functools import cached_property

import numpy as np
from scipy.spatial import KDTree

EARTH_RADIUS_KM = 6371.0


def to_vectors(degrees: np.ndarray) -> np.ndarray:
    """From [rows, 2] latitudes and longitudes."""
    latitude, longitude = np.radians(degrees.astype(np.float64)).T
    return np.stack([np.cos(latitude) * np.cos(longitude), np.cos(latitude) * np.sin(longitude), np.sin(latitude)], 1)


def to_degrees(vectors: np.ndarray) -> np.ndarray:
    x, y, z = vectors.astype(np.float64).T
    return np.degrees(np.stack([np.arctan2(z, np.hypot(x, y)), np.arctan2(y, x)], axis=1))


def even_points(count: int) -> np.ndarray:
    """A Fibonacci lattice: each point stands for the same area."""
    numbers = np.arange(count) + 0.5
    latitudes = np.degrees(np.arcsin(1 - 2 * numbers / count))
    return to_vectors(np.stack([latitudes, numbers * 180 * (3 - 5**0.5) % 360], axis=1))


class Land:
    """`mask` has its rows from north to south, and its columns eastwards from the date line."""

    def __init__(self, mask: np.ndarray) -> None:
        self.mask = mask

    def contains(self, vectors: np.ndarray) -> np.ndarray:
        (height, width), (latitude, longitude) = self.mask.shape, to_degrees(vectors).T
        rows = np.minimum(((90 - latitude) / 180 * height).astype(int), height - 1)
        return self.mask[rows, ((longitude + 180) / 360 * width).astype(int) % width]

    def even_points(self, count: int) -> np.ndarray:
        """About so many, in no order."""
        points = even_points(round(count / self.contains(even_points(100_000)).mean()))
        return np.random.default_rng(0).permutation(points[self.contains(points)])

    def nearest(self, vectors: np.ndarray) -> np.ndarray:
        """Points on land stay, and the others go to the centre of the nearest cell of land."""
        at_sea, moved = ~self.contains(vectors), vectors.astype(np.float64)
        moved[at_sea] = self._coast.data[self._coast.query(moved[at_sea])[1]]
        return moved

    def inland(self) -> "Land":
        """Without the cells that touch the sea."""
        return Land(
            self.mask & np.all([np.roll(self.mask, shift, axis) for shift in (-1, 1) for axis in (0, 1)], axis=0)
        )

    @cached_property
    def _coast(self) -> KDTree:
        cells = (np.argwhere(self.mask & ~self.inland().mask) + 0.5) / self.mask.shape
        return KDTree(to_vectors(cells * (-180, 360) + (90, -180)))
