"""Rows in equal rows out, however a file of captions is written."""

import json
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from monge_dist import MongeError
from monge_dist.data.captions import read_captions
from monge_dist.data.sources import caption_tables
from monge_dist.data.storage import Location
from tests.caption_sets import TABLES, UNQUOTED_TABLES, as_parquet, pack, pairs, read_input
from tests.support import tiny

WORDS = ["dog", "text", "image", "caption", "长城", "é", "12", "1,000", "it's", "a,b", ",", '"hi"', '32"', "[x]", "\\"]
SEPARATORS = [";", "|", "\t", "\n"]


def captions(words):
    return st.lists(st.sampled_from(words), max_size=5).map(lambda chosen: " ".join([*chosen, "at night"]).strip())


def photo_sets(words):
    sets = st.lists(st.lists(captions(words), min_size=1, max_size=3), min_size=1, max_size=6)
    return sets.map(lambda lists: {f"{n}_ab.jpg": own for n, own in enumerate(lists)})


def listed(file):
    return [caption for chunk in read_captions(Location.of(file)) for caption in chunk]


@pytest.mark.parametrize("name", TABLES | UNQUOTED_TABLES)
@settings(max_examples=15)
@given(data=st.data())
def test_every_caption_comes_out_with_its_photo(tmp_path_factory, name, data):
    photos = data.draw(photo_sets(WORDS + SEPARATORS * (name in TABLES)))
    folder = pack(tmp_path_factory.mktemp("set"), {name: (TABLES | UNQUOTED_TABLES)[name](photos)})
    images = pack(folder / data.draw(st.sampled_from(["val", "val.zip", "val.tar"])), {n: n for n in photos})
    assert read_input(images, captions=folder / name) == (sorted(pairs(photos)), {})
    apart = [*((name, "") for name in photos), *(("", caption) for _, caption in pairs(photos))]
    assert read_input(images, captions=folder / name, unpaired=True) == (sorted(apart), {})


@given(st.lists(captions([*WORDS, *SEPARATORS[:-1], "a.jpg"]).map("a {}".format), min_size=1, max_size=8))
def test_a_plain_list_stays_a_list(tmp_path_factory, lines):
    assert listed(pack(tmp_path_factory.mktemp("list"), {"a.txt": "\r\n".join(lines)}) / "a.txt") == lines


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        (
            "cc3m.tsv",
            'a "big" dog, out\thttp://x.test/1.jpg\n"a cat\thttp://x.test/?2\n',
            ['a "big" dog, out', '"a cat'],
        ),
        ("ids.txt", "0\ta dog\n1\ta cat\n", ["a dog", "a cat"]),
        ("ids.csv", "0,a dog\n1,a cat\n", ["a dog", "a cat"]),
        ("numbered.txt", '0,a dog\n1,"a cat, in"\n', ["a dog", "a cat, in"]),
        ("amounts.txt", "1,000 dogs\n2,500 cats\n", ["1,000 dogs", "2,500 cats"]),
        ("index.txt", ",prompt\n0,a dog\n1,a cat\n", ["a dog", "a cat"]),
        ("one.csv", 'Prompt\n"a dog, out"\na cat, in\n"two\nlines"\n', ["a dog, out", "a cat, in", "two\nlines"]),
        ("bare.csv", '"a dog, out"\na cat\n', ["a dog, out", "a cat"]),
        ("prose.csv", "a dog, out\na cat, in\n", ["a dog, out", "a cat, in"]),
        ("joined.csv", "id,text\n1,a dog\nid,text\n2,a cat\n", ["a dog", "a cat"]),
        ("tags.txt", "text, image\n1girl, solo\n", ["text, image", "1girl, solo"]),
        ("brackets.txt", "[draft] a dog\n{a cat}\n[2019]\n", ["[draft] a dog", "{a cat}", "[2019]"]),
        ("list.json", '["a dog", "a cat"]', ["a dog", "a cat"]),
        ("keyed.json", '{"captions": ["a dog", "a cat"]}', ["a dog", "a cat"]),
    ],
)
def test_captions_alone(tmp_path, name, content, expected):
    assert listed(pack(tmp_path, {name: content}) / name) == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "labels.csv",
            "image,label\n0.jpg,dog\n1.jpg,cat\n",
            "no column such as caption or text, but 'image', 'label'",
        ),
        ("two.tsv", "a dog\tein Hund\na cat\teine Katze\n", "no header that tells"),
        ("ragged.csv", "x1,a dog\nx2,a cat, in\n", "no header that tells"),
        ("broken.jsonl", '{"text": "a dog"}\n\n{"text": }\n', "in line 3"),
        ("commas.csv", "image,caption\n0.jpg,a dog, out\n", "quote captions"),
        ("open.csv", 'image,caption\n0.jpg,"a dog\n1.jpg,a 32" screen"\n', "is not closed"),
        ("gap.csv", "image,caption\n0.jpg,a dog\n1.jpg,\n", "row 2 has 0 captions"),
        ("boxes.json", '{"images": [{"id": 1}], "annotations": [{"image_id": 1, "bbox": [1]}]}', "no column such"),
        ("settings.json", '{"version": "1.0", "author": "someone"}', "no column such"),
        ("cut.txt", '{"images": [{"id": 1', "not readable as JSON"),
        ("deep.json", "[" * 100_000, "not readable as JSON"),
        ("wide.txt", "a dog\n".encode("utf-16-le"), "not UTF-8"),
        ("empty.txt", "\n\n", "holds no captions"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_what_would_be_misread_is_refused(tmp_path, name, content, message):
    with pytest.raises(MongeError, match=message):
        listed(pack(tmp_path, {name: content}) / name)


@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.jsonl", "a.json"])
def test_a_file_past_the_limits_is_refused_without_being_read(tmp_path, monkeypatch, name):
    monkeypatch.setattr(caption_tables, "MOST_JSON_BYTES", 2**20)
    monkeypatch.setattr(caption_tables, "MOST_JSON_LINE_CHARACTERS", 2**18)
    pack(tmp_path, {name: '["' + "word " * 2**21 + '"]'})
    tracemalloc.start()
    try:
        with pytest.raises(MongeError, match="the limit of"):
            listed(tmp_path / name)
        assert tracemalloc.get_traced_memory()[1] < 2**21
    finally:
        tracemalloc.stop()


def test_names_as_tables_spell_them_and_rows_that_fit_no_photo(tmp_path):
    names = ["0001.jpg", "sub/b.JPG", "c.png", "cafe\u0301.jpg", "e.jpg", "f.jpg"]
    folder = pack(tmp_path / "train", {name: name for name in names})
    pack(tmp_path, {"secret.jpg": "outside"})
    found = {"1": 0, "C:\\data\\train\\sub\\b.jpg": 1, "./c": 2, "caf\xe9.jpg": 3}
    lost = ["../secret.jpg", str(tmp_path / "secret.jpg"), f"file://{tmp_path}/secret.jpg", "val/e.jpg", "e.png"]
    rows = [*({"image": name, "text": name} for name in [*found, *lost]), {"image": "f.jpg", "text": None}]
    assert read_input(folder, captions=pack(tmp_path, {"t.json": json.dumps(rows)}) / "t.json") == (
        sorted([*((names[n], name) for name, n in found.items()), ("e.jpg", ""), ("f.jpg", "")]),
        {"the caption table names an image that is not there": 5, "the caption table's row has no caption": 1},
    )


def test_one_table_serves_several_inputs(tmp_path):
    inputs = pack(tmp_path / "a", {"0.jpg": "a"}), pack(tmp_path / "b.tar.gz", {"b/0.jpg": "b"})
    table = pack(tmp_path, {"t.csv": "image,caption\na/0.jpg,first\nb/0.jpg,second\n"}) / "t.csv"
    assert read_input(*inputs, captions=table) == ([("a", "first"), ("b", "second")], {})


@pytest.mark.parametrize("images", ["Images", "Images.zip", "Images.tar"])
@pytest.mark.parametrize("table", ["captions.txt", "metadata.jsonl", "Captions.json", "train.parquet"])
def test_a_table_beside_the_images_is_found(tmp_path, images, table):
    photos = {"0.jpg": ["a dog", "a pet"], "1.jpg": ["a cat"]}
    form = {".txt": "commas.txt", "onl": "lines.jsonl", "son": "coco.json", "uet": "paths.parquet"}
    pack(tmp_path / images, {name: name for name in photos})
    pack(tmp_path, {table: TABLES[next(form[end] for end in form if table.endswith(end))](photos)})
    assert read_input(tmp_path) == (pairs(photos), {})


def test_parquet_files_that_give_images_by_path_take_their_own(tmp_path):
    tables = {f"{n}.parquet": TABLES["paths.parquet"]({f"{n}.jpg": [n]}) for n in "ab"}
    pack(tmp_path, {"a.jpg": "a", "b.jpg": "b"} | tables)
    assert read_input(tmp_path / "*.parquet") == read_input(tmp_path) == ([("a", "a"), ("b", "b")], {})


def test_lists_in_an_embedding_folders_metadata_give_no_repr(tmp_path):
    pack(tmp_path, {"metadata/0.parquet": as_parquet([{"caption": ["a dog", "a pet"]}]), "img_emb/x.md": ""})
    np.save(tmp_path / "img_emb/0.npy", np.ones(4))
    rows, skipped = read_input(tmp_path)
    assert rows == [("", "a dog")]
    assert skipped == {"caption is not the first of its row of embeddings": 1, ".md file is not read": 1}


def test_apply_reads_a_table_of_captions_as_it_reads_their_list(cli, id_shards, tmp_path):
    cli("train", "products", "--out", tmp_path / "run", *tiny(id_shards, "train.steps=1"))
    photos = {"0.jpg": ["a dog, out", "a pet"], "1.jpg": ["a cat"]}
    files = {name: TABLES[name](photos) for name in ("commas.txt", "quoted.csv", "coco.json")}
    outputs = []
    for name in pack(tmp_path / "in", files | {"list.txt": "a dog, out\na pet\na cat"}).iterdir():
        out = tmp_path / f"{name.stem}.npy"
        assert "3 rows" in cli("apply", tmp_path / "run", name, "--out", out)
        outputs.append(np.load(out))
    assert len(outputs) == 4
    assert (np.array(outputs) == outputs[0]).all()


def test_real_captions_stay_a_list(real_data):
    file = real_data / "captions/cc3m_validation.txt"
    assert listed(file) == [line.strip() for line in file.read_text().splitlines()]
