"""A delta-encoded list, which holds similar values, such as the layouts of millions of files, in a few bytes each."""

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

_MIN_SHARED_VALUES = 1024  # for a shorter list, sharing columns between ranks costs more than computing them


class DeltaBuffers(NamedTuple):
    """The output of a `DeltaEncoder`, in a form that can be cached or sent to other ranks."""

    data: Bytes
    skeletons: list[tuple[Any, int]]
    kinds: NDArray[np.int32]
    starts: Ints

    @classmethod
    def of(cls, encoder: DeltaEncoder) -> "DeltaBuffers":
        kinds = np.frombuffer(encoder.kinds, np.int32)
        return cls(encoder.finish(), encoder.skeletons, kinds, np.frombuffer(encoder.starts, np.int64))


def merged(cluster: Cluster, local: DeltaBuffers, places: Ints) -> DeltaBuffers:
    """Merge the values of all ranks, with one copy on each host. `places` gives each local value's final position."""
    skeletons: list[tuple[Any, int]] = []
    before = 0
    for rank, (size, their_skeletons) in enumerate(cluster.gather((len(local.data), local.skeletons))):
        if rank == cluster.rank and rank:
            local = local._replace(kinds=local.kinds + np.int32(len(skeletons)), starts=local.starts + before)
        skeletons += [(skeleton, before + start) for skeleton, start in their_skeletons]
        before += size
    all_places = joined(cluster, places)

    def in_place(values: NDArray[Any]) -> NDArray[Any]:
        gathered = joined(cluster, values)

        def arrange() -> NDArray[Any]:
            arranged = np.empty_like(gathered)
            arranged[all_places] = gathered
            return arranged

        return computed(cluster, arrange)

    return DeltaBuffers(joined(cluster, local.data), skeletons, in_place(local.kinds), in_place(local.starts))


class DeltaEncodedList(Generic[T]):
    """A read-only list that decodes a value each time it is asked for. Callers must not modify the values.

    `column` and `derived` are collective: every rank of `cluster` must make the same calls.
    """

    def __init__(self, parts: DeltaBuffers, cluster: Cluster | None = None) -> None:
        self.parts = parts
        self.words: Ints = parts.data.view(np.int64)  # the int64 arrays inside the values are slices of this
        self._records = DeltaDecoder(*parts)
        # One example of each kind of value. Values of one kind agree in their traits, in which attributes are None, in
        # booleans, in simple types and in the lengths of tuples.
        self.kinds: list[T] = self._records.firsts
        self._get: Callable[[int], T] = self._records.__getitem__
        # In a `mapped` view, the attributes that the mapping leaves alone.
        self._as_stored: Collection[str] | None = None
        self._cluster = cluster if len(self) >= _MIN_SHARED_VALUES else None

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, number: int) -> T:
        return self._get(number)

    def __iter__(self) -> Iterator[T]:
        return map(self._get, range(len(self)))

    def mapped(self, change: Callable[[T], T], unchanged: Collection[str]) -> Self:
        """Return a view that applies `change` to each value. `change` must leave the attributes `unchanged` alone."""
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
        """Return one number for each value, or a single number if all are equal.

        `value` is a function or, which is faster, an attribute's name such as `a.b`. By name, None gives `missing` and
        an array gives its position in `words`.
        """

        def make() -> Ints:
            if isinstance(value, str) and (self._as_stored is None or value in self._as_stored):
                numbers = self._records.column(value, missing)
            else:
                get = attrgetter(value) if isinstance(value, str) else value
                numbers = np.fromiter(map(get, self), np.int64, len(self))
            return numbers[:1].copy() if numbers.min() == numbers.max() else numbers

        return self.derived(make)
