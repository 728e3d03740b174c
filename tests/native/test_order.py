from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dlio._native.order import Interleaver, permute


@pytest.mark.parametrize("size", [1, 2, 3, 5, 16, 17, 255, 256, 257, 1025, 65_537])
def test_permute_is_a_permutation(size):
    assert sorted(permute(np.arange(size), size, size).tolist()) == list(range(size))


def test_small_permutations_are_about_equally_likely():
    counts = Counter(tuple(permute(np.arange(4), 4, key).tolist()) for key in range(12_000))
    assert len(counts) == 24
    assert 400 < min(counts.values()) <= max(counts.values()) < 600


@pytest.mark.parametrize("size", [4097, 65_537])
def test_order_past_a_power_of_two_shows_no_pattern(size):
    values = permute(np.arange(size), size, 9)
    assert abs(np.corrcoef(np.arange(size), values)[0, 1]) < 0.05
    assert abs(np.corrcoef(values[1:], values[:-1])[0, 1]) < 0.05


def test_a_position_outside_is_refused():
    with pytest.raises(ValueError, match="outside"):
        permute(np.array([5]), 5, 0)


@given(st.lists(st.integers(1, 5), max_size=9), st.integers(1, 4), st.integers(1, 7))
def test_interleaving_matches_a_plain_reference(lengths, width, at_once):
    waiting = [list(range(100 * i, 100 * i + length)) for i, length in enumerate(lengths)]
    tables = [np.array([[i, run[0], run[-1] + 1]]) for i, run in enumerate(waiting)]
    turns = waiting[:width]
    waiting = waiting[width:]
    expected = []
    while turns:
        run = turns.pop(0)
        expected.append(run.pop(0))
        turns += [run] if run else [waiting.pop(0)] if waiting else []
    interleaver = Interleaver(tables, width)
    ids = []
    ended = []
    while len((taken := interleaver.take(at_once))[0]):
        ids += taken[0].tolist()
        ended += taken[1].tolist()
        assert all(100 * file + lengths[file] - 1 in taken[0] for file in taken[1])
    assert ids == expected
    assert sorted(ended) == list(range(len(lengths)))


@given(st.lists(st.integers(1, 40), min_size=1, max_size=9), st.integers(1, 4), st.integers(1, 12))
def test_several_windows_are_those_taken_one_by_one(lengths, width, size):
    runs = [np.array([[i, 100 * i, 100 * i + length] for i, length in enumerate(lengths)])]
    bounds = np.array([*range(0, sum(lengths), size), sum(lengths)])
    ids, places, ended = Interleaver(runs, width).take_windows(bounds)
    one_by_one = Interleaver(runs, width)
    for window, start in enumerate(bounds[:-1]):
        expected, files = one_by_one.take(size)
        read = ids[start : start + size]
        assert read.tolist() == expected[places[start : start + size]].tolist()
        assert sorted(read) == sorted(expected)
        assert (np.diff(read) != 1).sum() == len(set(read // 100)) - 1
        assert ended[ended[:, 0] == window, 1].tolist() == files.tolist()
    with pytest.raises(ValueError, match="too few"):
        Interleaver(runs, width).take_windows(np.array([0, sum(lengths) + 1]))


def test_a_value_alone_goes_where_it_does_among_many():
    """Fewer than eight values take the plain code on any CPU."""
    together = permute(np.arange(1000), 400_000, 7).tolist()
    assert together == [permute(np.array([value]), 400_000, 7).item() for value in range(1000)]
