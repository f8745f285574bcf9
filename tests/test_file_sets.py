"""A folder, a zip and a tar give the same samples, and every file in them is used or counted."""

import json
import os
import tarfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from monge_dist import MongeError
from monge_dist.data.sources import files as file_sets
from tests.caption_sets import npy, pack, read_input
from tests.support import read

CONTAINERS = ["set", "set.zip", "set.tar", "set.tar.gz"]
SECOND = "image is a second one of its sample, such as a mask; see --field image"
NO_KEY = "sample's JSON file has no caption; name its key with --field caption=KEY"

# The files beside a.jpg, its captions, and the counts.
BESIDE = [
    ({"a.TXT": "\ufeffone\r\n"}, ["one"], {}),
    ({"a.jpg.txt": "one"}, ["one"], {}),
    ({"a.caption": "one"}, ["one"], {}),
    ({"a.txt": "one\n\ntwo\n"}, ["one", "two"], {}),
    ({"a.txt": "['one', 'two']"}, ["one", "two"], {}),
    ({"a.txt": '{\n"caption": "one",\n"url": "x"\n}'}, ["one"], {}),
    ({"a.txt": "one\ntwo", "a.json": '{"caption": "one\\ntwo"}'}, ["one\ntwo"], {}),
    ({"a.json": '{"url": "x", "caption": "one"}'}, ["one"], {}),
    ({"a.txt": "", "a.json": '{"captions": ["one", "two"]}'}, ["one", "two"], {}),
    ({"a.txt": "one", "a.jpg.json": '{"title": "a.jpg"}'}, ["one"], {}),
    ({"a.json": '{"title": "a.jpg"}'}, [""], {NO_KEY: 1}),
    ({"a.json": "{"}, [""], {"sample's JSON file cannot be parsed": 1}),
    ({"a.txt": "one".encode("utf-16-le")}, [""], {"caption is not UTF-8": 1}),
    ({"a.txt": "word " * 30_000}, [""], {"caption file is larger than 100,000 bytes": 1}),
    (
        {"a.txt": "one", "a.tags.txt": "x", "a.cls": "3"},
        ["one"],
        {".txt file is not read": 1, ".cls file is not read": 1},
    ),
    ({"a.txt": "one", "a.png": "x", "a.mask.png": "x"}, ["one"], {SECOND: 2}),
    (
        {"README.txt": "x", ".b.jpg": "x", "._a.jpg": "x"},
        [""],
        {".txt file is not read": 1, "file or folder is hidden": 1},
    ),
    ({"captions.txt": "image,caption\na.jpg,one\n", "a.txt": "x"}, ["one"], {".txt file is not read": 1}),
    ({"metadata.json": '{"version": 1}'}, [""], {".json file is not read": 1}),
    ({"t.csv": "image,caption\n"}, [""], {".csv file is not read": 1}),
]


@pytest.mark.parametrize("container", CONTAINERS)
def test_the_files_beside_a_photo(tmp_path, container):
    for number, (files, captions, counts) in enumerate(BESIDE):
        found = read_input(pack(tmp_path / str(number) / container, files | {"a.jpg": "a"}))
        assert found == ([("a", caption) for caption in captions], counts), files


STEMS = ["0", "1", "0.1", "__x", "cat.7", "St.Paul", "St.Peter", "a b", "sub/0", "v1.2/0", "__y/0", "é"]
WAYS = {"txt": str, "jpg.txt": str, "caption.txt": str, "json": lambda text: json.dumps({"caption": text})}


@given(st.dictionaries(st.sampled_from(STEMS), st.sampled_from([*WAYS, None]), min_size=1), st.data())
def test_samples_in_equal_rows_out_in_any_order(tmp_path_factory, samples, data):
    files = [(f"{stem}.jpg", stem) for stem in samples]
    files += [(f"{stem}.{kind}", WAYS[kind](f"of {stem}")) for stem, kind in samples.items() if kind]
    container = tmp_path_factory.mktemp("set") / data.draw(st.sampled_from(CONTAINERS))
    expected = sorted((stem, f"of {stem}" if kind else "") for stem, kind in samples.items())
    assert read_input(pack(container, dict(data.draw(st.permutations(files))))) == (expected, {})


@pytest.mark.parametrize("container", CONTAINERS)
def test_photos_that_share_a_name_keep_their_own_captions(tmp_path, container):
    files = {"a.jpg": "1", "a.png": "2", "a.jpg.txt": "one", "a.png.txt": "two", "b.image.jpg": "3", "b.txt": "three"}
    assert read_input(pack(tmp_path / container, files)) == ([("1", "one"), ("2", "two"), ("3", "three")], {})


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_a_link_in_a_tar_leads_to_its_own_files_only(tmp_path, mode):
    folder = pack(tmp_path / "set", {"a.jpg": "a", "a.txt": "one", "b.txt": "two", "c.txt": "three", "../x.jpg": "x"})
    os.link(folder / "a.jpg", folder / "b.jpg")
    (folder / "c.jpg").symlink_to("b.jpg")
    (folder / "d.jpg").symlink_to(tmp_path / "x.jpg")
    with tarfile.open(tmp_path / "a.tar", mode) as tar:
        tar.add(folder, "./set")
    rows, skipped = read_input(tmp_path / "a.tar")
    assert rows == [("a", "one"), ("a", "three"), ("a", "two")]
    assert [(cause[:4], count) for cause, count in skipped.items()] == [("link", 1)]


def test_a_long_compressed_tar_needs_each_samples_files_together(tmp_path, monkeypatch):
    monkeypatch.setattr(file_sets, "_RUN_FILES", 3)
    files = {f"cat.{n}.{kind}": str(n) for n in range(6) for kind in ("jpg", "jpg.txt")}
    expected = [(str(n), str(n)) for n in range(6)], {}
    assert read_input(pack(tmp_path / "a.tar.gz", files)) == expected
    apart = dict(sorted(files.items(), key=lambda file: file[0][-3:]))
    assert read_input(pack(tmp_path / "b.tar", apart)) == expected
    with pytest.raises(MongeError, match="far apart; unpack it"):
        read_input(pack(tmp_path / "b.tar.gz", apart))


def test_a_folders_odd_entries_are_counted(tmp_path):
    folder = pack(tmp_path / "set", {"a.jpg": "a", "orphan.txt": "x"})
    pack(folder / "backup.zip", {"a.jpg": "a"})
    (folder / "again").symlink_to(folder)
    (folder / "gone.jpg").symlink_to("nothing")
    os.mkfifo(folder / "pipe.jpg")
    assert read_input(folder) == (
        [("a", "")],
        {
            ".txt file is not read": 1,
            "zip lies beside other input; name it as INPUT": 1,
            "entry is a broken link, or no regular file": 2,
        },
    )


def test_tars_keep_their_own_captions_beside_a_list_of_downloads(tmp_path):
    pack(tmp_path / "00000.tar", {"0.jpg": "a", "0.txt": "one"})
    pack(tmp_path, {"00000_stats.json": "{}"})
    assert read_input(tmp_path) == read_input(tmp_path / "*") == ([("a", "one")], {})
    pack(tmp_path, {"metadata.csv": "url,caption\nhttp://x.test/0.jpg,other\n"})
    assert read_input(tmp_path) == ([("a", "one")], {".csv file is not read": 1})


@pytest.mark.parametrize(
    "names",
    [("img_emb/img_emb_{}", "text_emb/text_emb_{}"), ("img_emb/x{0}y", "text_emb/x{0}y"), ("{}.image", "{}.text")],
)
def test_one_vector_in_each_file_is_one_row(cli, tmp_path, names):
    vectors = np.random.default_rng(0).normal(size=(30, 8)).astype(np.float16)
    pack(tmp_path / "in", {f"{name.format(n)}.npy": npy(vectors[n]) for n in range(30) for name in names})
    cli("shards", "build", tmp_path / "in", "--out", tmp_path / "out", "--held-out", 10)
    texts, images, pairs = (read(tmp_path / "out", part) for part in ("text", "image", "test"))
    assert (pairs["text"] == pairs["image"]).all()
    assert sorted(map(bytes, [*texts["text"], *images["image"], *pairs["text"]])) == sorted(map(bytes, vectors))


def test_train_passes_over_empty_tars(cli, tmp_path):
    vectors = np.random.default_rng(0).normal(size=(80, 2, 8))
    for number in range(3):
        files = {f"{n}.{s}.npy": npy(vectors[n, k]) for n in range(80) for k, s in enumerate(("text", "image"))}
        pack(tmp_path / f"in/{number}.tar", files if number == 1 else {})
    cli(
        "train",
        "embeddings",
        "--out",
        tmp_path / "run",
        f"data.shards={tmp_path / 'in'}",
        "train.steps=1",
        "train.batch=8",
    )
    assert "80 rows" in cli("shards", "verify", next((tmp_path / "run").glob("shards-*")))
