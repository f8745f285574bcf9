"""The charts of a text-to-image report."""

from collections.abc import Mapping, Sequence

import numpy as np
from PIL import Image

from monge_dist.metrics.canvas import new_figure, rendered
from monge_dist.metrics.estimates import Scores

_POINTS = 1500
_LEAST_ENERGY = 1e-5


def principal_plane(true: np.ndarray, outputs: Mapping[str, np.ndarray]) -> Image.Image:
    mean = true[:_POINTS].mean(axis=0)
    axes = np.linalg.svd(true[:_POINTS] - mean, full_matrices=False)[2][:2].T
    figure = new_figure(10, 2.9)
    for panel, (name, output) in zip(
        figure.subplots(1, len(outputs), sharex=True, sharey=True), outputs.items(), strict=True
    ):
        panel.scatter(*((true[:_POINTS] - mean) @ axes).T, c="0.75", s=4)
        panel.scatter(*((output[:_POINTS] - mean) @ axes).T, c="C0", s=4, alpha=0.6)
        panel.set(title=name.replace("_", " "), xticks=[], yticks=[])
    return rendered(figure)


def cosine_histograms(cosines: Mapping[str, Mapping[str, np.ndarray]]) -> Image.Image:
    """By what the outputs are compared with, then by map."""
    figure = new_figure(10, 3.2)
    panels = figure.subplots(1, len(cosines))
    for panel, (title, by_map) in zip(panels, cosines.items(), strict=True):
        edges = np.histogram_bin_edges(np.concatenate(list(by_map.values())), 60).tolist()
        for name, values in by_map.items():
            panel.hist(
                values, edges, histtype="step", label=name.replace("_", " "), linewidth=2 if name == "ours" else 1
            )
        panel.set(xlabel=f"cosine with {title}", yticks=[])
    panels[0].legend(fontsize="small")
    return rendered(figure)


def against_variety(scores: Mapping[float, Scores]) -> Image.Image:
    """Each score against the distance between two draws for one caption."""
    names = [name for name in ("recall_at_1", "content", "cosine", "energy_score") if name in scores[1]]
    figure, spreads = new_figure(10, 2.9), [own["spread"].value for own in scores.values()]
    for panel, name in zip(figure.subplots(1, len(names)), names, strict=True):
        values, margins = zip(*(own[name] for own in scores.values()), strict=True)
        panel.errorbar(spreads, values, margins, marker="o")
        for variety, place in zip(scores, zip(spreads, values, strict=True), strict=True):
            panel.annotate(f"{variety:g}", place, (4, 4), textcoords="offset points", fontsize="small")
        panel.set(title=name.replace("_", " "), xlabel="spread of the draws", xmargin=0.15)
    return rendered(figure)


def cosine_against_energy(curves: Mapping[str, Sequence[Scores]]) -> Image.Image:
    figure = new_figure(7, 4.2)
    panel = figure.subplots()
    for name, points in curves.items():
        energies = [max(scores["energy"].value, _LEAST_ENERGY) for scores in points]
        style = {"marker": "*", "markersize": 14} if name == "ours" else {"marker": "o"}
        panel.plot(energies, [scores["cosine"].value for scores in points], label=name.replace("_", " "), **style)
    panel.set(xscale="log", xlabel="energy distance to the true images", ylabel="cosine with the true image")
    panel.legend()
    return rendered(figure)
