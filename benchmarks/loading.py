"""The loader beside plain `webdataset`, the trainer's wait for data, and its cost of saving. It prints JSON.

The S3 row needs the extra `dev`. It reads from moto's server, which it starts on loopback.
"""

import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import islice
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import fsspec
import numpy as np
import webdataset

from benchmarks import synthetic
from benchmarks.harness import trainer_for
from monge_dist.data.shard_reader import ShardSet
from monge_dist.data.stream import BatchShare, BlockStream
from monge_dist.training.tally import Tally

WIDTH, CONTEXT, BATCH = 768, 77, 225
ROWS, PLAIN_ROWS = 50_000, 20 * BATCH
RANKS = (1, 8, 64, 256)
LINKED_SHARDS = 1432  # of 90 blocks each: 33 M captions


def our_rows_per_second(shards: Path) -> float:
    """Mixed, checked against their checksums and cut into batches, over four epochs after four to warm up."""
    batches = 4 * ROWS // BATCH
    with _caption_stream(shards, BatchShare(BATCH)) as stream:
        _seconds_to_draw(stream, batches)
        return batches * BATCH / _seconds_to_draw(stream, batches)


def _caption_stream(shards: Path, share: BatchShare) -> closing[BlockStream]:
    return closing(BlockStream(ShardSet(str(shards)).part("text"), share, [0], 64, lambda rows: rows))


def _seconds_to_draw(stream: BlockStream, batches: int) -> float:
    started = time.perf_counter()
    for _ in range(batches):
        stream.draw()
    return time.perf_counter() - started


def loader_rows_per_second(scratch: Path) -> dict[str, float]:
    """Of one rank among 1, 8, 64 and 256, on one core, with 225 rows for each rank.

    Every shard of the set is a link to one file of 500 MB, so each rank reads the same bytes from the page cache. The
    sizes take turns, so that a slow spell of the machine hits them alike, and each figure is the median of its turns.
    """
    synthetic.write_linked_shards(shards := scratch / "linked", LINKED_SHARDS, WIDTH, parts=["text"])
    turns: dict[int, list[float]] = {ranks: [] for ranks in RANKS}
    with on_cores(1), ExitStack() as stack:
        shares = (BatchShare(BATCH * ranks, ranks // 2, ranks) for ranks in RANKS)
        streams = [stack.enter_context(_caption_stream(shards, share)) for share in shares]
        # Rows come a window at a time, so the clock starts and stops where the lone rank has just got one.
        arrivals = (window.positions[0] // BATCH + 1 for window in streams[0].order.windows(0, range(BATCH)))
        drawn = 0
        for _ in range(31):
            _, start, _, _, end = islice(arrivals, 5)  # the first two use up what was read ahead between turns
            for stream in streams:
                _seconds_to_draw(stream, start - drawn)
                turns[stream.share.ranks].append((end - start) * BATCH / _seconds_to_draw(stream, end - start))
            drawn = end
    return {str(ranks): round(median(speeds)) for ranks, speeds in turns.items()}


def write_plain_tar(tar: Path) -> None:
    rows = synthetic.captions(PLAIN_ROWS, WIDTH, np.random.default_rng(0))
    with webdataset.TarWriter(str(tar)) as writer:
        for number, tokens in enumerate(np.split(rows["tokens"].values, rows["tokens"].starts[1:])):
            padded = np.pad(tokens, ((0, CONTEXT - len(tokens)), (0, 0)))
            writer.write(
                {"__key__": str(number), "text.npy": rows["text"][number], "tokens.npy": padded, "cls": len(tokens)}
            )


def plain_rows_per_second(tar: Path) -> float:
    """Also over four epochs after four to warm up."""
    samples = webdataset.WebDataset([str(tar)] * 4, shardshuffle=False).shuffle(1000).decode()
    batches = samples.to_tuple("text.npy", "tokens.npy", "cls").batched(BATCH)
    for _ in range(2):
        started = time.perf_counter()
        count = sum(len(batch[0]) for batch in batches)
    return count / (time.perf_counter() - started)


def beside_webdataset(scratch: Path) -> dict[str, float]:
    """Medians of three turns."""
    synthetic.write_synthetic_shards(shards := scratch / "large", ROWS, WIDTH)
    write_plain_tar(tar := scratch / "plain.tar")
    turns = []
    for _ in range(3):
        with on_cores(1):
            speeds = [plain_rows_per_second(tar), our_rows_per_second(shards)]
        with on_cores(2):
            turns.append([*speeds, our_rows_per_second(shards)])
    plain, ours, on_two = np.median(turns, axis=0).tolist()
    return {
        "rows_per_second": round(ours),
        "rows_per_second_on_two_cores": round(on_two),
        "webdataset_rows_per_second": round(plain),
        "vs_webdataset": round(ours / plain, 1),
    }


@contextmanager
def on_cores(count: int) -> Iterator[None]:
    """Holds for this thread and those that it starts meanwhile."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(cores)[:count])
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


@contextmanager
def on_s3(shards: Path) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    keys = dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "dummy")
    os.environ.update(keys, AWS_ENDPOINT_URL=f"http://127.0.0.1:{port}", AWS_EC2_METADATA_DISABLED="true")
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            time.sleep(4)
            fsspec.filesystem("s3").mkdir("bucket")
            fsspec.filesystem("s3").put(f"{shards}/", "bucket/shards", recursive=True)
            yield "s3://bucket/shards"
        finally:
            server.kill()


def training_shares(shards: object) -> dict[str, float]:
    """Of the `products` recipe, over several windows of blocks after the first."""
    with trainer_for("products", [f"data.shards={shards}", "data.mix_blocks=32", "engine.kind=single"]) as trainer:
        trainer.run_round()
        trainer.tally, started, rounds = Tally(), time.perf_counter(), 30
        for _ in range(rounds):
            trainer.run_round()
        seconds = time.perf_counter() - started
        waited = trainer.tally.waited / seconds

        started = time.perf_counter()
        trainer._save(trainer.checkpoints, trainer._validate(offer=False))
        trainer.checkpoints.finish_saving()
        saving = (time.perf_counter() - started) / (seconds / rounds * trainer.recipe.checkpoint.every)
    return {"data_wait_share": round(waited, 4), "saving_share": round(saving, 4)}


def main() -> None:
    with TemporaryDirectory() as scratch:
        result: dict[str, object] = {**beside_webdataset(Path(scratch))}
        # moto reads a whole object for every range of it, so its shards are small.
        synthetic.write_synthetic_shards(small := Path(scratch, "small"), 20_000, 512, shard_bytes=2**22)
        result["local"] = training_shares(small)
        with on_s3(small) as url:
            result["s3"] = training_shares(url)
    print(json.dumps(result))


if __name__ == "__main__":
    main()
