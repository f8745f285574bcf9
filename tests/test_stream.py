import tarfile
import tracemalloc
import weakref
from contextlib import closing

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from monge_dist.config.specs import StreamedDataSpec
from monge_dist.core.damage import DamagedShard
from monge_dist.core.noise import PositionNoise
from monge_dist.core.ragged import Ragged, concatenate, rechunk, row_count
from monge_dist.data.order import SampleOrder
from monge_dist.data.recycling import Recycler
from monge_dist.data.shard_reader import ShardSet
from monge_dist.data.shard_writer import writing_shard_set
from monge_dist.data.storage import Location
from monge_dist.data.stream import BatchShare, Blocks, BlockStream


class Numbers(Blocks):
    """Blocks whose rows hold their own numbers."""

    def __init__(self, sizes):
        self.block_sizes, self.reads = np.array(sizes), []

    def read_block(self, block):
        self.reads.append(block)
        return {"id": self.block_sizes[:block].sum() + np.arange(self.block_sizes[block])}


def draw(blocks, share, count, seed=0, mix=4, start=0, field="id"):
    with closing(BlockStream(blocks, share, (seed,), mix, lambda rows: rows[field])) as stream:
        stream.load_state_dict(stream.state_dict() | {"consumed": start * share.batch})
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
    draw(blocks, BatchShare(256, rank=1, ranks=4), count=20 * 16, mix=64, start=1000)
    assert len(blocks.reads) <= (21 + 3) * (64 // 4 + 2)  # the windows that it drew on, and three read ahead


def test_planning_and_reading_do_not_grow_with_the_ranks():
    def cost(ranks):
        order = SampleOrder(np.full(4000, 256), 225 * ranks, 64, [0])
        windows = order.windows(0, BatchShare(225 * ranks, ranks // 2, ranks).columns)
        next(windows)
        tracemalloc.start()
        window = next(windows)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert len(window.blocks) < len(window.positions) / 256 + 2  # one more at either edge
        return peak

    assert cost(256) < 2 * cost(8)


def test_one_of_many_ranks_does_not_come_to_hold_the_whole_set():
    class Watched(Numbers):
        def read_block(self, block):
            rows = super().read_block(block)
            given.append(weakref.ref(rows["id"]))
            return rows

    given, share = [], BatchShare(32 * 64, rank=5, ranks=64)
    with closing(BlockStream(Watched([64] * 100), share, [0], 4, lambda rows: rows)) as stream:
        stream.draw(100)
        assert len(given) > 50
        assert sum(block() is not None for block in given) < 10


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_state_of_the_first_order_resumes_from_the_start_of_its_window(ranks):
    # Version 0.2.0 gave this state after 36 batches. It had blocks 0, 5, 6 and 9 at the positions 245 to 308.
    state, blocks, ids = {"consumed": 288}, Numbers([16] * 11 + [5]), []
    for rank in range(ranks):
        with closing(BlockStream(blocks, BatchShare(8, rank, ranks), [0], 4, lambda rows: rows["id"])) as stream:
            assert "start of its window, 48 rows back" in stream.load_state_dict(state)
            assert stream.load_state_dict(stream.state_dict()) is None
            ids.append([stream.draw()[0] for _ in range(9)])
            assert stream.load_state_dict({"consumed": 64}) is None  # where a window began
            assert stream.state_dict()["consumed"] == 64
    window = np.hstack(ids).ravel()[245 - 240 : 309 - 240]
    assert sorted(window) == [16 * block + row for block in (0, 5, 6, 9) for row in range(16)]


@pytest.fixture
def captions(tmp_path):
    """Every value tells its row. Some blocks are fp16 and some fp32."""
    with writing_shard_set(Location.of(tmp_path), None, block_rows=16, shard_bytes=30_000) as writer:
        for ids, dtype in ((np.arange(320), np.float16), (np.arange(320, 650), np.float32)):
            tokens = Ragged(np.repeat(ids, 1 + ids % 7)[:, None].repeat(3, 1).astype(dtype), 1 + ids % 7)
            writer.add("text", {"text": ids[:, None].astype(dtype), "tokens": tokens, "key": ids.astype(object)})
    return tmp_path


def caption_ids(part, share, count):
    """All batches are held until the last is drawn, so none may have been written over."""
    with closing(BlockStream(part, share, [0], 4, lambda rows: rows)) as stream:
        rows = concatenate([stream.draw()[0] for _ in range(count)])
    ids = rows["key"].astype(int)
    assert (rows["text"][:, 0] == ids).all()
    assert (rows["tokens"].lengths == 1 + ids % 7).all()
    assert (rows["tokens"].values == np.repeat(ids, 1 + ids % 7)[:, None]).all()
    return ids.reshape(count, -1)


@pytest.mark.parametrize("share", [BatchShare(20), BatchShare(21, rank=1, ranks=3), BatchShare(80, rank=2, ranks=9)])
def test_stored_captions_come_whole_and_stay_valid(captions, share):
    part = ShardSet(str(captions)).part("text")
    assert (caption_ids(part, share, 100) == draw(Numbers(part.block_sizes), share, 100)).all()


def test_corrupt_tokens_are_named_or_other_rows_stand_in_for_their_block_alone(captions):
    part = ShardSet(str(captions)).part("text")
    expected, shard = draw(Numbers(part.block_sizes), BatchShare(20), 40), captions / part.shards[0].name
    with tarfile.open(shard) as tar:
        member = next(member for member in tar if member.name.endswith(".tokens.npy"))
    content = bytearray(shard.read_bytes())
    content[member.offset_data + member.size - 1] ^= 1
    shard.write_bytes(content)
    with pytest.raises(DamagedShard, match=shard.name):
        caption_ids(part, BatchShare(20), 40)
    found = caption_ids(ShardSet(str(captions), StreamedDataSpec(skip_budget=1)).part("text"), BatchShare(20), 40)
    assert ((found != expected) == (expected < 16)).all()


def test_memory_is_used_again_only_when_every_view_of_it_is_gone():
    recycler = Recycler()
    first = recycler.empty((100, 4), np.float16)
    address, view = first.ctypes.data, torch.from_numpy(first[10:][::2])
    del first
    second = recycler.empty((100, 4), np.float16)
    assert second.ctypes.data != address
    del view
    assert recycler.empty((110, 4), np.float16).ctypes.data == address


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
    values = noise(torch.from_numpy(noise.offsets(np.arange(50_000))))
    assert torch.equal(noise(torch.from_numpy(noise.offsets(np.array([49_999, 3])))), values[[49_999, 3]])
    neighbours = torch.cat([values[1:], values[:-1]], dim=1)
    torch.testing.assert_close(neighbours.T.cov(), torch.eye(16), atol=0.03, rtol=0)


@given(st.lists(st.lists(st.integers(1, 5), max_size=9), min_size=1, max_size=6).filter(any), st.integers(1, 7))
def test_rechunking_keeps_ragged_rows_whole(chunks, size):
    parts = [{"tokens": Ragged(np.repeat(np.array(c, int), c), np.array(c, int))} for c in chunks]
    found = list(rechunk(parts, size))
    assert {row_count(rows) for rows in found[:-1]} <= {size}
    assert concatenate(found)["tokens"].values.tolist() == concatenate(parts)["tokens"].values.tolist()
