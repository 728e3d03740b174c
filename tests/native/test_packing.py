import os
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from dlio._native.delta_encoding import DeltaEncoder
from dlio._native.paths import ListedPaths
from dlio._native.sorting import sorted_order
from dlio.formats.packed import DeltaBuffers, DeltaEncodedList
from dlio.units import natural

PIECES = st.sampled_from(["0", "00", "1", "9", "10", "/", "a", "-", "z", "é", "٣", "\udcff", "😀", "shard_", "x" * 150])
PATHS = st.lists(st.lists(PIECES, max_size=8).map("".join), max_size=40)


@given(PATHS)
def test_paths_come_back_and_sort_as_python_sorts_them(names):
    paths = ListedPaths(names)
    assert list(paths) == names
    assert list(paths.chosen(sorted_order(paths, naturally=False))) == sorted(names)
    assert list(paths.chosen(sorted_order(paths, naturally=True))) == sorted(names, key=natural)
    by_name = sorted(names, key=lambda name: natural(os.path.basename(name)))
    assert list(paths.chosen(sorted_order(paths, naturally=True, by_name=True))) == by_name


def test_long_paths_take_only_what_they_do_not_share():
    paths = ListedPaths(f"/{'folder' * 100}/{number}-{'name' * 50}-{number}.npy" for number in range(5000))
    assert paths.data.nbytes < 40 * len(paths)


class Pair(NamedTuple):
    one: Any
    other: Any


@dataclass
class Box:
    content: Any


LEAVES = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(allow_nan=False).map(lambda number: number + 0.0),
    st.text(max_size=3),
    st.binary(max_size=3),
    st.sampled_from([np.dtype(">f4"), np.dtype([("a", "u1"), ("b", "f8", 3)])]),
    arrays(st.sampled_from(["i8", "u2", "u1", "f4"]), array_shapes(min_side=0, max_side=3), elements=st.integers(0, 9)),
)
VALUES = st.recursive(LEAVES, lambda x: st.builds(Pair, x, x) | st.builds(Box, x) | st.tuples(x), max_leaves=4)


def pack(values):
    packer = DeltaEncoder()
    for value in values:
        packer.add(value, None)
    return DeltaEncodedList(DeltaBuffers.of(packer))


@given(st.lists(VALUES | st.builds(Pair, LEAVES, LEAVES), max_size=20))
def test_packed_values_come_back(values):
    assert repr(list(pack(values))) == repr(values)


def test_a_column_gives_numbers_and_the_places_of_arrays():
    packed = pack(
        [Box(Pair(-5, np.array([1, 2]))), Box(None), Box(Pair(7, np.array([1, 2]))), Box(Pair(-5, np.array([3])))]
    )
    assert packed.column("content.one", 99).tolist() == [-5, 99, 7, -5]
    places = packed.column("content.other", -1)
    assert places[1] == -1
    assert packed.words[places[[0, 2, 3]]].tolist() == [1, 1, 3]
