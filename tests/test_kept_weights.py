"""A run whose training goes wrong does not export the wreck."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import monge_dist
from monge_dist.core.protocols import Verdict
from monge_dist.evaluation.two_sample import mismatch_verdict, two_sample_test
from monge_dist.training.keeper import Keeper
from monge_dist.training.loop import Trainer
from tests.support import read, tiny


def test_the_mismatchs_terms_give_its_value_and_its_standard_error():
    verdicts = []
    for _ in range(200):
        mapped, target = 1.5 * torch.randn(300, 3) + 0.5, torch.randn(300, 3)
        verdicts.append(mismatch_verdict(mapped, target))
    assert verdicts[-1].error == pytest.approx(two_sample_test(mapped, target, 0).mismatch, rel=1e-3)
    predicted = np.mean([sum(float(rows.var()) / 300 for rows in verdict.error_terms) for verdict in verdicts]) ** 0.5
    assert np.std([verdict.error for verdict in verdicts]) == pytest.approx(predicted, rel=0.25)


def test_later_weights_are_kept_within_the_leeway_of_the_best():
    keeper, kept = Keeper(), []
    for step, error in enumerate([5, 1, 2.5, 3.5, 2.9]):
        keeper.offer(torch.nn.Linear(1, 1), Verdict.of_error(error, leeway=2), step)
        kept.append(keeper.step)
    assert kept == [0, 1, 2, 2, 4]


@pytest.fixture
def wrecked_from(monkeypatch):
    """From a step on, the averaged map is shifted a little: too little to count as a divergence."""

    def wreck(step, by):
        after_round = Trainer._after_round

        def shifting(trainer, *arguments):
            if trainer.step >= step:
                for weight in trainer.average.network["map"].parameters():
                    weight.detach().add_(torch.randn(weight.shape, generator=torch.Generator().manual_seed(0)), alpha=by)
            after_round(trainer, *arguments)

        monkeypatch.setattr(Trainer, "_after_round", shifting)
        monkeypatch.setattr(Trainer, "_recover", lambda *_: pytest.fail("the wreck must be a mild one"))

    return wreck
