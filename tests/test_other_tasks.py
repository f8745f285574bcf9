"""Lighting, inpainting and population, from the user's files to the user's files."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

import monge_dist
from monge_dist.apps.inpainting.images import detail_error
from monge_dist.apps.inpainting.masks import mask_maker
from monge_dist.apps.lighting.apply import ColourTable
from monge_dist.apps.population.report import CONTINENTS, continent_of
from monge_dist.config.specs import PixelDataSpec
from monge_dist.core.globe import Land, even_points, to_degrees, to_vectors
from monge_dist.engines.world import World
from monge_dist.nn.fine_detail import with_mirrored_detail
from tests.rank_jobs import run_job
from tests.support import last_checkpoint, photo, read, relative_error, run_on_ranks

pytestmark = pytest.mark.xdist_group("other tasks")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    from monge_dist.config.build import BuildSpec
    from monge_dist.launch.build import build

    folder, random = tmp_path_factory.mktemp("tasks"), np.random.default_rng(0)
    for name in ("day/more", "night", "squares"):
        (folder / name).mkdir(parents=True)
    for number in range(4):
        photo(number).resize((160, 90)).save(folder / f"day/{number}.png")
        photo(9 + number).resize((160, 90)).point(lambda level: 255 * (level / 255) ** 3).save(
            folder / f"night/{number}.png"
        )
    for number in range(200):
        Image.new("RGB", (20, 16), tuple(random.integers(256, size=3))).save(folder / f"squares/{number}.png")
    build(BuildSpec(inputs=[str(folder / "squares")], pixels=12), str(folder / "pixels"))

    land = np.zeros((90, 180), bool)
    land[30:60, 165:] = land[30:60, :15] = land[:10] = True  # an island across the date line, and a polar cap
    np.save(folder / "land.npy", land)
    places = np.hstack([random.normal((20, 170), 8, (2000, 2)), random.integers(1, 9, (2000, 1))])
    lines = ["City;Longitude;Latitude;Population", *(f"x;{lon:.4f};{lat:.4f};{n:.0f}" for lat, lon, n in places)]
    (folder / "cities.csv").write_text("\n".join(lines))
    return folder


def overrides(task, files):
    return {
        "gradient_field": [],
        "lighting": [
            f"data.source={files / 'day'}",
            f"data.target={files / 'night'}",
            "map.width=16",
            "train.batch=256",
        ],
        "inpainting": [f"data.shards={files / 'pixels'}", "map.width=8", "potential.width=8", "evaluate.images=0"],
        "population": [
            f"data.source={files / 'cities.csv'}",
            f"data.land={files / 'land.npy'}",
            "data.land_points=500",
            "map.width=48",
            "train.batch=256",
        ],
    }[task]


TASKS = ["gradient_field", "lighting", "inpainting", "population"]


@pytest.fixture(scope="module")
def runs(files):
    def job(task, *more, **options):
        return {
            "recipe": task,
            "overrides": [*overrides(task, files), "train.steps=3", "optimizer.kind=adamw", *more],
            **options,
        }

    jobs = {}
    for task in TASKS:
        run_job(job(task), files / f"{task}-single", World(torch.device("cpu")))
        jobs[f"{task}-stopped"] = job(task, "engine.kind=ddp", stop_at=2)
        jobs[f"{task}-resumed"] = job(task, "engine.kind=deepspeed", "engine.zero_stage=2", resume=f"{task}-stopped")
    run_on_ranks(2, jobs, files)
    return files


@pytest.mark.parametrize("task", TASKS)
def test_ddp_then_deepspeed_on_two_ranks_match_one_process(runs, task):
    found, expected = (last_checkpoint(runs / f"{task}-{name}") for name in ("resumed", "single"))
    assert relative_error(found, expected, "exp_avg") < 0.01


@pytest.mark.gpu
@pytest.mark.parametrize("task", TASKS)
def test_each_task_trains_and_reports_on_a_gpu(cli, files, tmp_path, task):
    assert "cuda" in cli("train", task, "--out", tmp_path, *overrides(task, files), "train.steps=100")
    assert "ours" in cli("evaluate", tmp_path, *["evaluate.seeds=0"] * (task == "gradient_field"))


@pytest.mark.parametrize("recipe", ["celeba_64", "celeba_128", "inpainting_faces"])
def test_the_other_inpainting_recipes_run(cli, files, tmp_path, recipe):
    small = [*overrides("inpainting", files), "train.steps=2", "train.batch=4", "engine.kind=single"]
    assert "finished at step 2" in cli("train", recipe, "--out", tmp_path, *small)


def test_lighting_beats_the_linear_transfer_and_keeps_names_and_orientation(cli, files, tmp_path):
    cli("train", "lighting", "--out", tmp_path / "run", *overrides("lighting", files), "train.steps=300")
    cli("evaluate", tmp_path / "run")
    scores = json.loads((tmp_path / "run/report.json").read_text())["scores"]
    assert scores["ours"]["sliced_wasserstein"] < scores["linear"]["sliced_wasserstein"] / 2

    (tmp_path / "in/sub").mkdir(parents=True)
    turned = Image.Exif()
    turned[0x0112] = 6
    photo(50).save(tmp_path / "in/sub/Turned.JPG", exif=turned)
    photo(51).save(tmp_path / "in/plain.png")
    assert "2 photos" in cli("apply", tmp_path / "run", tmp_path / "in", "--out", tmp_path / "out")
    result = Image.open(tmp_path / "out/sub/Turned.JPG")
    assert (result.size, result.getexif()[0x0112]) == ((50, 40), 6)
    expected = 255 * monge_dist.load(tmp_path / "run")(np.asarray(photo(51)).reshape(-1, 3) / 255).clamp(0, 1)
    np.testing.assert_allclose(np.asarray(Image.open(tmp_path / "out/plain.png")).reshape(-1, 3), expected, atol=0.51)
    assert "overwrite" in cli(
        "apply", tmp_path / "run", tmp_path / "in/plain.png", "--out", tmp_path / "in", fails=True
    )


@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
def test_the_colour_table_follows_sharp_bends_and_computes_a_colour_once(monkeypatch, mode):
    def jagged(colours):
        calls.append(len(colours))
        return ((255 * colours).round() * 97 % 256).roll(1, dims=1) / 127.5 - 100 / 255

    monkeypatch.setattr("monge_dist.apps.lighting.apply._PIXELS_AT_ONCE", 1500)
    table, calls = ColourTable(jagged, torch.device("cpu")), []
    pixels = np.random.default_rng(0).integers(256, size=(50, 70, len(mode)))
    pixels[0, 0], pixels[0, 1] = 0, 255
    expected = pixels.copy()
    expected[..., :3] = np.roll(2 * (pixels[..., :3] * 97 % 256) - 100, 1, axis=2).clip(0, 255)
    np.testing.assert_array_equal(table.relit(Image.fromarray(pixels.astype(np.uint8))), expected)
    calls.clear()
    np.testing.assert_array_equal(table.relit(Image.fromarray(pixels[::-1].astype(np.uint8))), expected[::-1])
    assert not calls


def test_the_two_sides_of_an_image_set_are_disjoint_halves(files):
    keys = [set(read(files / "pixels", part)["key"]) for part in ("source", "target", "test")]
    assert list(map(len, keys)) == [90, 90, 20]
    assert len(set.union(*keys)) == 200


def test_masks_follow_their_position_and_reach_every_place(tmp_path):
    squares = mask_maker(PixelDataSpec(shards="x"), 8, salt=1)
    masks = squares(np.arange(1000))
    assert ((~masks).sum(axis=(1, 2, 3)) == 16).all()
    assert len(np.unique(masks, axis=0)) == 25
    assert (squares(np.array([7])) == masks[7]).all()
    assert not mask_maker(PixelDataSpec(shards="x", masks="central"), 8, 1)(np.arange(2))[:, 0, 2:6, 2:6].any()
    Image.fromarray(np.tri(16, dtype=bool)).save(tmp_path / "mask.png")
    assert (
        mask_maker(PixelDataSpec(shards="x", mask_files=str(tmp_path)), 8, 1)(np.arange(1)) == ~np.tri(8, dtype=bool)
    ).all()


def test_inpainting_learns_and_leaves_every_known_pixel(cli, files, tmp_path):
    run = tmp_path / "run"
    cli("train", "inpainting", "--out", run, *overrides("inpainting", files), "train.steps=200")
    cli("evaluate", run)
    scores = json.loads((run / "report.json").read_text())["scores"]
    assert scores["ours"]["hole_psnr"] > scores["mean_image"]["hole_psnr"] + 5

    for name in ("in", "masks"):
        (tmp_path / name).mkdir()
    hole = np.zeros((40, 50), bool)
    hole[11:29, 13:30] = True
    Image.fromarray(hole).save(tmp_path / "masks/A.png")
    outputs = []
    for level in (0, 255):
        Image.fromarray(np.where(hole[..., None], np.uint8(level), photo(0))).save(tmp_path / "in/a.bmp")
        cli("apply", run, tmp_path / "in", "--masks", tmp_path / "masks", "--out", tmp_path / "out")
        outputs.append(np.asarray(Image.open(tmp_path / "out/a.png")))
    assert (outputs[0] == outputs[1]).all()  # nothing under the mask leaks into the fill
    assert (outputs[0] == photo(0))[~hole].all()
    assert "pass --masks" in cli("apply", run, tmp_path / "in", "--out", tmp_path / "out", fails=True)
    assert "is 160 × 90" in cli(
        "apply", run, tmp_path / "in", "--masks", files / "day/0.png", "--out", tmp_path / "out", fails=True
    )


def test_a_fill_takes_the_other_sides_detail_only_where_that_looks_alike():
    half = torch.rand(2, 3, 16, 8, generator=torch.Generator().manual_seed(0)) - 0.5
    half = torch.nn.functional.interpolate(half, scale_factor=3)
    images, known = torch.cat([half, half.flip(3)], dim=3).roll(1, 3), torch.ones(2, 1, 48, 48)
    known[..., 14:34, 3:20] = 0
    blurred = images.where(known.bool(), torch.nn.functional.avg_pool2d(images, 5, 1, 2))
    sharpened = with_mirrored_detail(blurred, known)
    assert (sharpened - images).square().mean() < (blurred - images).square().mean() / 10
    assert torch.equal(sharpened * known, images * known)
    lopsided = blurred * (torch.arange(48) < 20)
    assert torch.equal(with_mirrored_detail(lopsided, known), lopsided)
    assert (detail_error(images.roll(1, 2), images) < detail_error(blurred, images)).all()


def test_population_reaches_the_land_with_no_seam(cli, files, tmp_path):
    run, land = tmp_path / "run", Land(np.load(files / "land.npy"))
    short = ["train.steps=300", "potential.lr=0.004"]  # at the recipe's rate, the potential is still on its way
    cli("train", "population", "--out", run, *overrides("population", files), *short)
    cli("evaluate", run, "evaluate.exact_points=1000")
    scores = json.loads((run / "report.json").read_text())["scores"]
    assert scores["ours"]["mean_distance_km"] == pytest.approx(scores["exact"]["mean_distance_km"], rel=0.1)

    np.save(tmp_path / "x.npy", [[10, 180], [10, -180], [90, 0], [90, 123], [20, 185], [20, -175], [-80, 0]])
    cli("apply", run, tmp_path / "x.npy", "--out", tmp_path / "y.npy")
    mapped = to_vectors(np.load(tmp_path / "y.npy"))
    np.testing.assert_allclose(mapped[:6:2], mapped[1::2], atol=1e-4)
    assert land.contains(mapped).all()
    cli("apply", run, files / "cities.csv", "--out", tmp_path / "y.csv")
    assert (tmp_path / "y.csv").read_text().startswith("Latitude,Longitude\n")
    np.save(tmp_path / "x.npy", [[0, 0], [91, 0]])
    assert "row 2 has latitude 91" in cli("apply", run, tmp_path / "x.npy", "--out", tmp_path / "z.npy", fails=True)


def test_even_points_weigh_by_area_and_degrees_come_back():
    points = even_points(20_000)
    assert (to_degrees(points)[:, 0] > 30).mean() == pytest.approx(0.25, abs=1e-3)
    np.testing.assert_allclose(to_vectors(to_degrees(points)), points, atol=1e-12)


def test_cities_lie_on_their_continents():
    cities = {
        "africa": [(30, 31), (-34, 18), (36.8, 10.1), (2, 45), (-19, 47)],
        "antarctica": [(-78, 167)],
        "asia": [(24.7, 46.7), (40, 33), (35.7, 140), (-6, 107), (65, -173)],
        "europe": [(38.7, -9), (55.8, 37.6), (64, -22), (38, 23.7)],
        "north_america": [(19, -99), (64, -52), (61, -150), (23, -82)],
        "oceania": [(-34, 151), (-41, 175)],
        "south_america": [(4.7, -74), (-8, -35), (-53, -71)],
    }
    for name, places in cities.items():
        assert set(continent_of(to_vectors(np.array(places)))) == {CONTINENTS.index(name)}, name


def convolutions(inputs, outputs):
    layers = [torch.nn.Conv2d(inputs, 4, 3, padding=1), torch.nn.SiLU(), torch.nn.Conv2d(4, outputs, 1)]
    return torch.nn.Sequential(*layers, *[torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()] * (outputs == 1))


@pytest.mark.parametrize("task", TASKS)
def test_each_task_takes_the_users_networks_and_a_first_map(cli, files, tmp_path, task):
    own = f"{__name__}:convolutions" if task == "inpainting" else "tests.test_python_api:network"
    words = [*overrides(task, files), "train.steps=2", f"map.kind={own}", f"potential.kind={own}"]
    cli("train", task, "--out", tmp_path / "first", *words)
    cli("train", task, "--out", tmp_path / "second", *words, f"train.init={tmp_path / 'first'}", "map.lr=1e-9")
    first, second = (monge_dist.load(tmp_path / run, map=own).network for run in ("first", "second"))
    assert any(isinstance(layer, torch.nn.SiLU) for layer in first.modules())
    torch.testing.assert_close(list(second.parameters()), list(first.parameters()))
