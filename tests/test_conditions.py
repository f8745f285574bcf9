"""One map for many conditions."""

import json

import numpy as np
import pandas
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import monge_dist
from benchmarks.conditions import response
from benchmarks.planted import l2_uvp
from monge_dist import MongeError
from monge_dist.core.anchors import Anchors
from monge_dist.data.shard_writer import writing_shard_set
from monge_dist.data.storage import Location
from tests.support import BARE, PROGRAM, last_checkpoint, normal, relative_error, run_process

LINEAR = {"candidates": ["linear"]}
SHIFTS = {"Drug A": 3.0, "b": -2.0}


def treated(rows, seed=1):
    random = np.random.default_rng(seed)
    frame = pandas.DataFrame(normal(rows, 2, seed), columns=["p", "q"])
    frame = frame.assign(drug=random.choice(list(SHIFTS), rows), dose=random.choice([1, 2, 4], rows))
    return frame.assign(p=frame.p + frame.drug.map(SHIFTS) * frame.dose)


@pytest.fixture(scope="module")
def control():
    return pandas.DataFrame(normal(1500, 2), columns=["p", "q"])


@pytest.fixture(scope="module")
def transport(control):
    return monge_dist.fit(control, treated(6000), target_condition=["drug", "dose"], settings=LINEAR)


def anchors_at(points, categories=(None,)):
    extent = [np.min(points, axis=0).tolist(), np.max(points, axis=0).tolist()]
    return Anchors(names=list("uv"[: len(categories)]), categories=categories, points=points, extent=extent)


@given(st.lists(st.integers(0, 60), min_size=2, max_size=8, unique=True), st.floats(0, 1))
def test_weights_along_one_number_interpolate_linearly(levels, share):
    levels = sorted(levels)
    at, values = levels[0] + share * (levels[-1] - levels[0]), np.sin(levels)
    weights = anchors_at([[level] for level in levels]).weights(np.array([[at]]))
    assert float(weights[0] @ values) == pytest.approx(np.interp(at, levels, values), abs=0.01)


def test_an_unseen_pair_of_categories_adds_their_effects():
    points = [[0, 0], [0, 1], [1, 0], [0, 2], [1, 2], [2, 0], [2, 1], [2, 2]]
    weights = anchors_at(points, (list("abc"), list("xyz"))).weights(np.array([[1.0, 1.0]]))[0]
    assert weights @ [10 * a + b for a, b in points] == pytest.approx(11, abs=0.5)


@pytest.mark.parametrize(
    ("cost", "settings"), [("quadratic", {}), (monge_dist.Cost.of("pnorm", p=2), {"objective": "saddle"})]
)
def test_a_network_learns_each_dose_and_those_between(cost, settings):
    x, other, new = (normal(9000, 2, seed) for seed in range(3))
    doses = np.arange(9000) % 4 / 3

    def errors(keys):
        found = monge_dist.fit(x, response(other, doses), cost, target_condition=doses, settings=settings | BARE | keys)
        return np.array([l2_uvp(found(new, u), torch.tensor(response(new, u))) for u in (0, 0.5, 1)])

    assert (errors({"train.steps": 500}) < errors({"train.steps": 1, "map.lr": 1e-9}) / 2.5).all()


def test_conditions_are_given_in_any_form(transport, control):
    expected = transport(control, ("b", 3))
    assert (expected - control).mean().tolist() == pytest.approx([-6, 0], abs=0.15)
    labelled = control.assign(treatment="b", amount=3)
    for condition in ("b,3", "dose=3, drug=B", {"dose": 3, "drug": "b"}, [["b", 3]] * 1500, ["treatment", "amount"]):
        pandas.testing.assert_frame_equal(transport(labelled, condition=condition), expected)
    assert transport.conditions[0] == "drug=Drug A, dose=1"
    assert list(transport.report["conditions"]) == transport.conditions


def test_each_row_takes_its_own_condition_in_every_call(transport, tmp_path):
    rows = treated(5000, seed=5)
    x, conditions = (
        torch.tensor(normal(5000, 2), requires_grad=True),
        rows[["drug", "dose"]].assign(dose=rows.dose / 2 + 1),
    )
    transport.save(tmp_path / "map.safetensors")
    mapped = monge_dist.load(tmp_path / "map.safetensors")(x, conditions)
    np.testing.assert_allclose((mapped - x)[:, 0].detach(), conditions.drug.map(SHIFTS) * conditions.dose, atol=0.4)
    assert torch.autograd.grad(mapped.sum(), x)[0].mean().item() == pytest.approx(1, abs=0.1)
    torch.testing.assert_close(transport.inverse(mapped, conditions), x, atol=1e-3, rtol=0)
    torch.testing.assert_close(transport.interpolate(x, 0.5, conditions), (x + mapped) / 2)
    torch.testing.assert_close(transport.sample(x, 2, condition=conditions)[:, 1], mapped)
    assert transport(x[0], ("b", 1)).shape == (2,)
    assert transport(x[:0], ("b", 1)).shape == transport.inverse(x[:0], ("b", 3)).shape == (0, 2)
    assert transport(rows.head(0), ["drug", "dose"]).shape == (0, 2)
    assert transport.plot().axes


def test_wrong_conditions_are_named_and_far_ones_flagged(transport, control):
    for condition, cause in {
        ("c", 1): "no category 'c'; it has Drug A, b",
        ("b", "much"): "'much' is none",
        0.3: "needs drug, dose",
        None: "needs a condition",
    }.items():
        with pytest.raises(MongeError, match=cause):
            transport(control, condition)
    with pytest.raises(MongeError, match="has dose, drugs, and needs drug, dose"):
        transport(control, {"dose": 1, "drugs": "b"})
    for call in (transport, transport.is_far):
        with pytest.raises(MongeError, match="3 conditions for 1,500 rows"):
            call(control, [["b", 1]] * 3)
    with pytest.warns(UserWarning, match="dose=40 lies far outside"):
        transport(control, ("b", 40))
    assert transport.is_far(control, ("b", 40)).all()
    assert not transport.is_far(control, ("b", 4.5)).any()


def test_a_frames_own_conditions_are_flagged_where_they_are_far():
    x, y = (pandas.DataFrame({"value": normal(600, 1, seed)[:, 0], "dose": np.arange(600) % 3}) for seed in (0, 1))
    found = monge_dist.fit(x, y, source_condition="dose", target_condition="dose", settings=LINEAR)
    new = pandas.DataFrame({"value": [0, 0, 99], "dose": [1.5, 40, 1]})
    assert found.is_far(new).tolist() == [False, True, True]
    assert found.is_far(new[["value"]]).tolist() == [False, False, True]


def anchors_of_sites(sites, rows, **numbers):
    condition = {"site": [f"s{n % sites}" for n in range(rows)], **numbers}
    return monge_dist.Problem(normal(99, 1), normal(rows, 1), target_condition=condition).grouping.anchors


def test_the_limit_on_categories():
    assert len(anchors_of_sites(256, 256 * 40).points) == 256
    with pytest.raises(MongeError, match="257 conditions; the limit is 256"):
        anchors_of_sites(257, 257 * 40)


@pytest.mark.parametrize("doses", [np.arange(40_000) // 13_334 * 1.5, 3 * np.random.default_rng(0).random(40_000)])
def test_a_dose_counts_in_each_of_many_categories_or_they_are_refused(doses):
    anchors = anchors_of_sites(125, 40_000, dose=doses)
    assert len(anchors.points) == 250
    site, dose = np.array(anchors.points).T
    effects = anchors.weights(np.array([[7, 0.8], [7, 2.2]])) @ (dose * np.where(site == 7, 5, 1))
    assert effects == pytest.approx([4, 11], rel=0.25)
    with pytest.raises(MongeError, match=r"needs 258 conditions.*the limit is 256"):
        anchors_of_sites(129, 40_000, dose=doses)


def test_a_dose_with_too_few_rows_to_follow_is_refused():
    assert len(anchors_of_sites(100, 9000, dose=np.arange(9000) // 3000).points) == 200
    with pytest.raises(MongeError, match="too few rows to follow"):
        anchors_of_sites(4, 200, dose=np.random.default_rng(0).random(200))


def test_apply_keeps_the_file_of_the_training_conditions(cli, control, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = treated(600)
    for name, table in {"x": control, "y": rows[["p", "q"]], "doses": rows[["dose"]]}.items():
        table.to_csv(f"{name}.csv", index=False)
    cli("fit", "x.csv", "y.csv", "--out", "run", "--target-condition", "doses.csv", "candidates=linear")
    assert "trained on" in cli("apply", "run", "x.csv", "--condition", "2", "--out", "doses.csv", fails=True)
    assert pandas.read_csv("doses.csv").dose.tolist() == rows.dose.tolist()


def test_the_sides_may_hold_their_conditions_in_other_shares():
    u, v = np.repeat(["x", "y", "only here"], [1800, 200, 30]), np.repeat(["y", "x"], [1800, 200])
    x = pandas.DataFrame({"value": normal(2030, 1)[:, 0] + 10 * (u == "y"), "site": u})
    y = pandas.DataFrame({"value": normal(2000, 1, 1)[:, 0] + np.where(v == "y", 8, 1), "site": v})
    found = monge_dist.fit(x, y, source_condition="site", target_condition="site")
    moves = (found(x[:2000]).value - x.value[:2000]).groupby(u[:2000]).mean()
    assert moves.tolist() == pytest.approx([1, -2], abs=0.25)
    assert "30 rows of the source are left out" in " ".join(found.report["notes"])


@pytest.mark.parametrize(
    ("levels", "spellings"),
    [
        ([False, True], [True, "true", 1]),
        ([20240103, 20240104], [20240104, "20240104"]),
        (np.array([0.1, 0.3], np.float32), [0.3, "0.3"]),
        (pandas.to_datetime(["2024-01-03", "2024-01-04"]), ["2024-01-04", pandas.Timestamp(2024, 1, 4)]),
        (["none", "1"], [1, "1"]),
    ],
)
def test_a_value_is_the_same_condition_however_it_is_spelled(levels, spellings, tmp_path):
    table = pandas.DataFrame(normal(400, 2) + 9 * (np.arange(400) % 2)[:, None]).assign(u=[*levels] * 200)
    table.set_axis(["1", "2", "u"], axis=1).to_csv(path := tmp_path / "table.csv")
    found = monge_dist.fit(normal(200, 2), table, target_condition="u", settings=LINEAR)
    assert len(found.conditions) == 2
    for spelling in spellings:
        assert found(table[[0, 1]][::2], spelling).to_numpy().mean() == pytest.approx(9, abs=0.3)
        rest = monge_dist.fit(path, tmp_path / "table.csv", source_where=f"u={spelling}", settings=LINEAR)
        assert rest(np.full(2, 9.0)).mean().item() == pytest.approx(0, abs=0.4)


def test_a_column_of_one_sign_keeps_it_under_a_continuous_condition():
    doses = np.random.default_rng(0).random(2000)
    found = monge_dist.fit(normal(2000, 1), np.exp(1.5 * normal(2000, 1, 1)[:, 0] + 4 * doses), target_condition=doses)
    assert found(normal(2000, 1, 2), doses).min() > 0


def test_a_bounded_column_follows_a_continuous_condition_to_its_ends():
    doses, x, y = np.random.default_rng(0).random((3, 6000))
    found = monge_dist.fit(x, y + 10 * doses - 20, target_condition=doses, settings=LINEAR)
    np.testing.assert_allclose(found(x, 0.99), x - 10.1, atol=0.15)


def test_a_condition_column_may_be_named_as_one_of_its_values():
    labels = np.array(["CTRL", "STIM"])[np.arange(600) % 2]
    x, y = (pandas.DataFrame({"value": normal(600, 1, seed)[:, 0], "stim": labels}) for seed in (0, 1))
    y = y.assign(value=y.value + 9 * (labels == "STIM"))
    found = monge_dist.fit(x, y, source_condition="stim", target_condition="stim", settings=LINEAR)
    assert (found(x).value - x.value).groupby(labels).mean().tolist() == pytest.approx([0, 9], abs=0.3)


@pytest.mark.parametrize(
    ("labels", "expected"),
    [(["ctrl", "1", "10"], [None]), (["ctrl", "1_12", "11_2"], [["11_2", "1_12"]])],
    ids=["numbers beside a named control", "text that Python reads as numbers"],
)
def test_a_column_is_numbers_or_categories_as_its_chosen_rows_are(labels, expected, tmp_path):
    table = pandas.DataFrame({"value": normal(300, 1)[:, 0], "dose": labels * 100})
    table.to_csv(tmp_path / "table.csv", index=False)
    for data in (table, tmp_path / "table.csv"):
        found = monge_dist.fit(data, source_where="dose=ctrl", target_condition="dose", settings=LINEAR)
        assert (found.anchors.categories, len(found.conditions)) == (expected, 2)
    found = monge_dist.fit(table.value, table[table.dose != "ctrl"], target_condition="dose", settings=LINEAR)
    assert found.anchors.categories == expected


def test_a_run_from_python_is_evaluated_on_files_that_lack_its_held_out_condition(cli, control, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = {"target_condition": ["drug", "dose"], "held_out_conditions": [("b", 2)], "settings": LINEAR}
    monge_dist.fit(control, treated(900), out="run", **options)
    control.to_csv("x.csv", index=False)
    treated(900, seed=2).query("dose != 2").to_csv("y.csv", index=False)
    assert "drug=b, dose=4" in cli("evaluate", "run", "data.source=x.csv", "data.target=y.csv")


def test_a_continuous_condition_on_both_sides():
    random = np.random.default_rng(0)
    u, v = random.beta(1, 2, 8000), random.random(8000)
    x, y = normal(8000, 2) + 5 * u[:, None], normal(8000, 2, 1) * (1 + v[:, None]) - 20 * v[:, None]
    found = monge_dist.fit(x, y, source_condition=u, target_condition=v, settings=LINEAR)
    true = (x - 5 * u[:, None]) * (1 + u[:, None]) - 20 * u[:, None]
    assert np.mean((found(x, u).numpy() - true) ** 2) < 0.03


def test_flags_and_counts_stay_so_between_conditions():
    random, doses = np.random.default_rng(0), np.arange(3000) % 2
    y = np.c_[random.random(3000) < 0.2 + 0.6 * doses, random.poisson(100 + 200 * doses)]
    mapped = monge_dist.fit(normal(3000, 2), y, target_condition=doses, settings={"train.patience": 0})(
        normal(999, 2, 1), 0.4
    )
    assert set(mapped[:, 0].tolist()) == {0, 1}
    assert torch.equal(mapped, mapped.round())
    assert mapped[:, 1].mean().item() == pytest.approx(180, abs=3)


@pytest.mark.parametrize("epsilon", [0.001, 2])
def test_a_conditional_map_draws(epsilon):
    doses, x = np.arange(2000) % 2, normal(2000, 3)
    y = normal(2000, 3, 1) + 4 * doses[:, None]
    found = monge_dist.fit(x, y, target_condition=doses, epsilon=epsilon, settings={"train.steps": 100})
    draws = found.sample(x, 4, seed=0, condition=0.5)
    correlation = (1 + epsilon**2 / 4) ** 0.5 - epsilon / 2
    assert draws.var(dim=1).mean().item() == pytest.approx(epsilon * correlation, rel=0.25)
    assert np.mean((found.mean(x, 0.5).numpy() - 2 - correlation * x) ** 2) < 0.02


def test_shards_on_the_sphere(tmp_path):
    kinds = np.arange(600) % 2
    with writing_shard_set(Location.of(tmp_path / "shards"), clip=None) as writer:
        writer.add("text", {"text": (normal(600, 3) + 5).astype(np.float32)})
        writer.add("image", {"image": (normal(600, 3, 1) + 20 * np.eye(3)[kinds]).astype(np.float32)})
    url, x = str(tmp_path / "shards"), normal(200, 3, 2) + 5
    found = monge_dist.fit(url, url, "cosine", target_condition=kinds, settings={"train.steps": 10})
    assert found(x, 1).mean(dim=0).tolist() == pytest.approx([0, 20, 0], abs=0.6)
    assert found(x, 0.5).norm(dim=1).tolist() == pytest.approx([20] * 200, abs=0.3)


def test_the_commands_hold_a_condition_out_and_apply_each_rows_own(cli, control, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = pandas.concat([control.assign(drug="none", dose=0), treated(3000)])
    table.to_csv("all.csv", sep=";", decimal=",", index=False)
    words = ["all.csv", "all.csv", "--source-where", "drug=None", "--target-condition", "drug,dose", "--out", "run"]
    assert "maps at: (drug=Drug A, dose=1)" in cli("fit", *words, "candidates=linear", "data.held_out_conditions=b,2")
    rows = json.loads((tmp_path / "run/report.json").read_text())["conditions"]
    assert len(rows) == 6
    assert abs((held := rows["drug=b, dose=2 (held out)"])["mismatch"]) < 0.02 < 0.3 < held["mismatch_of_nearest"]
    assert "drug=Drug A, dose=4" in (tmp_path / "run/report.html").read_text()

    (new := treated(200, seed=3)).to_parquet("new.parquet")
    for condition, shifts in {"drug,dose": new.drug.map(SHIFTS) * new.dose, "drug=b,dose=2": -4}.items():
        new.assign(p=new.q).to_parquet("new.parquet")
        cli("apply", "run", "new.parquet", "--out", "out.csv", "--condition", condition)
        np.testing.assert_allclose(pandas.read_csv("out.csv").p - new.q, shifts, atol=0.5)
    assert "needs a condition" in cli("apply", "run", "new.parquet", "--out", "out.csv", fails=True)
    assert "no category 'c'" in cli("apply", "run", "new.parquet", "--out", "o.csv", "--condition", "c,1", fails=True)
    assert "drug=b, dose=4" in cli("evaluate", "run", "data.source=all.csv", "data.target=all.csv")


def test_ranks_and_a_resume_change_nothing(cli, control, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    control[:300].to_csv("x.csv", index=False)
    treated(1500).query("dose == 4").drop(columns="dose").to_csv("y.csv", index=False)
    words = ["fit", "x.csv", "y.csv", "--target-condition", "drug", "unbalanced=500"]
    words += ["objective=saddle", "train.schedule=constant", "train.warmup=0", "optimizer.kind=adamw", "map.lr=1e-4"]
    cli(*words, "--out", "whole", "train.steps=9")
    cli(*words, "--out", "resumed", "train.steps=4")
    assert "resumed from step 4" in cli(*words, "--out", "resumed", "train.steps=9")
    assert relative_error(*(last_checkpoint(tmp_path / run) for run in ("resumed", "whole")), "engine.") == 0
    run_process(*PROGRAM, *words, "--out", "ranks", "train.steps=9", "--nproc", 2, "engine.kind=deepspeed")
    assert relative_error(*(last_checkpoint(tmp_path / run) for run in ("ranks", "whole")), "exp_avg") < 1e-3
    checkpoint = max((tmp_path / "whole/checkpoints").glob("*.safetensors"))
    cli("apply", checkpoint, "x.csv", "--condition", "b", "--out", "out.csv")
    assert (pandas.read_csv("out.csv") - control).p.mean() == pytest.approx(-8, abs=0.5)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"source_condition": np.zeros(100)}, "needs a target condition"),
        ({"target_condition": np.zeros(99)}, "has 99 rows, and the target has 100"),
        ({"target_condition": "day"}, "'day', is neither a column"),
        ({"target_condition": ["a"] * 95 + ["b"] * 5}, "5 rows at condition=b"),
        ({"target_condition": ["a"] * 99 + [None]}, "data row 100 has no"),
        ({"target_condition": [1.0] * 99 + [np.nan]}, "data row 100"),
        ({"target_condition": ["a", "b"] * 50, "source_condition": ["a"] * 100}, "0 rows at condition=b"),
        ({"target_condition": ["a", "b"] * 50, "held_out_conditions": ["b"]}, "cannot be held out"),
        ({"target_condition": [1, 2] * 50, "held_out_conditions": [3]}, "0 rows at condition=3"),
        ({"held_out_conditions": [3]}, "no conditions to hold out"),
    ],
)
def test_a_wrong_request_names_its_cause(options, cause):
    with pytest.raises(MongeError, match=cause):
        monge_dist.fit(normal(100, 2), normal(100, 2, 1), **options)
