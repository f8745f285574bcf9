import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.synthetic import caption_lengths
from monge_dist.core.layout import Layout


@given(st.lists(st.integers(1, 300), min_size=1, max_size=60), st.integers(0, 1))
def test_every_sequence_lies_whole_in_one_row_and_apart_from_the_others(lengths, spare):
    layout = Layout.of(np.array(lengths), spare)
    grid = layout.arrays("tokens", np.arange(sum(lengths)))["tokens"].take()
    owned = np.zeros(grid.shape, int)
    for first, length, last in zip(np.cumsum([0, *lengths]), lengths, layout.lasts, strict=False):
        row, end = divmod(last, grid.shape[1])
        own = slice(layout.starts[row, end], end + 1)
        assert grid[row, own].tolist()[: -spare or None] == list(range(first, first + length))
        assert set(layout.starts[row, own]) == {own.start}
        owned[row, own] += 1
    assert owned.max() == 1
    assert (layout.starts == np.arange(grid.shape[1]))[owned == 0].all()


def test_real_batches_have_few_shapes_and_little_padding():
    random = np.random.default_rng(0)
    batches = [caption_lengths(225, random) for _ in range(300)]
    grids = [Layout.of(lengths, spare=1).starts for lengths in batches]
    assert len({grid.shape for grid in grids}) <= 20
    assert sum(grid.size for grid in grids) < 1.06 * (np.array(batches) + 1).sum()
