"""What `fit` and `load` return."""

import io
import os
from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from monge_dist.config.errors import MongeError
from monge_dist.config.trust import Asked
from monge_dist.core.costs import Cost, Geodesics, great_circle, straight_line
from monge_dist.core.points import Captions, Points, vectors
from monge_dist.data.storage import Location
from monge_dist.maps.columns import Columns, as_captions, like
from monge_dist.maps.draws import Draws, caption_hashes
from monge_dist.maps.saved import SavedMap
from monge_dist.nn.building import build_map, build_potential
from monge_dist.nn.canonical import CanonicalMap, TwoWayMap
from monge_dist.nn.closed_forms import ClosedForm, restore_form
from monge_dist.nn.column_rules import ColumnRules
from monge_dist.nn.mass import MassNetwork
from monge_dist.nn.stochastic import StochasticMap, row_hashes

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from monge_dist.data.shard_reader import ShardSet
    from monge_dist.distributions.captions import CaptionReader

_PIECE_ROWS = {"cpu": 2048, "cuda": 65536}  # on a CPU, few enough for the activations to stay in its cache
_CAPTIONS_AT_ONCE = 1024
_SHOWN = {"transport_cost": "transport cost", "mismatch": "mismatch", "estimated_error_percent": "estimated error, %"}


class TransportMap(nn.Module):
    """A trained map T, as a torch module with frozen weights. It is differentiable in its input.

    Its methods take a tensor or an array and give a tensor: fp64 for fp64, and otherwise fp32. They take a pandas
    DataFrame or an AnnData, find their columns by name, and give one with the same index. `report` holds the `winner`,
    the error estimate, the two-sample test and the transport cost. `network` is the bare module, without the columns'
    rules.
    """

    is_backwards = False
    draws = Draws()

    def __init__(self, saved: SavedMap, cost: Cost | None = None) -> None:
        super().__init__()
        self.saved, self.description = saved, (description := saved.description)
        self.report: dict[str, Any] = saved.diagnosis.as_report()
        self.cost = cost
        if cost is None and description.cost and ":" not in description.cost.name:
            self.cost = Cost.of(description.cost)
        with torch.random.fork_rng(devices=[]):  # the first weights are only replaced
            self._restore()
        self.requires_grad_(False).eval()
        side = partial(Columns, representation=description.representation, needs_fp64=description.needs_fp64)
        self.source_columns = side(description.source_dim, description.source_names, description.source_left_out)
        self.target_columns = side(description.target_dim, description.target_names)
        if names := getattr(self.network, "COLUMNS", None):
            self.source_columns = Columns(len(names), list(names))
        self.call: Callable | None = None  # in place of the network
        self.examples: tuple[Any, Tensor] | None = None  # of the problem, if it was solved in this process
        self.picture: bytes | None = None  # from the run's report
        self._readers: dict[torch.device, CaptionReader] = {}

    def _restore(self) -> None:
        about, weights = self.description, self.saved.weights
        if about.stochastic:  # drawing needs no potential, which may be a user's code
            about = about.model_copy(update={"stochastic": about.stochastic.model_copy(update={"potential": None})})
        form, spec = about.closed_form, about.potential
        self.network: Any = restore_form(form, weights["map"], about.on_sphere) if form else build_map(about)
        is_at_hand = spec and (":" not in spec.kind or isinstance(spec.kind, Asked))
        self.potential_network = build_potential(about, spec) if spec and is_at_hand else None
        self.mass_network = MassNetwork(about.source_dim, about.on_sphere) if "mass" in weights else None
        self.rules = ColumnRules(**weights["columns"]) if "columns" in weights else None
        for name, network in self._networks().items():
            network.load_state_dict({k: v for k, v in weights[name].items() if not k.startswith("bank_potential.")})

    @property
    def has_masses(self) -> bool:
        return "mass" in self.saved.weights

    @property
    def knows_extent(self) -> bool:
        return bool(self.rules)

    @property
    def device(self) -> torch.device:
        return next(chain(self.network.parameters(), self.network.buffers())).device

    @property
    def epsilon(self) -> float | None:
        """That of a stochastic map, and otherwise None."""
        return self.description.stochastic.epsilon if self.description.stochastic else None

    def forward(self, x: Any, *known: Tensor) -> Any:
        """T(x): [B, n] → [B, m]. A text-to-image map also takes captions, and an inpainting map `T(images, known)`.

        A stochastic map gives one draw, from torch's global generator.
        """
        if known:
            return self.network(x, *known)
        if self.epsilon and not self.call:
            return self._drawn(x, self.draws, is_flat=True)
        return self._on_rows(self.call or self._map, x, self.source_columns, self.target_columns)

    def sample(self, x: Any, n: int = 1, seed: int | None = None, variety: float = 1) -> Tensor:
        """n draws from the plan for each row: [B, dim] → [B, n, dim], as a tensor. A deterministic map repeats T(x).

        With a `seed`, a row's draws do not depend on the other rows, except that equal rows get different ones. A lower
        `variety`, down to 0, makes them more alike and more faithful to x, and keeps about the target's spread.
        """
        return self._drawn(x, Draws(n, seed, variety), is_flat=False)

    def mean(self, x: Any) -> Any:
        """E[y | x]: [B, n] → [B, m]. On the sphere it is that direction, at the target's mean length."""
        return self._on_rows(self._mean, x, self.source_columns, self.target_columns)

    def mass(self, x: Any) -> Any:
        """[B, n] → [B]: the weights with which the T(x) make up the target. They average 1; if balanced, all are 1."""
        return self._on_rows(lambda rows: self._log_mass(rows).exp(), x, self.source_columns, Columns(1, ["mass"]))

    def inverse(self, y: Any) -> Any:
        """The x with T(x) = y: [B, m] → [B, n]. Closed forms, the two-way solver and monotone networks have one."""
        return self._on_rows(self.inverse_function(), y, self.target_columns, self.source_columns)

    def interpolate(self, x: Any, t: float) -> Any:
        """The point at t, from 0 to 1, on the cost's geodesic from x to T(x): [B, n] → [B, n].

        That is (1 − t) x + t T(x) for `quadratic` and `pnorm`, and the great circle for `cosine` and `geodesic`.
        """
        return self._on_rows(self.interpolation(t), x, self.source_columns, self.target_columns)

    def potential(self, y: Any) -> Any:
        """f(y), up to a constant: [B, m] → [B]. T(x) is the y that minimises c(x, y) − f(y)."""
        return self._on_rows(self.potential_function(), y, self.target_columns, Columns(1, ["potential"]))

    def is_far(self, x: Any) -> Any:
        """[B, n] → [B]: whether a row lies far outside the source that the map was fitted to, in any column."""
        if not self.rules:
            raise MongeError("this map does not know its source's range; those that `fit` makes with column_rules do")
        return self._on_rows(self.rules.is_far, x, self.source_columns, Columns(1, ["is_far"]))

    def save(self, path: str | os.PathLike[str]) -> None:
        """One safetensors file, at a path or an fsspec URL. Only an entropic map's holds rows of the data."""
        Location.of(path).write(self.as_saved().content())

    def plot(self, source: Any = None, target: Any = None) -> "Figure":
        """A matplotlib figure of where T sends `source`, over `target`. Without them, it is the report's figure."""
        from monge_dist.metrics.canvas import picture_figure
        from monge_dist.metrics.scatter import draw_map

        if source is not None and target is not None:
            (x, _), (y, _) = self.source_columns.read(source), self.target_columns.read(target)
            x, y = (side.reshape(len(side), -1) for side in (x, y))
            x, y = (
                side[torch.randperm(len(side), generator=torch.Generator().manual_seed(0))[:2000]] for side in (x, y)
            )
        elif source is None and target is None and self.examples:
            x, y = self.examples
        elif source is None and target is None and self.picture:
            return picture_figure(io.BytesIO(self.picture))
        else:
            raise MongeError("this map holds no rows to draw; call plot(source, target)")
        with torch.no_grad():
            clouds = [side.detach().cpu() for side in (vectors(x), self(x), y)]
        is_scaled = self.description.on_sphere and y.shape[1] == self.description.target_dim
        return draw_map(*((nn.functional.normalize(c) if is_scaled else c).numpy() for c in clouds))

    def __repr__(self) -> str:
        about, weights = self.description, sum(parameter.numel() for parameter in self.network.parameters())
        sides = [
            f"{dim} dimension{'s' * (dim > 1)}" + (f" ({', '.join(names)})" if names and len(names) <= 6 else "")
            for dim, names in ((about.source_dim, about.source_names), (about.target_dim, about.target_names))
        ]
        cost = f", under the cost {about.cost.name}" if about.cost else ""
        cost += f", unbalanced with τ = {about.tau:g}" if about.tau else ""
        cost += (
            f", at {len(about.anchors.points)} conditions of {', '.join(about.anchors.names)}" if about.anchors else ""
        )
        cost += f", with epsilon {self.epsilon:g}" if self.epsilon else ""
        lines = [f"TransportMap from {sides[0]} to {sides[1]}{cost}"]
        network = f"network: {about.network.kind}, {weights:,} weights, from step {self.saved.step}"
        lines += [f"  closed form: {self.report['winner']}" if about.closed_form else f"  {network}"]
        lines += [f"  {title}: {self.report[name]:.3g}" for name, title in _SHOWN.items() if name in self.report]
        if "estimated_error_low" in self.report:
            lines[-1] += " ({estimated_error_low:.2g} to {estimated_error_high:.2g})".format_map(self.report)
        return "\n".join(lines + [f"  {note}" for note in self.report["notes"]])

    def inverse_function(self) -> Callable[[Tensor], Tensor]:
        network, rules = self.network, self.rules
        if not isinstance(network, CanonicalMap | ClosedForm):
            raise MongeError(
                "this map has no inverse: only the closed forms, the two-way solver (for the quadratic and the cosine "
                "cost) and the monotone networks give one. Fit a second map, from the target to the source"
            )
        return (lambda y: network.inverse(rules.undo(y))) if rules else network.inverse

    def interpolation(self, t: float) -> Callable[[Points], Tensor]:
        if not 0 <= t <= 1:
            raise MongeError(f"t={t} is not between 0 and 1")
        geodesics = self._geodesics()
        return lambda x: geodesics(vectors(x), self._map(x).to(vectors(x)), float(t))

    def potential_function(self) -> Callable[[Tensor], Tensor]:
        network, own = self.network, self.potential_network
        if self.epsilon:
            raise MongeError("a stochastic map has no potential that its outputs attain")
        if isinstance(network, TwoWayMap):
            return lambda y: network.potential(y, network.canonical_potential)
        if isinstance(network, ClosedForm):
            if not network.is_optimal:
                raise MongeError(
                    "this map is two closed forms in a row, so it has no potential; see the key candidates"
                )
            if not (cost := self.cost):
                raise MongeError("this map's potential follows from your cost; give that to `load` as cost=")
            return lambda y: network.potential(y, cost)
        if own is not None:
            return (
                (lambda y: network.potential(y, own)) if isinstance(network, CanonicalMap) else lambda y: own(y).to(y)
            )
        if spec := self.description.potential:
            raise MongeError(f"the potential is the network {spec.kind}; give it to `load` as potential=")
        raise MongeError(
            "this map has no potential for its cost: its solver learns none, or version 0.2.0 or earlier exported it "
            "without. In that case, repeat its `train` or `fit` command"
        )

    def caption_reader(self, shards: "ShardSet | None" = None) -> "CaptionReader":
        """For captions as text, or for those of `shards`, which are checked against the map."""
        from monge_dist.distributions.captions import CaptionReader, stored_token_dim

        about, manifest = self.description, shards.manifest if shards else None
        if manifest is None and about.clip is None:
            raise MongeError(
                "this map names no CLIP model to encode captions with; give it shards or stored embeddings"
            )
        if manifest and about.clip and manifest.clip and manifest.clip != about.clip:
            raise MongeError(f"the map was trained on {about.clip}, and {shards} is from {manifest.clip}")
        wanted = {"text": about.source_dim, "tokens": about.token_dim}
        found = manifest and {
            "text": manifest.dims.get("text"),
            "tokens": about.token_dim and stored_token_dim(manifest),
        }
        if found and found != wanted:
            raise MongeError(f"the map reads fields of the dimensions {wanted}, and {shards} has {found}")
        return CaptionReader(about.clip, bool(about.token_dim), self.device, manifest)

    def followed_to(self, t: float | None, backwards: bool) -> "TransportMap":
        """The same module, whose call gives `interpolate(·, t)` or `inverse`."""
        view = copy(self)
        view.is_backwards = backwards
        if backwards:
            view.call, view.source_columns, view.target_columns = (
                self.inverse_function(),
                self.target_columns,
                self.source_columns,
            )
        elif t is not None:
            view.call = self.interpolation(t)
        return view

    def drawing(self, n: int = 1, seed: int | None = None, variety: float = 1) -> "TransportMap":
        """The same module, whose call gives `sample`'s draws as rows [B · n, m]."""
        view = copy(self)
        view.draws = Draws(n, seed, variety)
        return view

    def averaging(self) -> "TransportMap":
        """The same module, whose call gives `mean`."""
        view = copy(self)
        view.call = self._mean
        return view

    def in_pieces(self, x: Any) -> Iterator[Tensor]:
        """The rows of its call, a few at a time where each row has many draws."""
        if self.draws.n == 1 or not isinstance(x, np.ndarray):
            return iter([self(x)])
        rows = self.source_columns.read(x)[0].to(self.device)
        return (piece.flatten(0, 1) for piece in self._pieces_of_draws(rows, self.draws))

    def as_saved(self) -> SavedMap:
        weights = {name: self.saved.weights[name] | network.state_dict() for name, network in self._networks().items()}
        return replace(self.saved, weights=self.saved.weights | weights)

    def _map(self, x: Any) -> Tensor:
        return self.rules(self.network(self.rules.tame(x))) if self.rules else self.network(x)

    def _log_mass(self, x: Any) -> Tensor:
        if not self.description.tau:
            return vectors(x).new_zeros(vectors(x).shape[:-1])
        if not self.mass_network:
            raise MongeError("a checkpoint has no masses; they are fitted at the end of its run")
        return self.mass_network(self.rules.tame(x) if self.rules else x)

    def _mean(self, x: Any) -> Tensor:
        if not isinstance(self.network, StochasticMap):
            return self._map(x)
        if not self.rules:
            return self.network.mean(x)
        return (mean := self.network.mean(self.rules.tame(x))).clamp(*self.rules.bounds.to(mean))

    def _sample(self, x: Any, keys: np.ndarray, variety: float) -> Tensor:
        if not isinstance(self.network, StochasticMap):
            return self._map(x)[:, None].repeat(1, keys.shape[1], 1)
        found = self.network.sample(self.rules.tame(x) if self.rules else x, keys, variety)
        return self.rules(found) if self.rules else found

    def _pieces_of_draws(self, x: Tensor, draws: Draws) -> Iterator[Tensor]:
        sample = draws.in_turn(self._sample, row_hashes(x if self.description.needs_fp64 else x.float()))
        return map(sample, x.split(max(1, _PIECE_ROWS.get(x.device.type, len(x)) // draws.n)))

    def _drawn(self, given: Any, draws: Draws, is_flat: bool) -> Any:
        """[B, n, m]; or if `is_flat`, as `forward` gives rows."""
        captions = None if isinstance(given, Captions) else as_captions(given)
        if captions:  # by their text, since their embeddings round differently in another batch
            sample = draws.in_turn(self._sample, caption_hashes(captions))
            found, names = self._on_captions(sample, captions), None
            shape = [] if isinstance(given, str) else [len(captions)]
        elif isinstance(given, Captions):
            found = draws.in_turn(self._sample, row_hashes(given.pooled))(given)
            names, shape = None, [len(found)]
        else:
            x, names, is_numbers = self._read(given, self.source_columns)
            shape, x = list(x.shape[:-1]), x.reshape(-1, *x.shape[-1:])
            found = torch.cat(list(self._pieces_of_draws(x, draws)))
            found = found.squeeze(2) if is_numbers and is_flat else found
        if not is_flat:
            return found.reshape(*shape, *found.shape[1:])
        names = self.target_columns.names or (names if self.source_columns.dim == self.target_columns.dim else None)
        if draws.n > 1:
            return found.flatten(0, 1)
        return like(given, found.reshape(*shape, *found.shape[2:]), names, self.description.representation)

    def _networks(self) -> dict[str, nn.Module]:
        networks = {"map": self.network, "potential": self.potential_network, "mass": self.mass_network}
        return {name: network for name, network in networks.items() if network is not None}

    def _geodesics(self) -> Geodesics:
        about, cost = self.description, self.cost
        if about.source_dim != about.target_dim or about.task == "inpainting":
            raise MongeError("there is no path between this map's two spaces")
        if cost and about.on_sphere:
            cost = cost.between_directions()
        if found := getattr(self.network, "geodesics", cost and cost.geodesics):
            return found
        if not about.cost and (about.on_sphere or about.canonical):  # formats 1 and 2 name no cost
            return great_circle if about.on_sphere else straight_line
        raise MongeError(
            f"interpolation follows the cost's geodesics, and those of {about.cost.name if about.cost else 'this one'} "
            "are not known. They are for quadratic, pnorm, cosine and geodesic, and for Cost(function, geodesics=...)"
        )

    def _on_rows(self, function: Callable[[Any], Tensor], given: Any, inputs: Columns, outputs: Columns) -> Any:
        if isinstance(given, Captions):
            return function(given)
        if inputs is self.source_columns and (captions := as_captions(given)):
            found = self._on_captions(function, captions)
            return found[0] if isinstance(given, str) else like(given, found, None)
        x, names, is_numbers = self._read(given, inputs)
        size = _PIECE_ROWS.get(x.device.type, len(x))
        found = torch.cat(list(map(function, x.split(size)))) if x.dim() > 1 and len(x) > size else function(x)
        names = outputs.names or (names if found.shape[-1:] == x.shape[-1:] else None)
        return like(given, found.squeeze(1) if is_numbers and found.dim() > 1 else found, names, inputs.representation)

    def _read(self, given: Any, inputs: Columns) -> tuple[Tensor, list[str] | None, bool]:
        x, names = inputs.read(given)
        is_numbers = x.dim() == 1 and inputs.dim == 1  # many of them, as `fit` takes them
        return (x[:, None] if is_numbers else x).to(self.device), names, is_numbers

    def _on_captions(self, function: Callable[[Any], Tensor], captions: list[str]) -> Tensor:
        if self.device not in self._readers:
            self._readers[self.device] = self.caption_reader()
        reader, starts = self._readers[self.device], range(0, len(captions), _CAPTIONS_AT_ONCE)
        return reader.map(function, (reader.encode(captions[start : start + _CAPTIONS_AT_ONCE]) for start in starts))
