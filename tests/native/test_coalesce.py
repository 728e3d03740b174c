import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from dlio._native import coalesce
from dlio._native.columns import AT, FILE, LENGTH, OFFSET, table

FILES = np.random.default_rng(0).integers(0, 256, (3, 300), np.uint8)


@given(
    st.lists(st.tuples(st.integers(0, 2), st.integers(0, 25), st.integers(1, 4)), min_size=1, max_size=30),
    st.integers(0, 30),
    st.integers(0, 100),
)
def test_merged_reads_serve_every_range_and_cross_no_wide_gap(ranges, gap, longest):
    wanted = table(len(ranges))
    wanted[:, (FILE, OFFSET, LENGTH)] = np.array(ranges) * (1, 10, 10)
    wanted[:, AT] = np.cumsum(wanted[:, LENGTH]) - wanted[:, LENGTH]
    expected = np.concatenate([FILES[file, offset:][:length] for file, _, length, offset, *_ in wanted])
    needed = np.zeros(FILES.shape, bool)
    for file, _, length, offset, *_ in wanted:
        needed[file, offset : offset + length] = True

    reads = coalesce.merge(wanted, gap, longest)
    moves = coalesce.stage(wanted, reads, 0, len(reads), len(expected))
    arena = np.zeros(len(expected) + FILES.size, np.uint8)
    times_read = np.zeros(FILES.shape, int)
    for file, at, length, offset, *_ in reads:
        arena[at : at + length] = FILES[file, offset : offset + length]
        times_read[file, offset : offset + length] += 1
        assert bytes(gap + 1) not in needed[file, offset : offset + length].tobytes()
    coalesce.move(arena, arena, moves)
    assert arena[: len(expected)].tobytes() == expected.tobytes()
    assert times_read.max() == 1


def test_neighbours_become_one_read_that_needs_no_copy():
    wanted = table(4)
    wanted[:, LENGTH] = 10
    wanted[:, OFFSET] = (20, 0, 30, 10)
    wanted[:, AT] = wanted[:, OFFSET]
    reads = coalesce.merge(wanted, 0, 100)
    assert reads[:, (AT, LENGTH, OFFSET)].tolist() == [[0, 40, 0]]
    assert len(coalesce.stage(wanted, reads, 0, 1, 40)) == 0
