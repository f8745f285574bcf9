"""One set of captioned photos, written in many ways, and read back as `shards build` reads it."""

import csv
import io
import json
import zipfile
from collections import Counter

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from monge_dist.config.build import BuildSpec
from monge_dist.launch.build_inputs import glimpse_of, input_units
from tests.support import write_tar


def read_input(*inputs, **options):
    """The rows as (photo, caption), and the counts. A photo here is any text, since nothing is decoded."""
    named = {key: str(value) if hasattr(value, "__fspath__") else value for key, value in options.items()}
    spec, skipped, found = BuildSpec(inputs=list(map(str, inputs)), **named), Counter(), []
    glimpse_of(spec, units := input_units(spec))
    for rows in (rows for unit in units for rows in unit.chunks(skipped)):
        count = len(next(iter(rows.values())))
        photos = [photo.decode() for photo in rows["photo"]] if "photo" in rows else [""] * count
        found += zip(photos, rows.get("caption", [""] * count), strict=True)
    return sorted(found), dict(+skipped)


def pack(path, files):
    """As a folder, a zip or a tar, by the path's ending."""
    files = {name: content.encode() if isinstance(content, str) else content for name, content in files.items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in files.items():
                archive.writestr(name, content)
    elif path.suffix:
        write_tar(path, files)
    else:
        for name, content in files.items():
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            (path / name).write_bytes(content)
    return path


def npy(values):
    np.save(buffer := io.BytesIO(), values)
    return buffer.getvalue()


def as_parquet(records):
    parquet.write_table(pa.Table.from_pylist(records), buffer := io.BytesIO())
    return buffer.getvalue()


def as_csv(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


def pairs(photos):
    return [(name, caption) for name, captions in photos.items() for caption in captions]


def _numbered(photos):
    return [(name, n, caption) for name, captions in photos.items() for n, caption in enumerate(captions)]


def _coco(photos):
    ids = {name: 7 * n for n, name in enumerate(photos)}
    return {
        "info": {"description": "a set"},
        "licenses": [{"id": 1, "name": "none"}],
        "images": [{"id": ids[name], "file_name": name} for name in photos],
        "annotations": [{"id": n, "image_id": ids[name], "caption": c} for n, (name, c) in enumerate(pairs(photos))],
    }


def _karpathy(photos):
    sentences = {name: [{"tokens": c.split(), "raw": c} for c in captions] for name, captions in photos.items()}
    images = [{"filepath": "val", "filename": name, "sentences": own} for name, own in sentences.items()]
    return {"dataset": "coco", "images": images}


def _columns(photos):
    return dict(zip(("image", "caption"), zip(*pairs(photos), strict=True), strict=True))


HEADER = ("image", "caption")
TABLES = {
    "commas.csv": lambda p: as_csv([HEADER, *pairs(p)]),
    "commas.txt": lambda p: as_csv([HEADER, *pairs(p)], lineterminator="\n"),
    "tabs.tsv": lambda p: as_csv([("title", "filepath"), *(row[::-1] for row in pairs(p))], delimiter="\t"),
    "quoted.csv": lambda p: as_csv([("", *HEADER), *((n, *r) for n, r in enumerate(pairs(p)))], quoting=csv.QUOTE_ALL),
    "sheet.CSV": lambda p: (
        "\ufeff" + as_csv([("Captions", ""), (), ("File Name", "Text"), *pairs(p), ("", "")], delimiter=";")
    ),
    "headerless.csv": lambda p: as_csv(pairs(p)),
    "lists.csv": lambda p: as_csv([HEADER, *((name, repr(own)) for name, own in p.items())]),
    "arrays.csv": lambda p: as_csv([HEADER, *((name, str(np.array(own))) for name, own in p.items())]),
    "wide.csv": lambda p: as_csv([("image", "caption_1", "caption_2", "caption_3"), *((n, *c) for n, c in p.items())]),
    "lines.jsonl": lambda p: "\n".join(json.dumps({"file_name": name, "text": own}) for name, own in p.items()),
    "lines.json": lambda p: "".join(json.dumps({"id": 0, "picture": n, "caption": c}) + "\n" for n, c in pairs(p)),
    "records.json": lambda p: json.dumps([{"image": name, "caption": c} for name, c in pairs(p)], indent=1),
    "coco.json": lambda p: json.dumps(_coco(p)),
    "coco.txt": lambda p: json.dumps(_coco(p), indent=2),
    "karpathy.json": lambda p: json.dumps(_karpathy(p)),
    "mapping.json": lambda p: json.dumps(p),
    "columns.json": lambda p: json.dumps(_columns(p)),
    "pandas.json": lambda p: json.dumps({name: dict(enumerate(column)) for name, column in _columns(p).items()}),
    "split.json": lambda p: json.dumps({"columns": HEADER, "data": pairs(p)}),
    "lists.parquet": lambda p: as_parquet([{"image": name, "captions": own} for name, own in p.items()]),
    "paths.parquet": lambda p: as_parquet([{"image": {"bytes": None, "path": n}, "text": c} for n, c in pairs(p)]),
}
# These quote nothing, so a caption cannot hold the separator or a line break.
UNQUOTED_TABLES = {
    "flickr.token": lambda p: "".join(f"{name}#{n}\t{c}\n" for name, n, c in _numbered(p)),
    "results.csv": lambda p: (
        "image_name| comment_number| comment\n" + "".join(f"{a}| {n}| {c}\n" for a, n, c in _numbered(p))
    ),
    "spaces.txt": lambda p: "".join(f"{name} {c}\n" for name, c in pairs(p)),
}
