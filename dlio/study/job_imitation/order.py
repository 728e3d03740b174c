"""The order in which a job read its dataset, and how many times over.

A *run* is requests that each begin about where the one before ended. Incidental small requests are left out here.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dlio._native.columns import Ints
from dlio.study.job_imitation.amounts import Amounts
from dlio.study.job_imitation.scanning import Mask, calls, under_way
from dlio.study.job_imitation.usage import Usage
from dlio.traces.model import Events, JobTrace, Op
from dlio.traces.repeats import previous_alike
from dlio.units import natural

_FEWEST_FILES = 4
_MOST_NAMES = 4000
_IN_ORDER = 0.85
_BACKWARD = 0.15  # of the steps from one run to the next in a file
_BY_CHANCE = 0.25  # Up to this share of scattered samples may follow their neighbours.
_SLACK = 8  # A run may skip or repeat one part in so many of a request, as for a record's header.
_FEWEST_SEEKS = 8  # Among fewer, one or two that go back tell nothing.
_REPEATED = 1.5  # With fewer passes by the offsets, no second pass shows in them.
_FEW_RUNS = 2.5  # in a pass over a file, which is then still read from front to back


@dataclass
class Order:
    passes: float  # how often the mean piece of the dataset was read
    runs: float  # by all ranks
    is_scattered: bool  # whether the runs lie in their files in no order
    run_variation: float = 0  # the standard deviation of a run's bytes, over their mean
    files_are_shuffled: bool | None = None
    files_at_once: int | None = None  # that one rank is reading through
    passes_are_whole: bool = True  # whether no piece is read again before all have been read
    ranks_share_files: bool = True  # within one pass


def _passes_by_offsets(trace: JobTrace, files: Mask, amounts: Amounts, usage: Usage) -> float:
    """Return the requests over the distinct places at which they begin."""
    incidental = amounts.incidental_sizes
    bases = np.cumsum(usage.extent * files) - usage.extent
    places = np.empty(int(amounts.requests.counts.sum()), np.int64)
    count = 0
    for reads in calls(trace, files, Op.READ):
        reads = reads[~np.isin(reads.result, incidental)]
        places[count : count + len(reads)] = bases[reads.file] + reads.offset
        count += len(reads)
    places = places[:count]
    places.sort()
    return count / (1 + np.count_nonzero(places[1:] != places[:-1]))


def _follow(places: Ints, readers: Ints) -> bool:
    """Return whether files were read by their places in some order: roughly by all readers, or else by each."""
    previous = previous_alike(readers)
    ascends = (places > places[previous])[previous >= 0]
    correlation = np.corrcoef(np.argsort(np.argsort(places)), np.arange(len(places)))[0, 1]
    return bool(correlation > _IN_ORDER or (len(ascends) > 2 * _FEWEST_FILES and ascends.mean() > _IN_ORDER))


def _files_are_shuffled(paths: Sequence[str], visited: NDArray[Any], readers: NDArray[Any]) -> bool | None:
    """Compare the second pass over the files with the first, or else the first with the order of their names."""
    previous = previous_alike(visited)
    firsts = np.flatnonzero(previous < 0)
    seconds = np.flatnonzero((previous >= 0) & (previous[previous] < 0))
    seconds = seconds[seconds - previous[seconds] > 1]  # A file may be opened twice for one visit.
    if len(seconds) >= max(_FEWEST_FILES, len(firsts) / 20):
        return not _follow(previous[seconds], readers[seconds])
    if len(firsts) < _FEWEST_FILES:
        return None
    firsts = firsts[:_MOST_NAMES]
    names = [paths[file] for file in visited[firsts]]
    for key in (str, natural):
        places = {name: place for place, name in enumerate(sorted(names, key=key))}
        if _follow(np.array([places[name] for name in names]), readers[firsts]):
            return False
    return True


def _files_at_once(reads: Events, begins_visit: Mask) -> int:
    """A visit is timed by its middle half, because tf.data begins to read files long before their turn."""
    order = np.argsort(reads.file, kind="stable")
    firsts = np.flatnonzero(begins_visit[order])
    lengths = np.diff(firsts, append=len(order)) - 1
    early = reads.start_ns[order[firsts + lengths // 4]]
    late = reads.start_ns[order[firsts + lengths - lengths // 4]]
    margin = (late - early) // 2
    return max(1, round(np.median(under_way(early - margin, late + margin + 1, reads.start_ns))))


def order_of_requests(trace: JobTrace, files: Mask, amounts: Amounts, usage: Usage, sample: Events) -> Order:
    """`sample` has the first calls of the busiest rank."""
    sample = sample[sample.op == Op.READ]
    share_sampled = int(sample.result.sum()) / amounts.bytes_read
    reads = sample[~np.isin(sample.result, amounts.incidental_sizes)]
    if not len(reads):
        return Order(amounts.bytes_read / int(usage.extent[files].sum()), amounts.files, is_scattered=False)
    # A buffered file that seeks back to its start reads that twice, which is no second pass.
    before = previous_alike(reads.thread)
    is_repeat = (before >= 0) & (reads.file[before] == reads.file) & (reads.offset[before] == reads.offset)
    is_repeat &= (reads.offset + reads.result < usage.extent[reads.file]) & (reads.offset == 0)
    passes = _passes_by_offsets(trace, files, amounts, usage) * (1 - float(is_repeat.mean()))
    reads = reads[~is_repeat]

    # Several threads may read one file in turns, and several may each read their own part of it.
    in_thread = previous_alike(reads.thread, reads.file)
    in_file = previous_alike(reads.file)
    ends = reads.offset + reads.result
    slack = amounts.requests.bulk // _SLACK
    follows = np.zeros(len(reads), np.bool_)
    for previous in (in_thread, in_file):
        follows |= (previous >= 0) & (np.abs(reads.offset - ends[previous]) <= slack)
    runs = int(np.count_nonzero(~follows)) / share_sampled
    lowest = np.full(len(trace.files), np.iinfo(np.int64).max)
    np.minimum.at(lowest, reads.file, reads.offset)
    begins_visit = (reads.offset == lowest[reads.file]) | (in_file < 0)
    seeks = ~follows & ~begins_visit & (in_thread >= 0)
    goes_back = reads.offset[seeks] < reads.offset[in_thread[seeks]]
    often_goes_back = goes_back.sum() > _BACKWARD * max(len(goes_back), _FEWEST_SEEKS)
    is_scattered = runs > _FEW_RUNS * passes * amounts.files and often_goes_back
    if is_scattered and follows.mean() < _BY_CHANCE:
        runs = len(reads) / share_sampled
    if passes < _REPEATED:  # Crops at random places never begin alike.
        passes = max(passes, int(reads.result.sum()) / share_sampled / int(usage.extent[files].sum()), 1)

    by_thread = np.argsort(reads.thread, kind="stable")
    run_bytes = np.bincount(np.cumsum(~follows[by_thread]), reads.result[by_thread])[1:]
    rank_share = amounts.bytes_by_rank[amounts.busiest_rank] / amounts.bytes_read
    first_pass = reads[: max(1, int(len(reads) * rank_share / share_sampled / passes))]
    return Order(
        passes=passes,
        runs=runs,
        is_scattered=bool(is_scattered),
        run_variation=float(run_bytes.std() / run_bytes.mean()),
        files_are_shuffled=_files_are_shuffled(trace.files.paths, reads.file[begins_visit], reads.thread[begins_visit]),
        files_at_once=_files_at_once(reads, begins_visit),
        passes_are_whole=bool((previous_alike(first_pass.file, first_pass.offset) < 0).mean() > 0.9),
        ranks_share_files=len(np.unique(first_pass.file)) > min(1.5 * rank_share, 0.75) * amounts.files,
    )


def order_of_totals(trace: JobTrace, files: Mask, amounts: Amounts, usage: Usage) -> Order:
    assert trace.totals is not None
    rows = trace.totals[files[trace.totals["file"]] & (trace.totals["bytes_read"] > 0)]
    sizes, counts = amounts.requests
    is_incidental = np.isin(sizes, amounts.incidental_sizes)
    incidental = int(counts[is_incidental & (sizes > 0)].sum())
    passes = max(1, amounts.bytes_read / max(int(usage.extent[files].sum()), 1))
    visits = passes * amounts.files
    runs = max(int(rows["seeking_reads"].sum()) - incidental, visits)
    backward = int(rows["backward_reads"].sum()) - min(incidental, int(rows["opens"].sum()) * 4) - visits
    is_scattered = runs > _FEW_RUNS * visits and backward > _BACKWARD * runs
    large = int(counts[~is_incidental].sum())
    runs = large if is_scattered and runs > (1 - _BY_CHANCE) * large else runs
    in_turn = rows[["file", "thread"]][np.argsort(rows["first_read_ns"], kind="stable")]
    return Order(
        passes=passes,
        runs=runs,
        is_scattered=bool(is_scattered),
        files_are_shuffled=_files_are_shuffled(trace.files.paths, in_turn["file"], in_turn["thread"]),
        ranks_share_files=len(rows) > amounts.files or bool((rows["thread"] < 0).any()),
    )
