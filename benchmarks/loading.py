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
from contextlib import closing, contextmanager
from pathlib import Path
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


def our_rows_per_second(shards: Path) -> float:
    """Mixed, checked against their checksums and cut into batches, over four epochs."""
    blocks, batches = ShardSet(str(shards)).part("text"), 4 * ROWS // BATCH
    with closing(BlockStream(blocks, BatchShare(BATCH), [0], 64, lambda rows: rows)) as stream:
        started = time.perf_counter()
        for _ in range(batches):
            stream.draw()
        return batches * BATCH / (time.perf_counter() - started)


def plain_rows_per_second(tar: Path) -> float:
    rows = synthetic.captions(PLAIN_ROWS, WIDTH, np.random.default_rng(0))
    with webdataset.TarWriter(str(tar)) as writer:
        for number, tokens in enumerate(np.split(rows["tokens"].values, rows["tokens"].starts[1:])):
            padded = np.pad(tokens, ((0, CONTEXT - len(tokens)), (0, 0)))
            writer.write(
                {"__key__": str(number), "text.npy": rows["text"][number], "tokens.npy": padded, "cls": len(tokens)}
            )
    samples = webdataset.WebDataset([str(tar)] * 4, shardshuffle=False).shuffle(1000).decode()
    started = time.perf_counter()
    count = sum(len(batch[0]) for batch in samples.to_tuple("text.npy", "tokens.npy", "cls").batched(BATCH))
    return count / (time.perf_counter() - started)


@contextmanager
def on_one_core() -> Iterator[None]:
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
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
        trainer._save(trainer.checkpoints, trainer._judge(offer=False))
        trainer.checkpoints.finish_saving()
        saving = (time.perf_counter() - started) / (seconds / rounds * trainer.recipe.checkpoint.every)
    return {"data_wait_share": round(waited, 4), "saving_share": round(saving, 4)}


def main() -> None:
    with TemporaryDirectory() as scratch:
        large, small = Path(scratch, "large"), Path(scratch, "small")
        synthetic.write_synthetic_shards(large, ROWS, WIDTH)
        # moto reads a whole object for every range of it, so its shards are small.
        synthetic.write_synthetic_shards(small, 20_000, 512, shard_bytes=2**22)
        with on_one_core():
            ours, plain = our_rows_per_second(large), plain_rows_per_second(Path(scratch, "plain.tar"))
        result = {
            "rows_per_second": round(ours),
            "webdataset_rows_per_second": round(plain),
            "vs_webdataset": round(ours / plain, 1),
        }
        result["local"] = training_shares(small)
        with on_s3(small) as url:
            result["s3"] = training_shares(url)
    print(json.dumps(result))


if __name__ == "__main__":
    main()
