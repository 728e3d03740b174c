"""Finds the least read threads, transfer size and prefetch that feed some number of accelerators."""

from bisect import bisect_left
from collections.abc import Sequence

from dlio.results.models.capacity import Settings
from dlio.study.capacity.search import Attempt, Trial

THREADS = "reader.read_threads"
TRANSFER = "reader.transfer_size"
PREFETCH = "reader.prefetch_size"
_TRANSFER_SIZES = (64 << 10, 256 << 10, 1 << 20, 4 << 20, 16 << 20, None)
_MOST_THREADS = 256
_WORTH_DOUBLING = 1.1  # Threads are doubled again only if the last doubling raised AU by this factor.


def _enough_threads(attempt: Attempt, unfed: Trial, settings: Settings, threads: int) -> int | None:
    """Double the threads for as long as that helps. Return the first number that is enough."""
    au_before = unfed.au
    while (threads := 2 * threads) <= _MOST_THREADS:
        trial = attempt(unfed.per_rank, settings | {THREADS: threads}, long=False)
        if trial.fed:
            return threads
        if trial.au < _WORTH_DOUBLING * au_before:
            return None
        au_before = trial.au
    return None


def _lowered(attempt: Attempt, per_rank: int, settings: Settings, key: str, values: Sequence[int | None]) -> Settings:
    """Return the settings with the first of `values` that is enough. The last value is known to be."""

    def is_enough(value: int | None) -> bool:
        return attempt(per_rank, settings | {key: value}, long=False).fed

    return settings | {key: values[bisect_left(values, True, hi=len(values) - 1, key=is_enough)]}


def _prefetch_sizes(original: int, deepest: int, threads: int) -> list[int]:
    """Return the sizes to try. The queue always has two batches a thread, so one size stands for all up to that."""
    floor = 2 * threads
    deeper = {min(floor << doublings, deepest) for doublings in range(1, deepest.bit_length())}
    return [min(original, floor), *sorted(deeper - {floor})]


def tune(attempt: Attempt, start: Trial, original: Settings) -> Settings | None:
    """Return the least settings that feed the accelerators of `start` in a long trial.

    `original` has the workload's values of the keys to tune, with which `start` ran.
    """
    per_rank = start.per_rank
    generous = dict(original)
    if TRANSFER in original:
        generous[TRANSFER] = None
    threads = original[THREADS]
    if threads and not start.fed:
        threads = _enough_threads(attempt, start, generous, threads)
    if not threads:
        return None
    generous[THREADS] = threads
    prefetch = original.get(PREFETCH) or 0
    deepest = max(prefetch, 2 * threads)  # A deep queue may make up for fewer threads.
    if PREFETCH in original:
        generous[PREFETCH] = deepest

    stages = [generous, _lowered(attempt, per_rank, generous, THREADS, range(1, threads + 1))]
    if TRANSFER in original:
        stages.append(_lowered(attempt, per_rank, stages[-1], TRANSFER, _TRANSFER_SIZES))
    if PREFETCH in original:
        sizes = _prefetch_sizes(prefetch, deepest, stages[-1][THREADS] or threads)
        stages.append(_lowered(attempt, per_rank, stages[-1], PREFETCH, sizes))

    # Short trials may have been too hopeful, so the savings are given up, the last one first, until a long one is fed.
    original_is_confirmed = start.fed and start.long
    distinct = [stage for number, stage in enumerate(stages) if stage not in stages[:number]]
    for stage in reversed(distinct):
        if (stage == original and original_is_confirmed) or attempt(per_rank, stage, long=True).fed:
            return stage
    return original if original_is_confirmed else None
