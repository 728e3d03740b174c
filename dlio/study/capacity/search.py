"""Which trial comes next. Counts of accelerators are those of one rank."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any, NamedTuple, Protocol

MOST_TRIALS = 12
_KEPT_FOR_CONFIRMING = 3
_DOUBTFUL = 0.9  # a trial that was given less than this share of what a smaller one took is repeated
_LAST_MARGIN = 0.9  # below the estimate, for the last chance to confirm anything

THREADS = "reader.read_threads"
TRANSFER = "reader.transfer_size"
PREFETCH = "reader.prefetch_size"
_TRANSFERS = (64 << 10, 256 << 10, 1 << 20, 4 << 20, 16 << 20, None)
_MOST_THREADS = 256
_WORTH_DOUBLING = 1.1

Settings = dict[str, Any]


class Trial(NamedTuple):
    each: int  # accelerators a rank
    long: bool
    fed: bool
    au: float  # from 0 to 1
    estimate: float  # of the most that are fed, if reading goes no faster than it did here


class Attempt(Protocol):
    def __call__(self, each: int, settings: Settings, *, long: bool) -> Trial:
        """Run a trial with these keys in place of the workload's."""


def bracket(trials: Sequence[Trial]) -> tuple[Trial | None, Trial | None]:
    """Return the largest trial that was fed and the smallest that was not. A count's last trial stands for it."""
    standing = sorted({trial.each: trial for trial in trials}.values())
    fed = list(takewhile(lambda trial: trial.fed, standing))
    return fed[-1] if fed else None, standing[len(fed)] if standing[len(fed) :] else None


def _next(trials: Sequence[Trial], most: int, *, last: bool) -> int | None:
    fed, unfed = bracket(trials)
    low = fed.each if fed else 0
    if not unfed:
        # Each accelerator brings its own readers, so the estimate falls short where those, and not the link, were busy.
        assert fed
        return min(most, max(int(fed.estimate) + 1, low << (len(trials) + 1) // 2)) if low < most else None
    repeated = len({trial.each for trial in trials}) < len(trials)
    if fed and not repeated and not unfed.long and unfed.each * unfed.au < _DOUBTFUL * low * fed.au:
        return unfed.each  # a hiccup may have spoilt it
    if unfed.each == low + 1:
        return None
    misses = len(list(takewhile(lambda trial: not trial.fed, reversed(trials))))  # each makes the step down bolder
    share = (unfed.estimate / unfed.each) ** max(misses, 1) * (_LAST_MARGIN if last and not fed else 1)
    if (guess := int(unfed.each * share)) < low:  # the estimate has proved wrong
        guess = round(math.sqrt(low * unfed.each))
    return min(max(guess, low + 1), unfed.each - 1)


def search(attempt: Attempt, first: int, most: int) -> tuple[Trial | None, Trial | None]:
    """Return the trial of the most accelerators that are fed, a long one if possible, and the next that is not."""
    short = [attempt(min(first, most), {}, long=False)]
    while len(short) < MOST_TRIALS - _KEPT_FOR_CONFIRMING and (each := _next(short, most, last=False)):
        short.append(attempt(each, {}, long=False))
    found, beyond = bracket(short)
    long = [attempt(found.each if found else 1, {}, long=True)]
    left = MOST_TRIALS - len(short)
    trusted = short if found and long[0].fed else []  # or else they may have misled, and long ones alone decide
    if trusted and beyond and _DOUBTFUL * long[0].estimate >= beyond.each:  # the storage was slower then than now
        long.append(attempt(beyond.each, {}, long=True))
    while len(long) < left and (each := _next(trusted + long, most, last=len(long) == left - 1)):
        long.append(attempt(each, {}, long=True))
    fed = bracket(long)[0] or bracket(short + long)[0]
    return fed, bracket([trial for trial in short + long if not fed or trial.each > fed.each])[1]


def _least(values: Sequence[Any], enough: Callable[[Any], bool]) -> Any:
    """The last value is taken to be enough."""
    return values[bisect_left(values, True, hi=len(values) - 1, key=enough)]


def _enough_threads(attempt: Attempt, unfed: Trial, settings: Settings) -> int | None:
    """Double the threads for as long as that helps."""
    threads = settings[THREADS]
    before = unfed.au
    while (threads := 2 * threads) <= _MOST_THREADS:
        trial = attempt(unfed.each, settings | {THREADS: threads}, long=False)
        if trial.fed or trial.au < _WORTH_DOUBLING * before:
            return threads if trial.fed else None
        before = trial.au
    return None


def tune(attempt: Attempt, start: Trial, own: Settings) -> Settings | None:
    """Return the least settings that feed the accelerators of `start` in a long trial.

    `own` has the workload's values of the keys to tune, with which `start` ran.
    """
    settings: Settings = own | ({TRANSFER: None} if TRANSFER in own else {})
    if not (threads := own[THREADS] if start.fed else _enough_threads(attempt, start, settings)):
        return None
    settings[THREADS] = threads
    if PREFETCH in own:  # a deep queue may stand in for threads
        settings[PREFETCH] = max(own[PREFETCH], 2 * threads)
    stages = [settings]

    def lower(key: str, values: Sequence[int | None]) -> None:
        def enough(value: int | None) -> bool:
            return attempt(start.each, stages[-1] | {key: value}, long=False).fed

        stages.append(stages[-1] | {key: _least(values, enough)})

    lower(THREADS, range(1, threads + 1))
    if TRANSFER in own:
        lower(TRANSFER, _TRANSFERS)
    if PREFETCH in own:
        floor = 2 * stages[-1][THREADS]
        deepest = settings[PREFETCH]  # the queue always has two batches a thread
        deeper = sorted({min(floor << times, deepest) for times in range(1, deepest.bit_length())} - {floor})
        lower(PREFETCH, [min(own[PREFETCH], floor), *deeper])
    for stage in reversed([stage for number, stage in enumerate(stages) if stage not in stages[:number]]):
        if (stage == own and start.fed and start.long) or attempt(start.each, stage, long=True).fed:
            return stage
    return own if start.fed and start.long else None
