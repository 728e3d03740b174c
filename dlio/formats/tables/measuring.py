"""Finds the sizes and the shapes of rows whose type leaves them open."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dlio._native.columns import Ints
from dlio.errors import CorruptDataError, damaged
from dlio.formats.base import running_total
from dlio.formats.limits import check_expansion
from dlio.formats.tables.groups import GroupDamage, Groups
from dlio.formats.tables.leaves import Leaf, arrow
from dlio.formats.tables.values import NO_BYTES, Values
from dlio.storage.metered_file import MeteredFile

_WORTH_RELEASING_BYTES = 32 << 20  # of a file. For a smaller one, taking the memory again would cost too much.


class LeafSizes:
    """Collects the sizes of one leaf's rows and lists, group by group."""

    def __init__(self, leaf: Leaf) -> None:
        self._leaf = leaf
        self._lengths: list[Ints] = []
        self._axes: dict[int, set[int]] = {}  # by depth: the lengths of the shortest and the longest list in each group
        self.total_bytes = 0
        self.has_nulls = False

    def add(self, bounds: Ints, lists: tuple[Ints, ...], *, has_nulls: bool) -> None:
        self.has_nulls |= has_nulls
        self._lengths.append(bounds[1:] - bounds[:-1])
        self.total_bytes += int(bounds[-1] - bounds[0])
        for depth, offsets in enumerate(lists):
            lengths = offsets[1:] - offsets[:-1]
            seen = self._axes.setdefault(depth, set())
            if len(lengths) and len(seen) < 2:
                seen.update((int(lengths.min()), int(lengths.max())))

    def lengths(self) -> Ints:
        """Return the bytes of each row."""
        return np.concatenate(self._lengths)

    def leaf(self) -> Leaf:
        """Return the leaf, with the shape of its lists if they are regular."""
        axes = tuple((min(seen) or -1) if len(seen) == 1 else -1 for seen in self._axes.values())
        regular = self._leaf.content == "numbers" and axes and -1 not in axes[1:]
        return self._leaf._replace(found_shape=axes) if regular else self._leaf


Sizes = dict[int, LeafSizes]  # by the number of each leaf of varying length


def no_sizes(leaves: tuple[Leaf, ...]) -> Sizes:
    return {number: LeafSizes(leaf) for number, leaf in enumerate(leaves) if leaf.shape is None}


class Measured(NamedTuple):
    """The selected leaves of a file, and their sizes."""

    groups: Groups
    sizes: Sizes

    def row_bounds(self) -> Ints:
        """Return the bounds of whole rows, if a leaf varies in length."""
        lengths = np.full(self.groups.first_rows[-1], sum(leaf.row_bytes or 0 for leaf in self.groups.leaves))
        for sizes in self.sizes.values():
            lengths += sizes.lengths()
        return running_total(lengths)


def decoded_bytes(groups: Groups, sizes: Sizes) -> int:
    """Return the bytes of the leaves of fixed size, and of the others as far as they are measured."""
    fixed = int(groups.first_rows[-1]) * sum(leaf.row_bytes or 0 for leaf in groups.leaves)
    return fixed + sum(leaf_sizes.total_bytes for leaf_sizes in sizes.values())


def _decoded(source: MeteredFile, groups: Groups, group: int, sizes: Sizes) -> list[Values]:
    requests = groups.requests(0, range(group, group + 1))
    raw = np.concatenate([source.read_at(offset, length) for _, _, length, offset, *_ in requests.tolist()])
    with groups.decoding(group, requests):
        found = groups.values(source.path, group, requests, raw, verify=False)
        for number in sizes:
            bounds = found[number].extent
            if isinstance(bounds, int) or len(bounds) != groups.rows_in(group) + 1:
                raise ValueError(f"{groups.leaves[number].name} has another count of rows")
    return found


def by_decoding(source: MeteredFile, groups: Groups) -> Measured:
    """Measure the leaves of varying length, if there are any, by decoding every group.

    A group that does not decode is noted, so that a run may skip it. Each of its rows is given one value in each leaf.
    """
    sizes = no_sizes(groups.leaves)
    damage = []
    count = len(groups.first_rows) - 1
    check_expansion(source.path, decoded_bytes(groups, sizes), source.size)
    for group in range(count if sizes else 0):
        try:
            found = _decoded(source, groups, group, sizes)
        except CorruptDataError as error:
            damage.append(GroupDamage(group, error.offset, error.reason))
            rows = np.arange(groups.rows_in(group) + 1)
            found = [Values(NO_BYTES, rows * leaf.dtype.itemsize) for leaf in groups.leaves]
        for number, leaf_sizes in sizes.items():
            _, bounds, lists, has_nulls = found[number]
            assert not isinstance(bounds, int)
            leaf_sizes.add(bounds, lists, has_nulls=has_nulls)
        check_expansion(source.path, decoded_bytes(groups, sizes), source.size)
    if sizes and source.size > _WORTH_RELEASING_BYTES:
        found.clear()
        arrow().default_memory_pool().release_unused()  # Only this thread can return what pyarrow kept for it.
    if len(damage) == count:
        raise damaged(source.path, damage[0].offset, damage[0].reason)
    return Measured(replace(groups, damage=tuple(damage)), sizes)
