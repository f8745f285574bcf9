"""Fuzz the readers of tables: `python -m scripts.fuzz_tables text|binary SECONDS SEED`.

A failure prints the seed with which that one case runs again.
"""

import io
import re
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
from pyarrow import parquet
from safetensors.numpy import save as safetensors_bytes
from scipy import sparse

from monge_dist.config.errors import MongeError
from monge_dist.data.tables import open_table
from scripts.written_tables import DAMAGED_CELLS, written_table

_PIECES = [*(bytes([byte]) for byte in b"\0\xff\n\r\t ,;|\"'#-.()[]{}019e"), b"\xef\xbb\xbf", b"9" * 30, b"-1", b"null"]
_DOUBT = re.compile("may be|may mark")
_MOST_MESSAGE_LENGTH = 2000


def _read(file: Path, content: bytes) -> np.ndarray | MongeError:
    file.write_bytes(content)
    try:
        table = open_table(file)
        values = table.whole()
    except MongeError as error:
        if file.name not in str(error) or len(str(error)) > _MOST_MESSAGE_LENGTH:
            raise
        return error
    assert values.shape == (table.count_rows(), table.dim)
    assert np.isfinite(values).all()
    return values


def _mutated(content: bytes, random: Random) -> bytes:
    mutant = bytearray(content)
    for _ in range(random.choice([1, 1, 2, 8])):
        # Headers are at the start of a file, or at its end.
        place = random.choice(
            [random.randint(0, 130), len(mutant) - random.randint(0, 400), random.randint(0, len(mutant))]
        )
        piece = random.choice([random.choice(_PIECES), random.randbytes(1), b"", content[-random.randint(1, 50) :]])
        piece *= random.choice([1] * 30 + [3, 3000])
        mutant[place : place + random.choice([len(piece), len(piece), 0, 1, 20])] = piece
    return bytes(mutant[: random.randint(0, len(mutant))] if random.random() < 0.05 else mutant)


def as_written(folder: Path, random: Random) -> str:
    """Rows in equal rows out, or a message names the doubt."""
    table = written_table(random)
    if isinstance(found := _read(folder / "table.csv", table.content), MongeError):
        assert _DOUBT.search(str(found)), (found, table.content[:300])
        return "in doubt"
    counts_up = table.names is None and table.values[0].tolist() == list(range(table.values.shape[1]))
    if counts_up and table.values.shape[1] > 1 and found.tolist() == table.values[1:].tolist():
        return "as pandas's header"
    assert found.tolist() == table.values.tolist(), table.content[:300]
    assert table.names in (None, open_table(folder / "table.csv").names), table.content[:300]
    return "read"


def with_a_damaged_cell(folder: Path, random: Random) -> str:
    content = written_table(random, random.choice(DAMAGED_CELLS)).content
    assert isinstance(_read(folder / "table.csv", content), MongeError), content[:300]
    return "refused"


def mutated_text(folder: Path, random: Random) -> str:
    found = _read(folder / "table.csv", _mutated(written_table(random).content, random))
    return "refused" if isinstance(found, MongeError) else "read"


def mutated_binary(folder: Path, random: Random) -> str:
    values = np.random.default_rng(random.getrandbits(32)).normal(size=(random.randint(1, 30), random.randint(1, 6)))
    values = values.astype(random.choice(["<f2", "<f4", "<f8", "<i4"]))
    wide, ids, file = values.astype(float), np.arange(len(values)), io.BytesIO()
    writers: list[tuple[str, Callable[[], object]]] = [
        ("npy", lambda: np.save(file, random.choice([values, values[:, None], np.asfortranarray(values)]))),
        ("npy", lambda: np.save(file, np.rec.fromarrays([ids, values[:, 0]], names="id,x"))),
        ("safetensors", lambda: file.write(safetensors_bytes({"x": values}))),
        ("npz", lambda: np.savez(file, id=ids, x=values)),
        ("npz", lambda: np.savez_compressed(file, values)),
        ("npz", lambda: sparse.save_npz(file, sparse.csr_matrix(wide), compressed=False)),
        ("parquet", lambda: parquet.write_table(pa.table({"id": ids, "x": wide.tolist()}), file)),
        ("parquet", lambda: parquet.write_table(pa.table({"name": ids.astype(str), "x": wide[:, 0]}), file)),
    ]
    suffix, write = random.choice(writers)
    write()
    found = _read(folder / f"table.{suffix}", _mutated(file.getvalue(), random))
    return "refused" if isinstance(found, MongeError) else "read"


CHECKS = {"text": [as_written, with_a_damaged_cell, mutated_text], "binary": [mutated_binary]}


def main(kind: str, seconds: str, first_seed: str) -> None:
    warnings.simplefilter("ignore")  # NumPy warns about some damaged headers
    outcomes: Counter[str] = Counter()
    seed, end, slowest = int(first_seed), time.monotonic() + float(seconds), 0.0
    with TemporaryDirectory() as folder:
        while time.monotonic() < end:
            for check in CHECKS[kind]:
                started = time.process_time()
                try:
                    outcomes[f"{check.__name__}: {check(Path(folder), Random(seed))}"] += 1
                except Exception as error:
                    outcomes["failed"] += 1
                    print(f"{check.__name__}, seed {seed}: {error!r}"[:600])
                slowest = max(slowest, time.process_time() - started)
            seed += 1
    print(dict(sorted(outcomes.items())), f"the slowest case took {slowest:.2f} s")
    sys.exit(outcomes["failed"] > 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
