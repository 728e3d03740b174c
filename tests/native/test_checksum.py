import zlib
from itertools import pairwise

import google_crc32c
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dlio._native import checksum

DATA = np.random.default_rng(0).bytes(70_000)


@pytest.mark.parametrize("level", range(checksum.BEST_LEVEL + 1))
def test_every_level_matches_other_libraries_at_every_length_and_alignment(level):
    for length in [*range(4700), 65_537]:
        data = memoryview(DATA)[length % 17 :][:length]
        before = length * 2_654_435_761 % 2**32
        assert checksum.crc32c(data, before, level) == google_crc32c.extend(before, bytes(data))
        assert checksum.crc32(data, before, level) == zlib.crc32(data, before)


def test_a_level_that_the_cpu_lacks_is_refused():
    with pytest.raises(ValueError, match="levels"):
        checksum.crc32c(b"", 0, checksum.BEST_LEVEL + 1)


@given(st.lists(st.integers(0, len(DATA)), max_size=6))
def test_the_terms_of_any_parts_combine_to_the_whole(cuts):
    edges = [0, *sorted(cuts), len(DATA)]
    combined = 0
    for start, end in pairwise(edges):
        combined ^= checksum.crc32_term(zlib.crc32(DATA[start:end]), len(DATA) - end)
    assert combined == zlib.crc32(DATA)


@pytest.mark.parametrize("count", [0, 1, 255, 256, 70_000, 2**24 + 3])
def test_zeros(count):
    assert checksum.crc32_of_zeros(7, count) == zlib.crc32(bytes(count), 7)
