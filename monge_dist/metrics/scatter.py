"""A picture of a map between point clouds."""

from collections.abc import Mapping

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
        source, mapped, target = in_plane([source, mapped, target])
    else:
        (source,), (mapped, target) = in_plane([source[:, :2]]), in_plane([mapped, target])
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


def draw_conditions(clouds: Mapping[str, tuple[np.ndarray, np.ndarray]]) -> Figure:
    """A panel for each condition, in one plane: the mapped source, over the target in grey."""
    flat = iter(in_plane([side[:_POINTS].astype(float) for sides in clouds.values() for side in sides]))
    across, down = min(4, len(clouds)), -(-len(clouds) // 4)
    figure, first = new_figure(max(5, 2.7 * across), 2.6 * down), None
    for place, name in enumerate(clouds, 1):
        panel = figure.add_subplot(down, across, place, sharex=first, sharey=first)
        mapped, target, first = next(flat), next(flat), first or panel
        panel.scatter(target[:, 0], target[:, 1], c="0.7", s=4)
        mapped = mapped[: max(200, len(target))]
        panel.scatter(mapped[:, 0], mapped[:, 1], c="tab:red", s=3, alpha=0.6)
        panel.set_title(name[:40], fontsize=9, parse_math=False)
        panel.tick_params(labelsize=7)
    return figure


def in_plane(clouds: list[np.ndarray]) -> list[np.ndarray]:
    """Wider clouds on their two joint principal axes; those of one column on a strip each."""
    dim = clouds[0].shape[1]
    if dim == 1:
        strips = (np.random.default_rng(0).random((len(cloud), 1)) - 2 * (n > 0) for n, cloud in enumerate(clouds))
        return list(map(np.hstack, zip(clouds, strips, strict=True)))
    axes = np.linalg.eigh(np.cov(np.concatenate(clouds).T))[1][:, :-3:-1] if dim > 2 else np.eye(2)
    return [cloud @ axes for cloud in clouds]
