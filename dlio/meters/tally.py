"""A rank's running totals, which any thread may read while the work goes on. Every live figure comes from them."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from dlio._native.columns import Ints
from dlio._native.histogram import CELLS, Histogram
from dlio._native.meter import Meter
from dlio.meters.writes import WriteStats


class Counts(NamedTuple):
    """The plain counts of some work."""

    samples: int = 0
    requests: int = 0  # that a KV cache has served
    finished_bytes: int = 0  # of whole checkpoints, restores and loads, each counted as it ends
    bytes_read: int = 0
    bytes_written: int = 0
    opens: int = 0
    metadata_calls: int = 0
    clock_ns: int = 0  # the time that the result takes its rates over
    compute_ns: int = 0


_COUNTS = len(Counts._fields)
_READS = slice(_COUNTS, _COUNTS + CELLS)
_WRITES = slice(_READS.stop, _READS.stop + CELLS)
_FIRST_TOKENS = slice(_WRITES.stop, _WRITES.stop + CELLS)
WIDTH = _FIRST_TOKENS.stop


class Totals:
    """Counts and histograms in one array. An interval is then a difference, and MPI can sum the ranks."""

    def __init__(self, values: Ints | None = None) -> None:
        self.values = np.zeros(WIDTH, np.int64) if values is None else values

    @classmethod
    def of(
        cls,
        meters: Iterable[Meter] = (),
        writes: WriteStats | None = None,
        *,
        samples: int = 0,
        requests: int = 0,
        finished_bytes: int = 0,
        metadata_calls: int = 0,
        clock_seconds: float = 0,
        compute_seconds: float = 0,
        first_token: Histogram | None = None,
    ) -> "Totals":
        """Return what the `meters` of a reading engine and the stats of a writing one hold now, with a phase's own."""
        totals = cls()
        meters = list(meters)
        for meter in meters:
            meter.reads.add_to(totals.values[_READS])
        if writes:
            writes.requests.add_to(totals.values[_WRITES])
        if first_token:
            first_token.add_to(totals.values[_FIRST_TOKENS])
        totals.values[:_COUNTS] = Counts(
            samples=samples,
            requests=requests,
            finished_bytes=finished_bytes,
            bytes_read=sum(meter.bytes_read for meter in meters),
            bytes_written=writes.bytes_written if writes else 0,
            opens=sum(meter.opens.count for meter in meters) + (writes.opens if writes else 0),
            metadata_calls=metadata_calls,
            clock_ns=round(clock_seconds * 1e9),
            compute_ns=round(compute_seconds * 1e9),
        )
        return totals

    def __add__(self, other: "Totals") -> "Totals":
        return Totals(self.values + other.values)

    def __sub__(self, other: "Totals") -> "Totals":
        return Totals(self.values - other.values)

    @property
    def counts(self) -> Counts:
        return Counts(*self.values[:_COUNTS].tolist())

    @property
    def reads(self) -> Histogram:
        """The times of the read requests."""
        return Histogram.of_cells(self.values[_READS])

    @property
    def writes(self) -> Histogram:
        """The times of the write requests."""
        return Histogram.of_cells(self.values[_WRITES])

    @property
    def first_tokens(self) -> Histogram:
        """The times to the first token."""
        return Histogram.of_cells(self.values[_FIRST_TOKENS])


class RunTotals(NamedTuple):
    """The totals of the work that a run is about, and of what goes on beside it, such as evaluations."""

    main: Totals
    beside: Totals

    @property
    def both(self) -> Totals:
        return self.main + self.beside

    def since(self, earlier: "RunTotals") -> "RunTotals":
        return RunTotals(self.main - earlier.main, self.beside - earlier.beside)


# It returns totals that only ever grow, from any start. Any thread may call it.
Probe = Callable[[], Totals]


class Tally:
    """Adds up the stretches of work that the phases put on it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._settled = {False: Totals(), True: Totals()}  # by whether the work is beside the main one
        self._under_way: list[tuple[Probe, bool]] = []

    def add(self, totals: Totals, *, beside: bool = False) -> None:
        """Count what is known only at the end of a piece of work."""
        with self._lock:
            self._settled[beside] += totals

    @contextmanager
    def counting(self, probe: Probe, *, beside: bool = False) -> Iterator[None]:
        """Count what `probe` gains during the block."""
        with self._lock:
            self._settled[beside] -= probe()
            self._under_way.append((probe, beside))
        try:
            yield
        finally:
            with self._lock:
                self._under_way.remove((probe, beside))
                self._settled[beside] += probe()

    def read(self) -> RunTotals:
        with self._lock:
            totals = dict(self._settled)
            for probe, beside in self._under_way:
                totals[beside] += probe()
        return RunTotals(totals[False], totals[True])
