"""The figures by which a job and its imitation are compared. Both get them from this one function."""

import numpy as np

from dlio.study.job_imitation.amounts import Sizes
from dlio.study.job_imitation.models import Figures
from dlio.study.job_imitation.scanning import idle_gaps
from dlio.traces.model import Events
from dlio.traces.repeats import previous_alike


def _sequential_percent(reads: Events) -> float:
    ends = reads.offset + reads.result
    follows = np.zeros(len(reads), np.bool_)
    for previous in (previous_alike(reads.thread, reads.file), previous_alike(reads.file)):
        follows |= (previous >= 0) & (reads.offset == ends[previous])
    return 100 * float(follows.mean())


def _in_flight(reads: Events) -> float | None:
    busy_ns = int((reads.start_ns + reads.duration_ns).max() - reads.start_ns[0] - idle_gaps(reads).sum())
    return int(reads.duration_ns.sum()) / busy_ns if busy_ns > 0 else None


def figures_of(bytes_read: int, opens: int | None, requests: Sizes, reads: Events, au_percent: float | None) -> Figures:
    """`reads` has the first of one rank, or none."""
    reads = reads[reads.result > 0]
    return Figures(
        bytes_read=bytes_read,
        opens=opens,
        requests=int(requests.counts.sum()),
        median_request_bytes=requests.median if bytes_read else None,
        bulk_request_bytes=requests.bulk if bytes_read else None,
        sequential_percent=_sequential_percent(reads) if len(reads) else None,
        requests_in_flight=_in_flight(reads) if len(reads) else None,
        au_percent=au_percent,
    )
