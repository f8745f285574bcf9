from contextlib import closing

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from monge_dist.core.ragged import Ragged, concatenate, rechunk, row_count
from monge_dist.data.noise import PositionNoise
from monge_dist.data.shard_reader import ShardSet
from monge_dist.data.shard_writer import writing_shard_set
from monge_dist.data.storage import Location
from monge_dist.data.stream import BatchShare, BlockStream


class Numbers:
    """Blocks whose rows hold their own numbers."""

    def __init__(self, sizes):
        self.block_sizes, self.reads = np.array(sizes), []

    def read_block(self, block):
        self.reads.append(block)
        return {"id": self.block_sizes[:block].sum() + np.arange(self.block_sizes[block])}


def draw(blocks, share, count, seed=0, mix=4, start=0, field="id"):
    with closing(BlockStream(blocks, share, (seed,), mix, lambda rows: rows[field])) as stream:
        stream.load_state_dict({"consumed": start * share.batch})
        return np.stack([np.concatenate(stream.draw()) for _ in range(count)])


block_sizes = st.lists(st.integers(1, 20), min_size=1, max_size=30)


@given(block_sizes, st.integers(8, 40))
def test_every_epoch_has_every_row_once(sizes, batch):
    rows = sum(sizes)
    ids = draw(Numbers(sizes), BatchShare(batch), 3 * rows // batch + 1).ravel()[: 3 * rows].reshape(3, rows)
    assert (np.sort(ids) == np.arange(rows)).all()
    assert rows < 10 or (ids[0] != ids[1]).any()


@given(block_sizes, st.integers(8, 40), st.integers(1, 4), st.integers(1, 2), st.integers(0, 11))
def test_order_depends_neither_on_the_ranks_nor_on_a_resume(sizes, batch, ranks, pieces, start):
    shares = [BatchShare(batch, rank, ranks, pieces) for rank in range(ranks)]
    together = np.hstack([draw(Numbers(sizes), share, 12 - start, start=start) for share in shares])
    assert (together == draw(Numbers(sizes), BatchShare(batch), 12)[start:]).all()


def test_seeds_give_other_orders():
    first, second = (draw(Numbers([50] * 8), BatchShare(20), 5, seed) for seed in (0, 1))
    assert (first == second).mean() < 0.1


def test_a_rank_reads_its_share_of_the_blocks_and_a_resume_none_from_before():
    blocks = Numbers([64] * 6400)
    draw(blocks, BatchShare(256, rank=1, ranks=4), count=1, mix=64, start=1000)
    assert len(blocks.reads) <= 2 * (64 // 4 + 2)  # this window and the next


def test_batches_from_sorted_shards_have_the_overall_mix(tmp_path):
    shares = np.array([0.5, 0.25, 0.15, 0.1])
    classes = np.repeat(np.arange(4), (shares * 40_000).astype(int))
    with writing_shard_set(Location.of(tmp_path), None, block_rows=64, shard_bytes=50_000) as writer:
        writer.add("image", {"image": classes[:, None].astype(np.float16)})
    part = ShardSet(str(tmp_path)).part("image")
    assert len(part.shards) > 8
    batches = draw(part, BatchShare(256), 320, mix=64, field="image")[..., 0]
    mixes = (batches[..., None] == np.arange(4)).mean(axis=1)
    errors = (mixes - shares) / np.sqrt(shares * (1 - shares) / 256)  # in standard errors of an independent draw
    assert np.sqrt(np.mean(errors**2)) < 1
    assert np.abs(errors).max() < 4


def test_noise_is_gaussian_and_a_function_of_the_position():
    noise = PositionNoise(8, (0,), torch.device("cpu"))
    values = noise(np.arange(50_000))
    assert torch.equal(noise(np.array([49_999, 3])), values[[49_999, 3]])
    neighbours = torch.cat([values[1:], values[:-1]], dim=1)
    torch.testing.assert_close(neighbours.T.cov(), torch.eye(16), atol=0.03, rtol=0)


@given(st.lists(st.lists(st.integers(1, 5), max_size=9), min_size=1, max_size=6).filter(any), st.integers(1, 7))
def test_rechunking_keeps_ragged_rows_whole(chunks, size):
    parts = [{"tokens": Ragged(np.repeat(np.array(c, int), c), np.array(c, int))} for c in chunks]
    found = list(rechunk(parts, size))
    assert {row_count(rows) for rows in found[:-1]} <= {size}
    assert concatenate(found)["tokens"].values.tolist() == concatenate(parts)["tokens"].values.tolist()
