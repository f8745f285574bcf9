"""The saddle problem with its inner minimum solved by search, for a target that few points can cover.

Gradient steps cannot carry T(x) across a gap in the target, such as an ocean. So f climbs the dual with each x's best
reply among all the target's points, and T is fitted to those replies.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from monge_dist.config.recipe import Recipe
from monge_dist.core.protocols import Cost, Phase, Stream

_PIECE_ENTRIES = 2**18  # stays in a CPU's cache


class BestReplies:
    """`costs` gives a new matrix of the cost from each x to each candidate."""

    def __init__(self, costs: Callable[[Tensor, Tensor], Tensor], candidates: Tensor) -> None:
        self.costs, self.candidates = costs, candidates

    @torch.no_grad()
    def __call__(self, potential: nn.Module, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            values = potential(self.candidates)
            pieces = x.split(len(x) if x.is_cuda else max(1, _PIECE_ENTRIES // len(values)))
            return self.candidates[torch.cat([_argmin(self.costs(p, self.candidates).sub_(values)) for p in pieces])]


def _argmin(matrix: Tensor) -> Tensor:
    """NumPy's is vectorised on a CPU, and torch's is not."""
    return matrix.argmin(dim=1) if matrix.is_cuda else torch.from_numpy(matrix.numpy().argmin(axis=1))


def best_reply_phases(
    transport: nn.Module,
    potential: nn.Module,
    replies: BestReplies,
    miss: Cost,
    streams: tuple[Stream, Stream],
    recipe: Recipe,
) -> tuple[Phase, Phase]:
    def map_loss(batch: tuple[Tensor]) -> dict[str, Tensor]:
        return {"loss": miss(transport(batch[0]), replies(potential, batch[0]))}

    def potential_loss(batch: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
        x, y = batch
        at_replies, at_target = potential(torch.cat([replies(potential, x), y])).chunk(2)
        return {"loss": at_replies - at_target}

    return (
        Phase.of("map", recipe.map, streams[:1], map_loss),
        Phase.of("potential", recipe.potential, streams, potential_loss),
    )
