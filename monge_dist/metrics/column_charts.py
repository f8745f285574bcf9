"""Each column before and after a map, beside the target."""

import numpy as np
from matplotlib.figure import Figure

from monge_dist.metrics.canvas import new_figure

MOST_DRAWN = 24
_SIDES = {"source": "tab:blue", "mapped": "tab:red", "target": "0.75"}


def column_table(names: list[str], sides: dict[str, np.ndarray]) -> list[list[str]]:
    """Mean ± standard deviation, range, and the share of zeros where there are any."""

    def summary(values: np.ndarray) -> str:
        zeros = f", {share:.0%} zeros" if (share := np.mean(values == 0)) >= 0.005 else ""
        return f"{values.mean():.4g} ± {values.std():.3g} ({values.min():.4g} to {values.max():.4g}{zeros})"

    return [["", *sides], *([name, *(summary(rows[:, n]) for rows in sides.values())] for n, name in enumerate(names))]


def draw_columns(names: list[str], sides: dict[str, np.ndarray]) -> Figure:
    """Histograms. Of many columns, those whose outputs are furthest from the target's."""
    mapped, target = (np.quantile(sides[name], np.linspace(0.02, 0.98, 25), axis=0) for name in ("mapped", "target"))
    misses = np.abs(mapped - target).mean(axis=0) / (sides["target"].std(axis=0) + 1e-300)
    shown = np.sort(np.argsort(-misses, kind="stable")[:MOST_DRAWN])
    across = min(4, len(shown))
    figure = new_figure(max(5, 2.7 * across), 0.4 + 1.9 * (down := -(-len(shown) // across)))
    for place, column in enumerate(shown, 1):
        panel, values = figure.add_subplot(down, across, place), {name: rows[:, column] for name, rows in sides.items()}
        ends = [np.quantile(own, [0.002, 0.998]) for own in values.values()]
        for (name, own), span in zip(values.items(), ends, strict=True):
            # The source has its own bins, since it may lie far from the other two.
            low, high = span if name == "source" else (min(ends[-2][0], ends[-1][0]), max(ends[-2][1], ends[-1][1]))
            counts, edges = np.histogram(own, 30, (low, high) if high - low > 1e-12 * abs(high) else None)
            heights = counts / counts.max() if name == "source" else counts / len(own)
            if name == "source":
                heights = heights * np.histogram(values["target"], 30)[0].max() / len(values["target"])
            panel.stairs(heights, edges, fill=name == "target", color=_SIDES[name], label=name, zorder=name != "target")
        panel.set_title(names[column][:30], fontsize=9, parse_math=False)
        panel.set_yticks([])
        panel.tick_params(labelsize=7)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    return figure
