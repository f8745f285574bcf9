"""The saddle scheme under the masked cost α ‖x ⊙ M − y ⊙ M‖² / n. The potential sees the composite G(x)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from monge_dist import Diagnosis, Phase, Problem, Solver, Stream, Validation, Validator
from monge_dist.apps.inpainting.images import Masked, MaskedImages, detail_error, fill, hole_psnr, mean_square
from monge_dist.config.recipe import InpaintingRecipe

_SCORED_IMAGES = 256
_WORST_PSNR = 3  # a fill of plain grey has at least 6 dB
_LEEWAY_DECIBELS = 4  # a perfectly real fill has twice the squared error of the best blurry one, which is 3 dB


class InpaintingSolver(Solver):
    """The map never sees the source's holes. The target's images are whole, and come with masks drawn alike."""

    application = "inpainting"

    def build(self) -> dict[str, Any]:
        images: Any = self.problem.source
        return {"map": self.new_map(shape=images.shape), "potential": self.new_potential()}

    def encoder(self, is_source: bool) -> None:
        return None

    def phases(self, source: Stream, target: Stream) -> Sequence[Phase]:
        streams, is_taught = [source, target], self.settings.reconstruction or self.settings.detail
        return (
            Phase.of("map", self.settings.map, streams if is_taught else [source], self.map_loss),
            Phase.of("potential", self.settings.potential, streams, self.potential_loss),
        )

    def map_loss(self, holed: Masked, *intact: Masked) -> dict[str, Tensor]:
        transport, potential, (x, known) = self.networks["map"], self.networks["potential"], holed
        redrawn = transport.redraw(x, known)
        cost = self.problem.cost(holed, redrawn)  # type: ignore[arg-type]
        loss = cost - potential(x.where(known.bool(), redrawn), known)
        for y, kept in intact:
            filled = y.where(kept.bool(), transport.redraw(y, kept))
            loss = loss + self.settings.reconstruction * (filled - y).abs().mean(dim=(1, 2, 3))
            if self.settings.detail:
                loss = loss + self.settings.detail * detail_error(filled, y)
        return {"loss": loss, "cost": cost}

    def potential_loss(self, holed: Masked, intact: Masked) -> dict[str, Tensor]:
        (y, kept), smoothness = intact, self.settings.smoothness
        with torch.no_grad():
            filled = holed[0].where(holed[1].bool(), self.networks["map"].redraw(*holed))
        images = torch.cat([filled, y]).requires_grad_(smoothness > 0)
        values = self.networks["potential"](images, torch.cat([holed[1], kept]))
        at_filled, at_target = values.chunk(2)
        if not smoothness:
            return {"loss": at_filled - at_target}
        (slopes,) = torch.autograd.grad(values.sum(), images, create_graph=True)
        # Per pixel, as the cost is, so that the weights suit any image size.
        steepness = slopes.square().flatten(1).sum(dim=1).view(2, -1).mean(dim=0) * y[0].numel()
        return {"loss": at_filled - at_target + smoothness * steepness / 2, "gap": at_target - at_filled}


class HoleValidator(Validator):
    watched_rows = _SCORED_IMAGES

    def validate(self, networks: nn.ModuleDict) -> Validation:
        found = _psnr(networks["map"], self.watched[1])
        fault = None if found > _WORST_PSNR else f"the fills have left the images ({found:.2g} dB)"
        return Validation(-found, fault, leeway=_LEEWAY_DECIBELS)

    def scores(self) -> dict[str, Any]:
        images: Any = self.problem.target

        def score(network: nn.Module) -> dict[str, float]:
            return {"hole_psnr": _psnr(network, images.sample_of("test", _SCORED_IMAGES, self.device))}

        return {"scores": score} if images.set.manifest.parts["test"].rows else {}

    def diagnose(self, networks: nn.ModuleDict) -> Diagnosis:
        return Diagnosis({}, ["The masked cost does not decide the map, so there is no error estimate."])


def _psnr(network: nn.Module, images: Masked) -> float:
    return hole_psnr(fill(network, *images), *images)


def assemble(recipe: InpaintingRecipe, shards: Any) -> tuple[Solver, Validator]:
    def masked(x: Masked, y: Tensor) -> Tensor:
        return recipe.alpha * mean_square(x[0], y, x[1])

    source, target = (MaskedImages(shards, part, recipe.data, recipe.train.seed) for part in ("source", "target"))
    problem = Problem(source, target, masked, seed=recipe.train.seed)
    return InpaintingSolver(problem, recipe), HoleValidator(problem)
