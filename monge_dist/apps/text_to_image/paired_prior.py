"""A map of the run's own architecture, trained on pairs.

The only pairs are the held-out ones, so they are halved: each half is scored by a prior that was trained on the other.
"""

from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from monge_dist.config.recipe import TextToImageRecipe
from monge_dist.config.specs import TrainSpec
from monge_dist.core.costs import cosine
from monge_dist.core.gaussian import Gaussian
from monge_dist.core.hashing import vector_hashes
from monge_dist.core.protocols import Phase, Task, Validation
from monge_dist.core.ragged import Rows, concatenate, row_count, take
from monge_dist.data.batches import to_tensor
from monge_dist.data.stream import BatchShare, BlockStream, RowBlocks
from monge_dist.distributions.captions import CaptionReader, lay_out
from monge_dist.nn.building import MapDescription, build_standard_map
from monge_dist.nn.standard import Standardizer
from monge_dist.training.aside import train_aside

LEAST_IMAGES = 40
_MOST_TRAINING_PAIRS = 25_000
_BATCH = 128


def paired_prior_outputs(
    recipe: TextToImageRecipe,
    description: MapDescription,
    reader: CaptionReader,
    blocks: Callable[[], Iterable[Rows]],
) -> Tensor:
    """`blocks` gives the pairs, with the reader's fields and `image`. The result is in their order."""
    train = TrainSpec(steps=recipe.evaluate.prior_steps, batch=_BATCH, ema=0.9)
    own = recipe.model_copy(update={"train": train, "map": recipe.map.model_copy(update={"updates": 1})})
    images = np.concatenate([vector_hashes(np.asarray(rows["image"])) for rows in blocks()])
    halves = np.unique(images, return_inverse=True)[1] % 2  # by image, since one may have several captions
    outputs = torch.empty(len(halves), description.target_dim, device=reader.device)
    for is_mapped in (halves == 0, halves == 1):
        is_learned = ~is_mapped & (np.cumsum(~is_mapped) <= _MOST_TRAINING_PAIRS)
        prior = _train(own, description, reader, concatenate(list(_chosen(blocks(), is_learned))))
        outputs[torch.from_numpy(is_mapped)] = reader.map(prior, _chosen(blocks(), is_mapped))
    return outputs


def _chosen(blocks: Iterable[Rows], mask: np.ndarray) -> Iterable[Rows]:
    for rows in blocks:
        yield take(rows, np.flatnonzero(mask[: row_count(rows)]))
        mask = mask[row_count(rows) :]


def _train(recipe: TextToImageRecipe, description: MapDescription, reader: CaptionReader, pairs: Rows) -> nn.Module:
    """It starts from ridge regression, as ours does from the Gaussian map, and a tenth of the pairs picks its step."""
    from sklearn.linear_model import RidgeCV

    order, device = np.random.default_rng(0).permutation(row_count(pairs)), reader.device
    checked, training = (take(pairs, rows) for rows in np.split(order, [min(1000, max(4, len(order) // 10))]))
    units = [Standardizer(dim, on_sphere=True) for dim in (description.source_dim, description.target_dim)]
    sides = [to_tensor(training[field], torch.device("cpu")) for field in ("text", "image")]
    for own, side in zip(units, sides, strict=True):
        own.match(Gaussian.fit([functional.normalize(side)]))
    z, w = map(Standardizer.standardize, units, sides)
    ridge = RidgeCV(np.logspace(0, 5, 11), fit_intercept=False).fit(z.numpy(), w.numpy())

    def validate(networks: nn.ModuleDict) -> Validation:
        return Validation.of_terms(
            [cosine(reader.map(networks["map"], [checked]), to_tensor(checked["image"], device))]
        )

    def build(share: BatchShare) -> Task:
        prior = build_standard_map(description)
        prior.source.load_state_dict(units[0].state_dict())
        prior.target.load_state_dict(units[1].state_dict())
        prior.linear.copy_(torch.from_numpy(ridge.coef_.T))
        stream = BlockStream(
            RowBlocks(training),
            share,
            (0,),
            32,
            lambda rows: lay_out(rows) | {"image": np.asarray(rows["image"])},
            lambda tensors: (reader.assemble(tensors), tensors["image"].float()),
        )
        phase = Phase.of("map", recipe.map, [stream], lambda pair: {"loss": cosine(prior(pair[0]), pair[1])})
        return Task({"map": prior}, [phase], {"pairs": stream}, validate=validate)

    return train_aside(build, recipe, device)
