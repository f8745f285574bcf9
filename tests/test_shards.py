import io
import json
import shutil
from contextlib import contextmanager
from unittest import mock

import numpy as np
import open_clip
import pytest
import torch
import webdataset
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from monge_dist import MongeError
from monge_dist.data import split
from monge_dist.data.photos import decode_photo
from monge_dist.data.shard_writer import writing_shard_set
from monge_dist.data.split import LEFT_OUT, SOURCE, TARGET, TEST, Split
from monge_dist.data.storage import Location
from monge_dist.nn.clip import ClipEncoder, identify_clip
from tests.support import encoded, photo, read, write_tar

CAPTIONS = ["a cat", "wow!!! a dog !", "长城 and Ünïcode", "word " * 200, "a b c d e f g h i j k"]


def photo_members(count):
    members = {}
    for number in range(count):
        members |= {f"{number:04d}.jpg": encoded(photo(number)), f"{number:04d}.txt": f"photo number {number}".encode()}
    return members


@pytest.fixture
def arrays(tmp_path):
    """Pairs whose first column is their row number."""
    values = np.random.default_rng(0).normal(size=(2, 700, 24)).astype(np.float32)
    values[:, :, 0] = np.arange(700)
    for name, array in zip(("text", "image"), values, strict=True):
        np.save(tmp_path / f"{name}.npy", array)
    return ["--text-emb", tmp_path / "text.npy", "--image-emb", tmp_path / "image.npy"]


def test_tars_become_disjoint_parts_with_open_clips_own_encodings(cli, tmp_path, tiny_clip):
    tar = write_tar(tmp_path / "photos.tar", photo_members(50))
    cli("shards", "build", tar, "--out", tmp_path / "out", "--clip", tiny_clip)
    parts = {part: read(tmp_path / "out", part) for part in ("text", "image", "test")}
    assert [len(rows["key"]) for rows in parts.values()] == [22, 23, 5]
    assert sorted(key for rows in parts.values() for key in rows["key"]) == [f"{n:04d}" for n in range(50)]

    model, transform = open_clip.create_model_from_pretrained(tiny_clip)
    pairs = parts["test"]
    assert list(pairs["caption"]) == [f"photo number {int(key)}" for key in pairs["key"]]
    photos = [Image.open(io.BytesIO(encoded(photo(int(key))))) for key in pairs["key"]]
    with torch.no_grad():
        np.testing.assert_allclose(
            pairs["image"], model.encode_image(torch.stack(list(map(transform, photos)))), atol=0.05
        )
        np.testing.assert_allclose(pairs["text"], model.encode_text(open_clip.tokenize(pairs["caption"])), atol=0.05)
    assert "ok: 3 shards, 50 rows" in cli("shards", "verify", tmp_path / "out")


@pytest.mark.parametrize("causal_shortcut", [True, False])
def test_token_encodings_match_the_full_context(tiny_clip, causal_shortcut):
    encoder = ClipEncoder(identify_clip(tiny_clip, None))
    encoder.is_causal = causal_shortcut
    ids = open_clip.tokenize(CAPTIONS)
    with torch.no_grad():
        expected = encoder.model.forward_intermediates(
            text=ids.to(encoder.device), text_indices=1, normalize=False, normalize_intermediates=True
        )
    found = encoder.encode_captions(CAPTIONS)
    assert found["tokens"].lengths.tolist() == (ids.argmax(dim=1) + 1).tolist()
    real = torch.arange(77) <= ids.argmax(dim=1)[:, None]
    np.testing.assert_allclose(found["tokens"].values, expected["text_intermediates"][0].cpu()[real], atol=0.06)
    np.testing.assert_allclose(found["text"], expected["text_features"].cpu(), atol=0.06)


def test_openai_weights_get_their_own_activation():
    assert identify_clip("ViT-L/14", None) == identify_clip("ViT-L-14-quickgelu", "openai")


def test_a_clip_folder_without_weights_is_refused(tiny_clip, tmp_path):
    shutil.copy(tiny_clip.removeprefix("local-dir:") + "/open_clip_config.json", tmp_path)
    with pytest.raises(MongeError, match="cannot load the CLIP model"):
        ClipEncoder(identify_clip(f"local-dir:{tmp_path}", None))


def test_dirty_samples_are_used_or_counted(cli, tmp_path, tiny_clip):
    members = photo_members(4) | {
        "upper.JPG": encoded(photo(10).convert("CMYK")),
        "upper.TXT": b"upper case",
        "broken.jpg": b"not a photo",
        "lone.png": encoded(photo(11), "PNG"),
        "words.txt": b"no photo",
        "failed.json": b"{}",
    }
    write_tar(tmp_path / "photos.tar.gz", members)
    output = cli("shards", "build", tmp_path, "--out", tmp_path / "out", "--clip", tiny_clip)
    assert "skipped 1: image cannot be decoded" in output
    assert "skipped 1: neither image nor caption" in output
    texts, images = (set(read(tmp_path / "out", part)["key"]) for part in ("text", "image"))
    assert "words" in texts
    assert "lone" in images
    assert len(texts | images) == 7


def test_photos_come_upright_and_on_white():
    orientation = Image.Exif()
    orientation[0x0112] = 6
    assert decode_photo(encoded(photo(0), exif=orientation)).size == (40, 50)
    assert decode_photo(encoded(Image.new("RGBA", (4, 4)), "PNG")).getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize("keep", [4 * 512 + 100, "a whole member"])
def test_a_cut_tar_is_refused(cli, tmp_path, tiny_clip, keep):
    tar = write_tar(tmp_path / "photos.tar", {f"{n}.txt": b"caption %d" % n * 60 for n in range(9)})
    tar.write_bytes(tar.read_bytes()[: 3 * 1536 if keep == "a whole member" else keep])
    assert "photos.tar" in cli("shards", "build", tar, "--out", tmp_path / "out", "--clip", tiny_clip, fails=True)
    assert not (tmp_path / "out").exists()


@given(
    st.lists(st.tuples(st.integers(0, 60), st.integers(0, 60)).filter(any), min_size=12, max_size=120), st.booleans()
)
def test_repeats_never_cross_the_split(rows, few_candidates):
    hashes = np.array([*rows, *[(100 + n, 100 + n) for n in range(7)]]).T  # 0 is a side that the row lacks
    with mock.patch.object(split, "_LEAST_CANDIDATES", 1 if few_candidates else 1000):
        parts = Split.plan(lambda: np.array_split(hashes, 5, axis=1), 3, seed=0).parts(hashes)
    (captions, images), trains = hashes, np.isin(parts, (SOURCE, TARGET))
    assert (parts == TEST).sum() <= 3
    assert not hashes[:, parts == LEFT_OUT].all(axis=0).any()
    assert not set(captions[parts == TEST]) & set(captions[trains])
    assert not set(images[parts == TEST]) & set(images[trains])
    assert not set(images[parts == SOURCE]) & set(images[parts == TARGET])


def test_a_large_set_is_halved_with_a_plan_of_bounded_size():
    def hashes():
        return (np.random.default_rng(n).integers(1, 2**62, (2, 100_000)) for n in range(6))

    plan = Split.plan(hashes, None, seed=0)
    counts = sum(np.bincount(plan.parts(chunk)) for chunk in hashes())
    assert counts[TEST] == plan.test.shape[1] == 10_000
    assert abs(counts[SOURCE] - counts[TARGET]) < 20


def test_arrays_are_split_as_pairs_at_any_fsspec_url(cli, arrays):
    cli("shards", "build", *arrays, "--out", "memory://pairs", "--held-out", 100)
    texts, images, pairs = (read("memory://pairs", part) for part in ("text", "image", "test"))
    assert (pairs["text"][:, 0] == pairs["image"][:, 0]).all()
    numbers = [texts["text"][:, 0], images["image"][:, 0], pairs["text"][:, 0]]
    assert list(map(len, numbers)) == [300, 300, 100]
    assert sorted(np.concatenate(numbers)) == list(range(700))
    assert "ok" in cli("shards", "verify", "memory://pairs")


def test_unpaired_arrays_all_serve_for_training(cli, arrays, tmp_path):
    cli("shards", "build", *arrays, "--unpaired", "--out", tmp_path / "out")
    assert (read(tmp_path / "out", "image")["image"] == np.load(arrays[3])).all()
    manifest = json.loads(cli("shards", "inspect", tmp_path / "out", "--json"))
    assert manifest["parts"]["test"]["shards"] == []
    assert manifest["norms"]["image"] == pytest.approx(np.linalg.norm(np.load(arrays[3]), axis=1).mean())


def test_captions_as_windows_saves_them_stay_with_their_images(cli, arrays, tmp_path, tiny_clip):
    file = tmp_path / "captions.txt"
    file.write_bytes(("".join(f"row {n}\r\n" for n in range(700)) + "\r\n").encode("utf-8-sig"))
    cli("shards", "build", "--captions", file, *arrays[2:], "--clip", tiny_clip, "--out", tmp_path / "out")
    pairs = read(tmp_path / "out", "test")
    assert list(pairs["caption"]) == [f"row {n:.0f}" for n in pairs["image"][:, 0]]
    assert pairs["tokens"].values.shape[1] == 32


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda a: a[:-1], "has 699"),
        (lambda a: a[:, :-1], "has dimension 23"),
        (lambda a: a * (np.arange(700) != 600)[:, None], "row 601 is a zero vector"),
        (lambda a: np.where(a == 300, np.nan, a), "row 301, column 1 is empty or NaN"),
    ],
)
def test_bad_arrays_are_named(cli, arrays, tmp_path, spoil, message):
    np.save(arrays[3], spoil(np.load(arrays[3])))
    assert message in cli("shards", "build", *arrays, "--out", tmp_path / "out", fails=True)


def test_a_shard_set_is_replaced_only_on_request_and_only_by_a_whole_one(cli, arrays, tmp_path):
    build = ["shards", "build", *arrays, "--out", tmp_path / "out"]
    cli(*build)
    assert "--overwrite" in cli(*build, fails=True)
    assert "other files" in cli(*build[:-1], tmp_path, "--overwrite", fails=True)
    cli(*build, "--overwrite", "--unpaired")
    before = {file.name: file.read_bytes() for file in (tmp_path / "out").iterdir()}
    assert len(before) == 3

    np.save(arrays[1], np.full((700, 24), np.inf))
    assert "infinite" in cli(*build, "--overwrite", "--unpaired", fails=True)
    assert {file.name: file.read_bytes() for file in (tmp_path / "out").iterdir()} == before


def test_webdataset_reads_the_shards(shards):
    samples = list(webdataset.WebDataset([str(next(shards.glob("text-*.tar")))], shardshuffle=False).decode())
    assert (np.concatenate([sample["tokens.npy"] for sample in samples]) == read(shards, "text")["tokens"].values).all()


@pytest.mark.parametrize("damage", ["missing", "cut", "corrupt"])
def test_damage_is_named_by_verify_and_by_the_reader(cli, shards, tmp_path, damage):
    copy = shutil.copytree(shards, tmp_path / "copy")
    shard = next(copy.glob("text-*.tar"))
    content = shard.read_bytes()
    shard.write_bytes(content[:5120] if damage == "cut" else content[:5000] + b"\xff" * 8 + content[5008:])
    if damage == "missing":
        shard.unlink()
    message = cli("shards", "verify", copy, fails=True)
    assert shard.name in message
    assert f"is {damage}" in message
    with pytest.raises(MongeError, match=shard.name):
        read(copy, "text")


def test_a_pipe_url_runs_nothing(cli, tmp_path):
    cli("shards", "build", f"pipe:touch {tmp_path}/ran", "--out", tmp_path / "out", fails=True)
    cli("shards", "inspect", f"pipe:touch {tmp_path}/ran", fails=True)
    assert not (tmp_path / "ran").exists()


def test_of_two_builds_in_one_folder_the_first_to_finish_stays(tmp_path):
    @contextmanager
    def build(value):
        with writing_shard_set(Location.of(tmp_path), None) as writer:
            writer.add("image", {"image": np.full((3, 2), value, np.float16)})
            yield

    with pytest.raises(MongeError, match="another build"), build(1), build(2):
        pass
    assert (read(tmp_path, "image")["image"] == 2).all()


def test_an_unbalanced_pattern_is_named(cli, tmp_path):
    assert "unbalanced" in cli("shards", "build", "{0..9.tar", "--out", tmp_path, fails=True)
