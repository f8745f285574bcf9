"""The map beside exact discrete transport, and on a map of the world."""

import numpy as np
import ot
import torch
from matplotlib.axes import Axes
from PIL import Image

from monge_dist import TransportMap
from monge_dist.apps.population.inputs import Globe
from monge_dist.config.recipe import PopulationRecipe
from monge_dist.core.globe import EARTH_RADIUS_KM, Land, to_degrees
from monge_dist.engines.world import World
from monge_dist.metrics.canvas import new_figure, rendered
from monge_dist.metrics.estimates import Estimate, Scores
from monge_dist.metrics.report import Report

_SCORED_POINTS = 50_000
_ARROWS = 120
CONTINENTS = ("africa", "antarctica", "asia", "europe", "north_america", "oceania", "south_america")


@torch.no_grad()
def report(recipe: PopulationRecipe, globe: Globe, transport: TransportMap, world: World) -> Report:
    people, random, count = globe.people.samples, np.random.default_rng(0), recipe.evaluate.exact_points
    shares = None if people.weights is None else people.weights / people.weights.sum()
    x = people.values[random.choice(len(people.values), max(count, _SCORED_POINTS), p=shares)]
    mapped = transport(x.astype(np.float32)).double().cpu().numpy()
    moved, land = globe.land.nearest(mapped), globe.land.even_points(count)

    travelled = np.arccos((x * moved).sum(axis=1).clip(-1, 1))[:count]
    found = Report("Population")
    found.scores["ours"] = {
        "in_sea_percent": Estimate(100 * float(1 - globe.land.contains(mapped).mean())),
        "mean_distance_km": Estimate(EARTH_RADIUS_KM * float(travelled.mean())),
    } | _shares(moved)
    with found.attempt("exact"):
        exact = ot.emd2([], [], np.arccos((x[:count] @ land.T).clip(-1, 1)), numItermax=10**8)
        shares_of_land = _shares(globe.land.even_points(_SCORED_POINTS))
        found.scores["exact"] = {"mean_distance_km": Estimate(EARTH_RADIUS_KM * float(exact))} | shares_of_land
    found.notes.append(
        f"Both distances are of the same {count} people, after the move to land. “exact” is discrete transport to as "
        "many evenly spread points, and its shares are the land's. Continents are cut along straight lines."
    )
    caption = "People, where the map sends them, and the great circles between."
    found.draw("world", caption, lambda: _draw(globe.land, x, moved))
    return found


def continent_of(vectors: np.ndarray) -> np.ndarray:
    """Indices into `CONTINENTS`. The borders run through Panama, Suez, the Red Sea, the Caucasus and the Urals."""
    lat, lon = to_degrees(vectors).T
    is_new_world = (lon > -169) & ((lon < -26) | ((lat > 67) & (lon < -10)))
    west_of_red_sea = lon < np.interp(lat, [10, 12, 12.6, 28, 31], [62, 52, 43.3, 34, 32.4])
    south_of_europe = lat < np.interp(lon, [-5.5, 0, 10, 12, 20], [35.9, 37, 38, 36, 34])
    rules = {
        "antarctica": lat < -60,
        "south_america": is_new_world & (lon > -92) & (lat < np.interp(lon, [-78, -77], [6, 13])),
        "north_america": is_new_world & (lat > 0),
        "africa": (lon >= -26) & west_of_red_sea & south_of_europe,
        "europe": (lon >= -26) & (lon < np.interp(lat, [41, 42, 47, 52], [27, 49, 51, 60])) & ~south_of_europe,
        "oceania": ((lon > 110) & (lat < -11)) | ((lon > 131) & (lat < 0)) | ((lon < -92) & (lat < 0)),
    }
    return np.select(list(rules.values()), list(map(CONTINENTS.index, rules)), CONTINENTS.index("asia"))


def _shares(vectors: np.ndarray) -> Scores:
    counts = np.bincount(continent_of(vectors), minlength=len(CONTINENTS))
    return {
        f"{name}_percent": Estimate(100 * float(n) / len(vectors)) for name, n in zip(CONTINENTS, counts, strict=True)
    }


def _draw(land: Land, x: np.ndarray, moved: np.ndarray) -> Image.Image:
    figure = new_figure(11, 8.6)
    panels = figure.subplot_mosaic("ab;cc", height_ratios=[1, 2])
    step = max(1, len(land.mask) // 450)
    for panel in panels.values():
        panel.imshow(land.mask[::step, ::step], extent=(-180, 180, -90, 90), cmap="Greys", vmax=5)
        panel.set(xticks=[], yticks=[])
    for name, points, title, colour in (("a", x, "the source", "C3"), ("b", moved, "after the map", "C0")):
        latitudes, longitudes = to_degrees(points[:20_000]).T
        panels[name].scatter(longitudes, latitudes, s=0.4, c=colour, linewidths=0)
        panels[name].set_title(title)
    for start, end in zip(x[:_ARROWS], moved, strict=False):
        _great_circle_arrow(panels["c"], start, end)
    return rendered(figure)


def _great_circle_arrow(panel: Axes, start: np.ndarray, end: np.ndarray) -> None:
    path = to_degrees(np.linspace(start, end, 100))[:, ::-1]  # a chord's points have the great circle's directions
    for stretch in np.split(path, np.flatnonzero(np.abs(np.diff(path[:, 0])) > 180) + 1):  # cut at the date line
        panel.plot(*stretch.T, c="C0", linewidth=0.6)
    panel.plot(*path[0], ".", c="C3", markersize=3)
    if len(stretch) > 1:
        style = {"arrowstyle": "-|>", "color": "C0", "shrinkA": 0, "shrinkB": 0, "linewidth": 0.6}
        panel.annotate("", stretch[-1], stretch[-2], arrowprops=style)
