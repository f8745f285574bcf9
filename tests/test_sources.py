"""Every kind of input that `shards build` takes."""

import gzip
import io
import json

import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image
from pyarrow import parquet

from monge_dist.data.photos import decode_photo
from monge_dist.data.shard_reader import ShardSet
from monge_dist.data.sources.caption_tables import CaptionFile
from monge_dist.data.storage import Location
from monge_dist.nn.clip import ClipEncoder, identify_clip
from tests.support import (
    ON_CPU,
    PROGRAM,
    encoded,
    last_checkpoint,
    photo,
    read,
    relative_error,
    run_process,
    tiny,
    write_tar,
)

PHOTOS = {f"{n:04d}": (f"photo, number {n}", encoded(photo(n))) for n in range(12)}


@pytest.fixture
def build(cli, tmp_path, tiny_clip):
    def run(*words, out="out", fails=False):
        return cli("shards", "build", *words, "--out", tmp_path / out, "--clip", tiny_clip, fails=fails)

    return run


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def as_members(photos):
    return {
        f"{key}.{end}": part
        for key, (text, jpg) in photos.items()
        for end, part in (("jpg", jpg), ("txt", text.encode()))
    }


def as_tars(folder):
    write_tar(folder / "00000.tar", as_members(PHOTOS))
    parquet.write_table(pa.table({"status": ["success"] * 12 + ["failed_to_download"]}), folder / "00000.parquet")


def as_parquet(folder):
    texts, photos = zip(*PHOTOS.values(), ("gone", None), strict=True)
    statuses = ["success"] * 12 + ["failed_to_download"]
    parquet.write_table(pa.table({"caption": texts, "jpg": photos, "status": statuses}), folder / "00000.parquet")


def as_files(folder):
    write_files(folder / "00000", {name.upper(): content for name, content in as_members(PHOTOS).items()})
    parquet.write_table(pa.table({"status": ["failed_to_download"]}), folder / "00000.parquet")


def with_table(name, lines):
    def write(folder):
        write_files(folder, {f"images/{key}.jpg": jpg for key, (_, jpg) in PHOTOS.items()})
        (folder / name).write_bytes("\r\n".join(lines).encode("utf-8-sig"))

    return write


ROWS = [*((key, text) for key, (text, _) in PHOTOS.items()), ("9999", "gone")]
LAYOUTS = {
    "tars": as_tars,
    "parquet": as_parquet,
    "files": as_files,
    "csv": with_table("metadata.csv", ["file_name,text", *(f'images/{key}.jpg,"{text}"' for key, text in ROWS)]),
    "excel": with_table(
        "Captions.CSV", ["My set;", "", "Caption;File Name", *(f"{text};{key}.JPG" for key, text in ROWS), ";"]
    ),
    "jsonl": with_table("metadata.jsonl", [json.dumps({"id": key, "caption": text}) for key, text in ROWS]),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_keeps_captions_with_their_photos_and_counts_the_lost(build, tmp_path, tiny_clip, layout):
    (tmp_path / "in").mkdir()
    LAYOUTS[layout](tmp_path / "in")
    assert "skipped 1: " in build(tmp_path / "in", "--held-out", 6)
    assert [part.rows for part in ShardSet(str(tmp_path / "out")).manifest.parts.values()] == [3, 3, 6]
    pairs, encoder = read(tmp_path / "out", "test"), ClipEncoder(identify_clip(tiny_clip, None))
    photos = [encoder.prepare_image(decode_photo(dict(PHOTOS.values())[caption])) for caption in pairs["caption"]]
    np.testing.assert_allclose(pairs["image"], encoder.encode_images(photos), atol=0.02)


def test_a_name_that_fits_two_photos_is_refused(build, tmp_path):
    folder = write_files(tmp_path / "in", {"a/1.jpg": encoded(photo(1)), "b/1.jpg": encoded(photo(2))})
    (tmp_path / "t.csv").write_text("image,caption\n1.jpg,which\n")
    assert "'in/a/1.jpg' or 'in/b/1.jpg'" in build(folder, "--captions", tmp_path / "t.csv", fails=True)


def test_photos_and_captions_that_were_never_paired(build, tmp_path):
    (tmp_path / "texts.txt").write_text("one\n" + "long " * 500 + "\n三\n")
    output = build(write_files(tmp_path / "in", as_members(PHOTOS)), "--captions", tmp_path / "texts.txt", "--unpaired")
    assert "changed 1: caption fills the model's context" in output
    assert [part.rows for part in ShardSet(str(tmp_path / "out")).manifest.parts.values()] == [3, 12, 0]


def test_given_test_pairs_are_held_out_and_their_repeats_leave_training(build, tmp_path):
    test = write_files(
        tmp_path / "test", as_members({"x": ("PHOTO,  number 1", encoded(photo(50))), "y": ("new", PHOTOS["0002"][1])})
    )
    assert "skipped 2: repeats a held-out" in build(write_files(tmp_path / "in", as_members(PHOTOS)), "--test", test)
    assert list(read(tmp_path / "out", "test")["key"]) == ["x.jpg", "y.jpg"]


def test_odd_photos_are_read_rightly_or_counted(build, tmp_path, monkeypatch):
    deep = Image.fromarray(np.full((9, 9), 0x8000, np.uint16))
    assert decode_photo(encoded(deep, "PNG")).getpixel((0, 0)) == (128, 128, 128)
    assert decode_photo(encoded(Image.new("RGB", (30_000, 2)), "PNG")).size == (16, 2)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10_000)
    files = {
        "huge.png": encoded(Image.new("L", (200, 200)), "PNG"),
        "cut.jpg": encoded(photo(1))[:700],
        "ok.jpg": encoded(photo(2)),
    }
    output = build(write_files(tmp_path / "in", files))
    assert "skipped 1: image has too many pixels" in output
    assert "skipped 1: image cannot be decoded" in output


def embedding_folder(folder, encoder, files=3, rows=30):
    """As clip-retrieval writes it, with unit vectors. An image's first value grows with its caption's number."""
    for kind in ("img_emb", "text_emb", "metadata"):
        (folder / kind).mkdir(parents=True)
    for file in range(files):
        numbers = np.arange(file * rows, (file + 1) * rows)
        captions = [f"item {number}" for number in numbers]
        images = np.random.default_rng(file).normal(size=(rows, 24))
        images[:, :2] = np.stack([numbers / 10, np.ones(rows)], axis=1)
        for kind, values in (
            ("img_emb", images),
            ("text_emb", encoder.encode_captions(captions)["text"].astype(float)),
        ):
            np.save(
                folder / f"{kind}/{kind}_{file}.npy",
                (values / np.linalg.norm(values, axis=1, keepdims=True)).astype(np.float16),
            )
        parquet.write_table(pa.table({"caption": captions}), folder / f"metadata/metadata_{file:04d}.parquet")
    return folder


@pytest.fixture
def laion(tmp_path, tiny_clip):
    return embedding_folder(tmp_path / "laion", ClipEncoder(identify_clip(tiny_clip, None)))


def test_an_embedding_folder_stays_aligned_and_a_mismatched_file_is_left_out(build, laion, tmp_path):
    np.save(laion / "img_emb/img_emb_1.npy", np.load(laion / "img_emb/img_emb_1.npy")[1:])
    values = np.load(laion / "img_emb/img_emb_2.npy")
    np.save(laion / "img_emb/img_emb_2.npy", values * (np.arange(30) != 3)[:, None].astype(np.float16))
    output = build(laion, "--held-out", 30, "--tokens", "encodings")
    assert "skipped 30: files do not match (img_emb_1.npy has 29 rows" in output
    assert "skipped 1: embedding is zero" in output
    pairs = read(tmp_path / "out", "test")
    assert list(pairs["caption"]) == [f"item {10 * float(a) / float(b):.0f}" for a, b in pairs["image"][:, :2]]
    assert pairs["tokens"].values.shape[1] == 32


def test_a_text_tower_of_another_model_is_refused(build, laion):
    for file in laion.glob("text_emb/*"):
        np.save(file, np.load(file)[:, ::-1])
    assert "not from the CLIP model" in build(laion, "--tokens", "ids", fails=True)


def test_token_ids_train_as_token_encodings_do(build, cli, laion, tmp_path):
    outputs = []
    for kind in ("ids", "encodings"):
        build(laion, "--tokens", kind, out=kind)
        cli("train", "products", "--out", tmp_path / f"run-{kind}", *tiny(tmp_path / kind))
        cli("apply", tmp_path / f"run-{kind}", tmp_path / "ids", "--out", tmp_path / "y.npy")
        outputs.append(np.load(tmp_path / "y.npy"))
    assert "tokens" not in read(tmp_path / "ids", "text")
    assert (
        relative_error(last_checkpoint(tmp_path / "run-ids"), last_checkpoint(tmp_path / "run-encodings"), "exp_avg")
        < 2e-3
    )
    np.testing.assert_allclose(*outputs, atol=1e-3)


def test_tasks_share_a_build_and_it_goes_on_where_they_stopped(cli, laion, tmp_path):
    def command(out):
        return ["shards", "build", laion, "--out", tmp_path / out]

    assert "--stage scan first" in cli(*command("shared"), "--stage", "encode", fails=True)
    for stage, task in (("scan", "1/2"), ("scan", "0/2"), ("encode", "1/2")):
        cli(*command("shared"), "--stage", stage, "--task", task)
    written = {file: file.stat().st_mtime_ns for file in (tmp_path / "shared").glob("*.tar")}
    assert "not finished" in cli("shards", "inspect", tmp_path / "shared", fails=True)
    cli(*command("shared"))
    assert written
    assert {file: file.stat().st_mtime_ns for file in written} == written
    run_process(*PROGRAM, *command("parallel"), "--nproc", 2, env=ON_CPU)
    cli(*command("alone"))
    assert len({ShardSet(str(tmp_path / out)).fingerprint for out in ("shared", "parallel", "alone")}) == 1


def npy(values):
    np.save(buffer := io.BytesIO(), values)
    return buffer.getvalue()


def test_train_reads_plain_webdataset_tars(cli, tmp_path):
    random = np.random.default_rng(0)
    for number in range(2):
        members = {}
        for row in range(40):
            tokens = random.normal(size=(9, 12)) * (np.arange(9) <= row % 9)[:, None]
            fields = {
                "clip_txt.npy": npy(random.normal(size=8)),
                "clip_img.npy": npy(random.normal(size=(1, 8))),
                "tokens.npy": npy(tokens),
            }
            members |= {f"{number}-{row}.{name}": content for name, content in fields.items()}
        (tmp_path / "tars").mkdir(exist_ok=True)
        write_tar(tmp_path / f"tars/{number:03d}.tar", members)
    names = ["data.fields.text=clip_txt.npy", "data.fields.image=clip_img.npy"]
    listed = json.dumps([str(tmp_path / f"tars/00{n}.tar") for n in range(2)])
    for out, shards in (("a", tmp_path / "tars/{000..001}.tar"), ("b", tmp_path / "tars"), ("c", listed)):
        cli("train", "products", "--out", tmp_path / out, *tiny(shards, *names))
    assert len({(tmp_path / out / "map.safetensors").read_bytes() for out in "abc"}) == 1
    texts = read(next((tmp_path / "a").glob("shards-*")), "text")
    assert texts["tokens"].lengths.tolist() == [int(key.partition("-")[2]) % 9 + 1 for key in texts["key"]]
    assert "resumed" in cli("train", "products", "--out", tmp_path / "b", *tiny(tmp_path / "tars", *names))
    assert "has samples with clip_img.npy" in cli(
        "train", "products", "--out", tmp_path / "d", *tiny(tmp_path / "tars"), fails=True
    )


def test_a_pickle_in_a_tar_is_not_loaded(cli, tmp_path):
    torch.save(torch.ones(8), buffer := io.BytesIO())
    for name, content in (("text.pth", buffer.getvalue()), ("text.npy", npy(np.array([{}], dtype=object)))):
        tar = write_tar(tmp_path / "a.tar", {f"0.{name}": content})
        assert "not a .npy" in cli(
            "shards", "build", tar, "--field", f"text={name}", "--out", tmp_path / "out", fails=True
        )


@pytest.mark.parametrize("recipe", ["cc3m", "laion_art", "celeba_64", "celeba_128"])
def test_shipped_build_recipes_parse(cli, tmp_path, recipe):
    assert "does not exist" in cli("shards", "build", "--recipe", recipe, "--out", tmp_path, fails=True)


def test_a_real_clip_retrieval_folder_builds(cli, real_data, tmp_path):
    assert "image 1" in cli("shards", "build", real_data / "clip-retrieval", "--out", tmp_path / "out")
    assert "9 rows" in cli("shards", "verify", tmp_path / "out")
    assert "needs at least 16" in cli(
        "train", "embeddings", "--out", tmp_path / "run", f"data.shards={tmp_path / 'out'}", fails=True
    )


@pytest.mark.parametrize("damage", ["header", "zeros", "joined", "gzip"])
def test_a_tar_that_would_lose_rows_silently_is_refused(build, tmp_path, damage):
    content = write_tar(tar := tmp_path / "a.tar", as_members(PHOTOS)).read_bytes()
    header = content.index(b"0005.jpg")
    damaged = {
        "header": content[:header] + b"?" + content[header + 1 :],
        "zeros": content[:header] + bytes(2**21),
        "joined": 2 * content,
        "gzip": gzip.compress(content)[:-6],
    }
    tar.write_bytes(damaged[damage])
    assert "a.tar" in build(tar, fails=True)


def test_a_table_row_for_another_folder_takes_no_photo_and_stray_quotes_stay(build, tmp_path):
    folder = write_files(tmp_path / "train", {f"{n}.jpg": encoded(photo(n)) for n in range(3)})
    (tmp_path / "t.tsv").write_text(
        'image\tcaption\ntrain/0.jpg\t"Hi he said\nval/0.jpg\tdog\n1.jpg\t"Hi" 32"\n2\t"a ""b"""\n'
    )
    assert "skipped 1: the caption table" in build(
        folder,
        "--captions",
        tmp_path / "t.tsv",
        "--test",
        write_files(tmp_path / "t", as_members({"x": ("x", encoded(photo(9)))})),
    )
    assert list(CaptionFile.at(Location.of(tmp_path / "t.tsv")).rows(needs_names=True))[::3] == [
        ("train/0.jpg", ['"Hi he said']),
        ("2", ['a "b"']),
    ]


def test_shards_below_their_input_are_not_input(build, tmp_path):
    write_files(tmp_path / "in", as_members(PHOTOS))
    assert build(tmp_path / "in", out="in/shards") == build(tmp_path / "in", "--overwrite", out="in/shards")


@pytest.mark.usefixtures("openai_clip")
def test_image_embeddings_from_another_space_are_refused(cli, real_data, tmp_path):
    images = np.load(real_data / "clip-products/test_image.npy")[:40]
    np.save(tmp_path / "other.npy", images[:, ::-1])
    (tmp_path / "texts.txt").write_text("a product photo\n" * 40)
    words = ["--captions", tmp_path / "texts.txt", "--image-emb", tmp_path / "other.npy", "--clip", "ViT-B-32"]
    assert "not from the CLIP model" in cli("shards", "build", *words, "--out", tmp_path / "out", fails=True)
