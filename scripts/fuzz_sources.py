"""Damage caption files and archives at random. Each must be read or refused with a message, and quickly."""

import argparse
import gzip
import random
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from monge_dist.config.errors import MongeError
from monge_dist.data.captions import read_captions
from monge_dist.data.sources.discovery import find_units
from monge_dist.data.sources.samples import Reading
from monge_dist.data.sources.unit import Tally
from monge_dist.data.storage import Location
from tests.caption_sets import TABLES, UNQUOTED_TABLES, as_parquet, npy, pack

PHOTOS = {"0.jpg": ['a "dog", out', "a pet"], "1.jpg": ["长城; at night"], "2.jpg": ["a cat"]}
PIECES = [*(bytes([byte]) for byte in b"\"',;|\t\n\r[]{}:#\\/. \0\xff-0"), b"null", b"[]", b"{}", b"1e999", b"\\ud83d"]
PIECES += [b"caption", b"image", b".jpg", b".txt", b"../", b"http://", b"7777777777", b'"a"', b"true", b"\xff" * 4]
_MOST_SECONDS = 2


def damaged(content: bytes, chance: random.Random) -> bytes:
    places = [n for n, byte in enumerate(content) if byte] or [0]  # a tar is mostly zeros
    for _ in range(chance.randint(1, 4)):
        start, other = chance.choice(places), chance.choice(places)
        piece = chance.choice([*chance.choices(PIECES, k=4), chance.randbytes(1), content[other : other + 20], b""])
        piece *= chance.choice([1] * 30 + [3000])
        end = start + chance.choice([len(piece)] * 8 + [0, 0, 1, 2, 5, 12, 12, len(content)])
        content = content[:start] + piece + content[end:]
    return content


def with_mended_headers(tar: bytes) -> bytes:
    """Otherwise the checksum would stop nearly all damage at the door."""
    blocks = [tar[start : start + 512] for start in range(0, len(tar), 512)]
    sums = (b"%06o\0 " % (sum(block[:148] + block[156:]) + 256) for block in blocks)
    return b"".join(b[:148] + total + b[156:] if b"ustar" in b else b for b, total in zip(blocks, sums, strict=True))


def read_units(path: Path, table: Path | None = None) -> None:
    for unit in find_units([str(path)], Reading(arrays=(("text", "text.npy"),)), table and str(table)):
        for rows in unit.chunks(Tally()):
            assert all(type(caption) is str for caption in rows.get("caption", ()))


def caption_trials(folder: Path, chance: random.Random) -> Iterator[Callable[[], object]]:
    images = pack(folder / "images", {name: name for name in PHOTOS})
    forms = {name: write(PHOTOS) for name, write in (TABLES | UNQUOTED_TABLES).items()} | {"list.txt": "a, b\nc\td\n"}
    while True:
        name, content = chance.choice(list(forms.items()))
        file = folder / (name if chance.random() < 0.8 else chance.choice(list(forms)))
        file.write_bytes(damaged(content.encode() if isinstance(content, str) else content, chance))
        yield lambda file=file: read_units(images, file)
        yield lambda file=file: list(read_captions(Location.of(file), skipped=Tally()))


def archive_trials(folder: Path, chance: random.Random) -> Iterator[Callable[[], object]]:
    members = {
        "0.jpg": "a",
        "0.txt": "['a', 'b']",
        "1.jpg": "b",
        "1.json": '{"caption": ["c"]}',
        "2.text.npy": npy(np.ones(3)),
    }
    members |= {f"{'é' * 60}/1.jpg": "c", f"{'é' * 60}/captions.csv": "image,caption\n1.jpg,d\n"}
    tar, zipped = (pack(folder / name, members).read_bytes() for name in ("a.tar", "a.zip"))
    table = as_parquet([{"image": {"bytes": b"a", "path": "0.jpg"}, "text": ["a"], "status": "success"}] * 3)

    def with_damaged_member(name: str) -> bytes:
        member, content = chance.choice(list(members.items()))
        content = damaged(content.encode() if isinstance(content, str) else content, chance)
        return pack(folder / name, members | {member: content}).read_bytes()

    forms: list[tuple[str, Callable[[], bytes]]] = [
        ("b.tar", lambda: with_mended_headers(damaged(tar, chance))),
        ("b.tgz", lambda: gzip.compress(with_mended_headers(damaged(tar, chance)), 1)),
        ("b.tgz", lambda: damaged(gzip.compress(tar, 1, mtime=0), chance)),
        ("b.zip", lambda: damaged(zipped, chance)),
        ("b.tar", lambda: with_damaged_member("c.tar")),
        ("b.parquet", lambda: damaged(table, chance)),
    ]
    while True:
        name, make = chance.choice(forms)
        (folder / name).write_bytes(make())
        yield lambda name=name: read_units(folder / name)


TRIALS = {"captions": caption_trials, "archives": archive_trials}


def fuzz(kind: str, seed: int, folder: Path) -> Iterator[bool]:
    """Whether each input was read. Any failure but a refusal is raised."""
    for trial in TRIALS[kind](folder, random.Random(seed)):
        is_read = False
        with suppress(MongeError):
            trial()
            is_read = True
        yield is_read


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=TRIALS)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    end, read = time.monotonic() + options.seconds, 0
    with TemporaryDirectory() as folder:
        results = fuzz(options.kind, options.seed, Path(folder))
        for number in count(1):
            started = time.process_time()
            read += next(results)
            if number > 1 and time.process_time() - started > _MOST_SECONDS:
                sys.exit(f"input {number} took over {_MOST_SECONDS} s")
            if time.monotonic() > end:
                break
    print(f"{number} inputs: {read} read, {number - read} refused")


if __name__ == "__main__":
    main()
