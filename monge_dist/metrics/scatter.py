"""A picture of a map between point clouds."""

import numpy as np
from matplotlib.figure import Figure

from monge_dist.metrics.canvas import new_figure

_POINTS, _ARROWS = 1500, 50


def draw_map(source: np.ndarray, mapped: np.ndarray, target: np.ndarray) -> Figure:
    """Left: the source, coloured by position. Right: the same points after the map, over the target in grey."""
    source, mapped, target = (values[:_POINTS].astype(float) for values in (source, mapped, target))
    one_space = source.shape[1] == target.shape[1]
    figure = new_figure(10, 4.8)
    left, right = figure.subplots(1, 2)
    if one_space:
        source, mapped, target = _in_plane([source, mapped, target])
    else:
        (source,), (mapped, target) = _in_plane([source[:, :2]]), _in_plane([mapped, target])
    centred = source - source.mean(axis=0)
    colours = {"c": np.arctan2(centred[:, 1], centred[:, 0]), "cmap": "hsv", "s": 5}
    left.scatter(*source.T, **colours)
    if one_space:
        left.scatter(*target.T, c="0.75", s=5, zorder=0)
        moves = (mapped - source)[:_ARROWS]
        left.quiver(*source[:_ARROWS].T, *moves.T, angles="xy", scale_units="xy", scale=1, width=0.003)
    right.scatter(*target.T, c="0.75", s=5)
    right.scatter(*mapped.T, **colours)
    left.set_title("source, and where the map sends it" if one_space else "source, in its first columns")
    right.set_title("mapped source, over the target in grey")
    return figure


def _in_plane(clouds: list[np.ndarray]) -> list[np.ndarray]:
    """Wider clouds on their two joint principal axes; those of one column on a strip each."""
    dim = clouds[0].shape[1]
    if dim == 1:
        strips = (np.random.default_rng(0).random((len(cloud), 1)) - 2 * (n > 0) for n, cloud in enumerate(clouds))
        return list(map(np.hstack, zip(clouds, strips, strict=True)))
    axes = np.linalg.eigh(np.cov(np.concatenate(clouds).T))[1][:, :-3:-1] if dim > 2 else np.eye(2)
    return [cloud @ axes for cloud in clouds]
