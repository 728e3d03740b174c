"""A sequence of similar values, such as the layouts of millions of files, in a few bytes for each."""

from collections.abc import Callable, Collection, Iterator
from copy import copy
from operator import attrgetter
from typing import Any, Generic, NamedTuple, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from dlio._native.columns import Bytes, Ints
from dlio._native.delta_encoding import DeltaDecoder, DeltaEncoder
from dlio.cluster import Cluster
from dlio.cluster.shared_arrays import computed, joined

T = TypeVar("T")

_FEWEST_SHARED = 1024  # of fewer values, each rank works out its own columns


class DeltaBuffers(NamedTuple):
    """What a `DeltaEncoder` has made."""

    data: Bytes
    skeletons: list[tuple[Any, int]]
    kinds: NDArray[np.int32]
    starts: Ints

    @classmethod
    def of(cls, packer: DeltaEncoder) -> "DeltaBuffers":
        kinds = np.frombuffer(packer.kinds, np.int32)
        return cls(packer.finish(), packer.skeletons, kinds, np.frombuffer(packer.starts, np.int64))


def merged(cluster: Cluster, mine: DeltaBuffers, places: Ints) -> DeltaBuffers:
    """Return all ranks' values, with one copy on each host. `places` says where each of this rank's belongs."""
    skeletons: list[tuple[Any, int]] = []
    before = 0
    for rank, (size, theirs) in enumerate(cluster.gather((len(mine.data), mine.skeletons))):
        if rank == cluster.rank and rank:
            mine = mine._replace(kinds=mine.kinds + np.int32(len(skeletons)), starts=mine.starts + before)
        skeletons += [(skeleton, before + start) for skeleton, start in theirs]
        before += size
    all_places = joined(cluster, places)

    def in_place(values: NDArray[Any]) -> NDArray[Any]:
        everyones = joined(cluster, values)

        def arrange() -> NDArray[Any]:
            arranged = np.empty_like(everyones)
            arranged[all_places] = everyones
            return arranged

        return computed(cluster, arrange)

    return DeltaBuffers(joined(cluster, mine.data), skeletons, in_place(mine.kinds), in_place(mine.starts))


class DeltaEncodedList(Generic[T]):
    """A value is made each time that it is asked for. It must not be changed.

    Every rank of `cluster` makes the same calls to `column` and `derived`.
    """

    def __init__(self, parts: DeltaBuffers, cluster: Cluster | None = None) -> None:
        self.parts = parts
        self.words: Ints = parts.data.view(np.int64)  # the values' arrays of int64 lie in this
        self._records = DeltaDecoder(*parts)
        # The values of a kind agree in their traits, Nones, booleans, simple types and lengths of tuples.
        self.kinds: list[T] = self._records.firsts
        self._get: Callable[[int], T] = self._records.__getitem__
        self._as_stored: Collection[str] | None = None  # after `mapped`, the attributes that it left alone
        self._cluster = cluster if len(self) >= _FEWEST_SHARED else None

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, number: int) -> T:
        return self._get(number)

    def __iter__(self) -> Iterator[T]:
        return map(self._get, range(len(self)))

    def mapped(self, change: Callable[[T], T], unchanged: Collection[str]) -> Self:
        """Return the values as `change` makes them. It leaves the attributes `unchanged` as they are."""
        view = copy(self)
        view.kinds = list(map(change, self.kinds))
        ready = dict(zip(map(id, self.kinds), view.kinds, strict=True))

        def get(number: int) -> T:
            value = self._get(number)
            return ready.get(id(value)) or change(value)

        view._get = get
        view._as_stored = [name for name in unchanged if self._as_stored is None or name in self._as_stored]
        return view

    def derived(self, make: Callable[[], NDArray[Any]]) -> NDArray[Any]:
        """Return the flat array that `make` gives, with one copy on each host."""
        return computed(self._cluster, make) if self._cluster else make()

    def column(self, value: str | Callable[[T], int], missing: int = 0) -> Ints:
        """Return a number for each value, or one alone if all have the same.

        A name such as `a.b` is quicker than a function. It gives `missing` for a None, and for an array its place
        in `words`.
        """

        def make() -> Ints:
            if isinstance(value, str) and (self._as_stored is None or value in self._as_stored):
                numbers = self._records.column(value, missing)
            else:
                get = attrgetter(value) if isinstance(value, str) else value
                numbers = np.fromiter(map(get, self), np.int64, len(self))
            return numbers[:1].copy() if numbers.min() == numbers.max() else numbers

        return self.derived(make)
