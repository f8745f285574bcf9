from itertools import islice

import pytest

from scripts.fuzz_sources import TRIALS, fuzz


@pytest.mark.parametrize("kind", TRIALS)
def test_damaged_input_is_read_or_refused(tmp_path, kind):
    assert set(islice(fuzz(kind, 0, tmp_path), 500)) == {True, False}
