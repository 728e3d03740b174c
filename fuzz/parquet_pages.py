"""Fuzzes the kernels that decode Parquet's pages and turn columns into rows. docs/development.md has the command."""

import itertools
import sys
from collections.abc import Callable
from contextlib import suppress
from types import SimpleNamespace

import atheris
import numpy as np
from kernel_inputs import exact

from dlio._native import covering, group_spans, order, parquet, row_views, rows
from dlio._native.columns import LENGTH, Bytes
from dlio.errors import CorruptDataError

# The physical type, and the bytes of a value as stored and as delivered
TYPES = ((0, 1, 1), (1, 4, 1), (1, 4, 2), (1, 4, 4), (2, 8, 8), (6, 1, 1), (7, 3, 3), (7, 16, 16))
STRINGS = 6
CODECS = (0, 1, 2, 7)  # none, Snappy, one that a library decodes, and LZ4
MOST_CLAIMED_BYTES = 1 << 20


def take(size: int) -> Bytes:
    return exact(bytes(size))


def leaf(option: int) -> list[int]:
    kind, stored, delivered = TYPES[option & 7]
    repetition = option >> 3 & 1
    definition = repetition + (option >> 4 & 3)
    slot_definition = definition if kind == STRINGS else min(definition, repetition * (1 + (option >> 6 & 1)))
    varies = (repetition or kind == STRINGS) and option >> 7
    row_bytes = -1 if varies else delivered * (1 + repetition)
    return [kind, stored, delivered, row_bytes, repetition, definition, slot_definition, 0]


def pages(data: bytes) -> None:
    """One or two columns, each of which has all the bytes after the first six."""
    first, second, codec, count, values, size = data[:6]
    leaves = np.array([leaf(first), leaf(second)][: 1 + (codec >> 7)])
    body = data[6:]
    kind = CODECS[codec & 3]
    chunks = np.array([[[number * len(body), len(body), kind, values, 0] for number in range(len(leaves))]])
    found = parquet.Pages(exact(body * len(leaves)), leaves, chunks, np.array([0, count]))
    if found.understood and found.claimed_bytes < MOST_CLAIMED_BYTES:
        size = size if leaves[:, 3].min() < 0 else count * int(leaves[:, 3].sum())
        use(found.rows(size, 1, take, lambda *_: True, verify=bool(codec & 64), take_later=take), first)


def columns(data: bytes) -> None:
    count = data[0] % 8
    bounds = np.frombuffer(data[3 : count + 4], np.int8).astype(np.int64)
    both = [(exact(data), bounds), (exact(data), data[0] // 8)]
    use(rows.interleaved(count, both[: 1 + data[1] % 2], data[2], 1, take), data[-1])


def chunks(data: bytes) -> None:
    offsets, sizes = np.frombuffer(data[: len(data) & -4], np.uint8).astype(np.int64).reshape(2, 2, -1)
    requests = covering.covering(0, 0, offsets, sizes, data[-1])
    assert (covering.places_of(requests, offsets, sizes) + sizes).max() <= requests[:, LENGTH].sum()
    narrow = [figures.astype(np.uint8) for figures in (offsets, sizes, sizes, sizes)]
    assert len(covering.chunk_table(requests, 0, 2, *narrow)) == 40 * sizes.size


def spans(data: bytes) -> None:
    """A file of some groups, and a run that may reach beyond it."""
    first_rows = np.cumsum([0, *data[4:]])
    file = SimpleNamespace(first_rows=first_rows, bounds=first_rows, known_damage={})
    index = SimpleNamespace(groups_of=lambda _: file, first_ids=lambda numbers: numbers)

    def decode(_file: object, groups: range, keep: Callable[[list[rows.Rows | None]], None]) -> None:
        count = int(first_rows[groups.stop] - first_rows[groups.start])
        keep([rows.interleaved(count, [(take(count), 1)], count, 1, take)])

    planner = group_spans.SpanPlanner(index, decode, None, itertools.count(), jobs_a_window=data[0] % 4, lazy=False)
    interleaver = order.Interleaver([np.array([[0, data[1], data[1] + data[2] + 1]])], 1)
    try:
        samples, _, _ = planner.plan(*interleaver.take_runs(data[3])[:2]).finish()
    except ValueError:
        assert data[1] + min(data[2] + 1, data[3]) > first_rows[-1]
    else:
        assert len(samples) == min(data[2] + 1, data[3])


def use(found: rows.Rows | None, cut: int) -> None:
    if found is None:
        return
    if not isinstance(found.data, np.ndarray):
        assert len(found.data[:]) == found.size
        return
    out = take(found.size)
    assert rows.copy_ranges([(found, 0, 1)], np.array([[0, found.size, 0]]), out)
    rows.copy_ranges([(found, 0, 1)], np.array([[cut, found.size, cut % 3]]), out[cut:].copy())
    samples = row_views.ViewTable([[0, 0, found.count]], [(0, 0, found.count, 0, 1)], [[(found, 0, 0, 0, 1)]])[:]
    assert all(0 <= at <= len(found.data) - length for _, at, length, *_ in samples.tolist())


def one_input(data: bytes) -> None:
    if len(data) > 7:
        with suppress(CorruptDataError):
            {0: columns, 1: chunks, 2: spans}.get(data[0] % 16, pages)(data[1:])


if __name__ == "__main__":
    atheris.Setup(sys.argv, one_input)
    atheris.Fuzz()
