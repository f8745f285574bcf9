"""The masses of an unbalanced map."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from monge_dist.metrics.canvas import new_figure
from monge_dist.metrics.scatter import in_plane


def draw_masses(rows: Mapping[str, tuple[np.ndarray, np.ndarray, Sequence[Mapping]]]) -> Figure:
    """For each name: source points, their masses, and five quantiles of the masses at several τ, ours in the middle."""
    figure = new_figure(10, 3.8 * len(rows))
    for (left, right), (name, (x, mass, curve)) in zip(
        figure.subplots(len(rows), 2, squeeze=False), rows.items(), strict=True
    ):
        most = float(np.clip(np.exp(np.quantile(np.abs(np.log(mass)), 0.95)), 2, 30))
        dots = left.scatter(
            *in_plane([x.astype(float)])[0].T, c=mass, norm=LogNorm(1 / most, most), cmap="coolwarm", s=7
        )
        figure.colorbar(dots, label="mass", ticks=[1 / most, 1, most], format="%.2g").minorticks_off()
        left.set_title(name[:60], parse_math=False)
        taus, quantiles = [own["tau"] for own in curve], np.array([own["mass_quantiles"] for own in curve]).clip(1e-3)
        for outer, alpha in ((0, 0.15), (1, 0.3)):
            right.fill_between(taus, quantiles[:, outer], quantiles[:, -1 - outer], color="C0", alpha=alpha, lw=0)
        right.plot(taus, quantiles[:, 2], "C0o-")
        right.axvline(taus[len(taus) // 2], color="0.4", ls=":")
        right.set(xscale="log", yscale="log", xlabel="τ; this map's is dotted", ylabel="mass")
    return figure
