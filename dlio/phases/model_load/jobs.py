"""Cuts a rank's ranges into jobs, each of which fills one staging buffer."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dlio._native.columns import AT, LENGTH, OFFSET, Ints
from dlio.phases.model_load.slices import numbers_within


class Job(NamedTuple):
    """Some ranges of one file. They lie end to end in the buffer, from its start."""

    ranges: Ints
    size: int
    position: int  # among the rank's weights, which are all of its jobs end to end


def _cut(ranges: Ints, span: int) -> Ints:
    """Cut ranges wherever they cross a multiple of `span` in the file."""
    starts = ranges[:, OFFSET]
    ends = starts + ranges[:, LENGTH]
    counts = (ends - 1) // span - starts // span + 1
    pieces = np.repeat(ranges, counts, axis=0)
    span_starts = (np.repeat(starts // span, counts) + numbers_within(counts)) * span
    pieces[:, OFFSET] = np.maximum(pieces[:, OFFSET], span_starts)
    pieces[:, LENGTH] = np.minimum(np.repeat(ends, counts), span_starts + span) - pieces[:, OFFSET]
    return pieces


def jobs_of(ranges: Ints, span: int, position: int) -> Iterator[Job]:
    """Yield jobs in the order of `ranges`, the first at that `position` of the weights.

    A job lies between two multiples of `span` in the file. So where a rank needs all of that stretch, O_DIRECT reads
    it straight into the buffer, though the tensors in it are not aligned.
    """
    if not len(ranges):
        return
    pieces = _cut(ranges, span)
    for part in np.split(pieces, np.flatnonzero(np.diff(pieces[:, OFFSET] // span)) + 1):
        ends = np.cumsum(part[:, LENGTH])
        part[:, AT] = ends - part[:, LENGTH]
        yield Job(part, int(ends[-1]), position)
        position += int(ends[-1])
