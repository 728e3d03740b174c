"""Which trial comes next. Counts of accelerators are those of one rank."""

import math
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple, Protocol

from dlio.results.models.capacity import Settings

MOST_TRIALS = 12
_KEPT_FOR_CONFIRMING = 3
_DOUBTFUL = 0.9  # A trial that got less than this share of a smaller one's bandwidth is repeated.
_LAST_MARGIN = 0.9  # The last chance to confirm anything aims at this share of the estimate.


class Trial(NamedTuple):
    """What the search needs to know of a trial."""

    per_rank: int  # accelerators
    long: bool
    fed: bool  # whether it reached metric.au
    au: float  # from 0 to 1
    estimate: float  # of the most accelerators that are fed, if reading goes no faster than it did here


class Attempt(Protocol):
    def __call__(self, per_rank: int, settings: Settings, *, long: bool) -> Trial:
        """Run a trial with these keys in place of the workload's."""


def bracket(trials: Sequence[Trial]) -> tuple[Trial | None, Trial | None]:
    """Return the largest trial that was fed and the smallest that was not. A count's last trial stands for it."""
    fed = None
    for trial in sorted({trial.per_rank: trial for trial in trials}.values()):
        if not trial.fed:
            return fed, trial
        fed = trial
    return fed, None


def _next_count(trials: Sequence[Trial], most: int, *, last: bool) -> int | None:
    """Return the accelerators of the next trial, or None if the answer is settled."""
    fed, unfed = bracket(trials)
    low = fed.per_rank if fed else 0
    if not unfed:
        assert fed
        if low >= most:
            return None
        # Each accelerator brings its own readers, so the estimate is too low where the readers were the limit.
        # The count therefore at least doubles, and grows faster as trials go by.
        doublings = (len(trials) + 1) // 2
        return min(most, max(int(fed.estimate) + 1, low << doublings))
    high = unfed.per_rank
    repeated = len({trial.per_rank for trial in trials}) < len(trials)
    if fed and not repeated and not unfed.long and high * unfed.au < _DOUBTFUL * low * fed.au:
        return high  # A brief slowdown may have spoilt that trial.
    if high == low + 1:
        return None
    # Each miss in a row makes the step down larger.
    misses = len(list(takewhile(lambda trial: not trial.fed, reversed(trials))))
    share = (unfed.estimate / high) ** max(misses, 1)
    if last and not fed:
        share *= _LAST_MARGIN
    guess = int(high * share)
    if guess < low:  # The estimate has proved wrong, so bisect.
        guess = round(math.sqrt(low * high))
    return min(max(guess, low + 1), high - 1)


def search(attempt: Attempt, first: int, most: int) -> tuple[Trial | None, Trial | None]:
    """Return the trial of the most accelerators that are fed, a long one if possible, and the next that is not."""
    short = [attempt(min(first, most), {}, long=False)]
    while len(short) < MOST_TRIALS - _KEPT_FOR_CONFIRMING and (count := _next_count(short, most, last=False)):
        short.append(attempt(count, {}, long=False))
    fed, unfed = bracket(short)

    long = [attempt(fed.per_rank if fed else 1, {}, long=True)]
    most_long = MOST_TRIALS - len(short)
    # If the long trial contradicts the short ones, long trials alone decide.
    trusted = short if fed and long[0].fed else []
    if trusted and unfed and _DOUBTFUL * long[0].estimate >= unfed.per_rank:  # The storage has become faster.
        long.append(attempt(unfed.per_rank, {}, long=True))
    while len(long) < most_long and (count := _next_count(trusted + long, most, last=len(long) == most_long - 1)):
        long.append(attempt(count, {}, long=True))

    fed = bracket(long)[0] or bracket(short + long)[0]
    larger = [trial for trial in short + long if not fed or trial.per_rank > fed.per_rank]
    return fed, bracket(larger)[1]
