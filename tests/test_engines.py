"""Two real ranks against one fp32 process.

Adam hides a wrongly scaled gradient from the weights, so the optimisers' moments are compared too.
"""

import json

import pytest
import torch

from monge_dist.engines.world import World
from tests.rank_jobs import run_job
from tests.support import last_checkpoint, relative_error, run_on_ranks, tiny

pytestmark = pytest.mark.xdist_group("engines")

ENGINES = {
    "ddp": ["engine.kind=ddp"],
    **{f"zero{stage}": ["engine.kind=deepspeed", f"engine.zero_stage={stage}"] for stage in (0, 1, 2)},
}
CLIPPED = ["optimizer.clip=0.001"]
VARIANTS = {
    "plain": {},
    "large": {"gradient_gain": 1000},
    "clipped": {"overrides": CLIPPED},
    "accumulated": {"overrides": ["train.accumulate=3"]},
    "bf16": {"overrides": ["engine.precision=bf16"]},
    "fp16": {"overrides": [*CLIPPED, "engine.precision=fp16"]},  # `train` refuses it on a CPU, but the code is the same
    "poisoned": {"poison": True},
    "stopped": {"stop_at": 2},
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory, shards):
    folder = tmp_path_factory.mktemp("engines")

    def job(*overrides, **options):
        return {**options, "overrides": tiny(shards, *overrides, *options.get("overrides", []))}

    def alone(name, **options):
        run_job(job(**options), folder / name, World(torch.device("cpu")))

    for variant in ("plain", "large", "clipped", "poisoned", "stopped"):
        alone(f"single-{variant}", **VARIANTS[variant])
    jobs = {f"{e}-{v}": job(*ENGINES[e], **VARIANTS[v]) for e in ENGINES for v in VARIANTS}
    jobs |= {f"{e}-resumed": job(*ENGINES[e], resume=f"{e}-stopped") for e in ENGINES}
    jobs |= {f"{e}-grown": job(*ENGINES[e], resume="single-stopped") for e in ENGINES}
    jobs |= {f"{e}-watched": job(*ENGINES[e], "engine.precision=bf16", watch=True) for e in ENGINES}
    run_on_ranks(2, jobs, folder)
    for engine in ENGINES:
        alone(f"{engine}-shrunk", resume=f"{engine}-stopped")
        alone(f"{engine}-shrunk-stopped", resume=f"{engine}-stopped", stop_at=3)
    jobs = {f"{e}-four": job(*ENGINES[e], resume=f"{e}-shrunk-stopped") for e in ENGINES}
    jobs |= {f"four-{v}": job(**VARIANTS[v]) for v in ("plain", "stopped")} | {
        "four-resumed": job(resume="four-stopped")
    }
    run_on_ranks(4, jobs, folder)
    return folder


def test_ddp_on_four_ranks_resumes_bit_for_bit(runs):
    assert_same_training(runs / "four-resumed", runs / "four-plain", 1e-30)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_run_goes_from_two_ranks_to_one_to_four(runs, engine):
    assert_same_training(runs / f"{engine}-four", runs / "single-plain", 1e-4)


def assert_same_training(found, expected, tolerance):
    found, expected = last_checkpoint(found), last_checkpoint(expected)
    for network in ("map", "potential"):
        for part in ("weights.network", "optimizer.state.0.exp_avg", "optimizer.state"):
            assert relative_error(found, expected, f"{network}.{part}") < tolerance, (network, part)
        moments = {key: value for key, value in expected.items() if key.endswith("exp_avg")}
        assert relative_error(found, moments, f"engine.{network}") < tolerance, network
    assert relative_error(found, expected, "average.map.network") < tolerance
    assert found["streams.source.consumed"] == expected["streams.source.consumed"]


@pytest.mark.parametrize("engine", ENGINES)
class TestTwoRanks:
    def test_is_the_engine_that_was_asked_for(self, runs, engine):
        facts = json.loads((runs / f"{engine}-plain" / "facts.json").read_text())
        wrapper = "DistributedDataParallel" if engine == "ddp" else "DeepSpeedEngine"
        assert facts == {"ranks": 2, "wrapper": wrapper, "zero_stage": None if engine == "ddp" else int(engine[-1])}

    @pytest.mark.parametrize("variant", ["plain", "clipped"])
    def test_matches_one_process(self, runs, engine, variant):
        assert_same_training(runs / f"{engine}-{variant}", runs / f"single-{variant}", 1e-4)

    def test_the_host_waits_once_a_round_and_deepspeed_sends_bf16_in_the_group_with_our_timeout(self, runs, engine):
        facts = json.loads((runs / f"{engine}-watched" / "facts.json").read_text())
        assert facts == {"syncs": 1, "dtypes": ["torch.bfloat16"] * (engine != "ddp"), "in_our_group": True}

    def test_does_not_clip_unasked(self, runs, engine):
        assert_same_training(runs / f"{engine}-large", runs / "single-large", 1e-4)

    def test_accumulation_changes_nothing(self, runs, engine):
        assert_same_training(runs / f"{engine}-accumulated", runs / "single-plain", 1e-4)

    def test_bf16_stays_close_and_is_in_use(self, runs, engine):
        assert_same_training(runs / f"{engine}-bf16", runs / "single-plain", 0.05)
        found, expected = last_checkpoint(runs / f"{engine}-bf16"), last_checkpoint(runs / "single-plain")
        assert relative_error(found, expected, "exp_avg") > 1e-4

    def test_fp16_unscales_before_it_clips(self, runs, engine):
        assert_same_training(runs / f"{engine}-fp16", runs / "single-clipped", 0.02)
        assert last_checkpoint(runs / f"{engine}-fp16")["engine.map.loss_scale.scale"] > 1

    def test_all_ranks_skip_an_update_that_one_rank_spoils(self, runs, engine):
        assert_same_training(runs / f"{engine}-poisoned", runs / "single-poisoned", 1e-4)
        assert last_checkpoint(runs / f"{engine}-poisoned")["engine.potential.optimizer.state.0.step"] == 3

    def test_resume_is_bit_exact(self, runs, engine):
        assert last_checkpoint(runs / f"{engine}-stopped")["step"] == 2
        found, expected = last_checkpoint(runs / f"{engine}-resumed"), last_checkpoint(runs / f"{engine}-plain")
        assert relative_error(found, expected, "") == 0

    @pytest.mark.parametrize("change", ["grown", "shrunk"])
    def test_resumes_on_another_number_of_ranks(self, runs, engine, change):
        assert_same_training(runs / f"{engine}-{change}", runs / "single-plain", 1e-4)


def test_clipping_bites_in_the_clipped_variant(runs):
    assert relative_error(last_checkpoint(runs / "single-clipped"), last_checkpoint(runs / "single-plain"), "avg") > 0.5
