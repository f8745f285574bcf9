"""An option of `shards build` is obeyed or refused, and the command shows what it understood."""

import json

import numpy as np
import pytest

from monge_dist import MongeError
from monge_dist.data.shard_reader import ShardSet
from tests.caption_sets import as_parquet, npy, pack, read_input
from tests.support import encoded, photo

DETAILS = {"caption": "from json", "Long Caption": "long"}
SAMPLE = {"0.jpg": "a", "0.png": "b", "0.txt": "short", "0.blip.txt": "made", "0.json": json.dumps(DETAILS)}


@pytest.mark.parametrize("container", ["set", "set.zip", "set.tar"])
@pytest.mark.parametrize(
    ("fields", "row"),
    [
        ({}, ("a", "short")),
        ({"caption": "json"}, ("a", "from json")),
        ({"caption": "long_caption"}, ("a", "long")),
        ({"caption": "blip.txt"}, ("a", "made")),
        ({"image": "png"}, ("b", "short")),
    ],
)
def test_field_picks_a_file_or_a_key(tmp_path, container, fields, row):
    assert read_input(pack(tmp_path / container, SAMPLE), fields=fields)[0] == [row]


def inputs_of_every_kind(folder):
    record = {"image": "0.jpg", "caption": "short", "long": "long"}
    table = {"metadata.jsonl": json.dumps(record)}
    sample = {"0.jpg": "a", "0.json": json.dumps(record)}
    arrays = {"img_emb/0.npy": npy(np.ones((1, 4))), "metadata/0.parquet": as_parquet([record])}
    return [
        *(pack(folder / name, sample) for name in ("set", "set.zip", "set.tar")),
        *(pack(folder / name, {"0.jpg": "a"} | table) for name in ("tabled", "tabled.zip")),
        pack(folder / "parquet", {"a.parquet": as_parquet([record | {"image": b"a"}])}),
        pack(folder / "embeddings", arrays),
    ]


def test_field_is_obeyed_or_refused_by_every_kind_of_input(tmp_path):
    for place in inputs_of_every_kind(tmp_path):
        assert [caption for _, caption in read_input(place, fields={"caption": "long"})[0]] == ["long"]
        for field in ("caption", "image", "text", "tokens"):
            with pytest.raises(MongeError, match=r"--field|holds no images"):
                read_input(place, fields={field: "other"})


def test_several_captions_do_not_repeat_a_photo_that_is_used_alone(tmp_path):
    folder = pack(tmp_path / "set", {"0.jpg": "a", "0.txt": "one\ntwo", "texts.txt": "other"})
    assert read_input(folder, pixels=8) == ([("a", "")], {".txt file is not read": 2})
    apart = read_input(folder, captions=folder / "texts.txt", unpaired=True)
    assert apart == ([("", "other"), ("a", "")], {".txt file is not read": 1})


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("set --captions a.txt", "plain list of captions"),
        ("set --captions a.txt --captions a.txt", "given 2 times"),
        ("set --captions=", "at least 1 character"),
        ("set --captions a.txt --unpaired --seed 3", "leave out --seed"),
        ("set --captions a.txt --unpaired --field caption=long", "leave out --field caption"),
        ("--text-emb a.npy --image-emb a.npy --field image=b", "leave it out"),
        ("set --pixels 8 --pretrained openai", "no CLIP model"),
        ("set --pixels 8 --field caption=json", "takes images alone"),
        ("set --clip local-dir:x --pretrained openai", "leave out --pretrained"),
        ("set --tokens none --field tokens=x.npy", "leave out --field tokens"),
        ("set --tasks 4", "need --site"),
        ("set --logs here", "need --site"),
        ("set --stage scan --nproc 2", "only one"),
        ("set --test set", "--test has no images with captions"),
        ("a.txt", "goes in --captions"),
    ],
)
def test_an_option_that_would_change_nothing_is_refused(cli, tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(pack(tmp_path, {"set/0.jpg": "a", "a.txt": "a dog\na cat\n"}))
    assert message in cli("shards", "build", *words.split(), "--out", "out", fails=True)


@pytest.mark.parametrize(("tokens", "kept"), [(None, {"tokens"}), ("none", set())])
def test_tokens_decides_over_stored_encodings_too(cli, tmp_path, tokens, kept):
    shapes, random = {"text": 4, "image": 4, "tokens": (3, 2)}, np.random.default_rng(0)
    tar = pack(
        tmp_path / "a.tar", {f"{n}.{f}.npy": npy(random.normal(size=s)) for n in range(6) for f, s in shapes.items()}
    )
    cli("shards", "build", tar, "--out", tmp_path / "out", *(["--tokens", tokens] if tokens else []))
    assert set(ShardSet(str(tmp_path / "out")).manifest.dims) == {"text", "image"} | kept


def test_a_stopped_build_is_not_reused_for_another_field(cli, tmp_path, tiny_clip):
    words = ["shards", "build", pack(tmp_path / "a.tar", SAMPLE), "--out", tmp_path / "out", "--clip", tiny_clip]
    cli(*words, "--stage", "scan")
    assert "not fully scanned" in cli(*words, "--stage", "encode", "--field", "caption=json", fails=True)


def test_three_captions_are_shown_with_their_images_and_no_control_characters(cli, tmp_path, tiny_clip):
    files = {f"{n}\a.jpg": encoded(photo(n)) for n in range(5)} | {
        f"{n}\a.txt": f"\x1b[2Jé {n}\nmore" for n in range(5)
    }
    output = cli("shards", "build", pack(tmp_path / "in", files), "--out", tmp_path / "out", "--clip", tiny_clip)
    assert output.splitlines()[1:4] == [f"  {n}\\x07.jpg: \\x1b[2Jé {n}" for n in range(3)]
    assert output.replace("\n", "").isprintable()
