"""A job's epochs, evaluations and steps, where its trace has the events of its loop."""

from dataclasses import dataclass

import numpy as np

from dlio._native.columns import Ints
from dlio.study.job_imitation.scanning import Mask, ranks_of_threads, under_way
from dlio.traces.loaders import LoaderUse, are_training
from dlio.traces.model import JobTrace, Op

_WARM_UP = 3  # A first step that takes so many times the usual has compiled or tuned something.


@dataclass
class Steps:
    """Some steps of one rank, in order."""

    start_ns: Ints
    duration_ns: Ints
    wait_ns: Ints  # before each
    samples: Ints  # negative where they are unknown
    passes: Ints  # For each, the number of its pass over a loader.

    def __len__(self) -> int:
        return len(self.start_ns)

    def __getitem__(self, chosen: Mask) -> "Steps":
        return self if chosen.all() else Steps(**{name: column[chosen] for name, column in vars(self).items()})

    @property
    def end_ns(self) -> Ints:
        return self.start_ns + self.duration_ns

    @property
    def batch_size(self) -> int | None:
        return int(np.percentile(self.samples, 75, method="higher")) if self.samples.min() > 0 else None

    @property
    def whole_passes(self) -> int:
        """The passes, without any that only looked at a first batch."""
        counts = np.bincount(self.passes)
        return int(np.count_nonzero(counts > (counts.max() > 3)))

    def _is_clear_of(self, starts: Ints, ends: Ints) -> Mask:
        """Return which steps, with the waits before them, contain none of some spans."""
        middles = np.sort(starts + (ends - starts) // 2)
        is_clear: Mask = np.searchsorted(middles, self.start_ns - self.wait_ns) == np.searchsorted(middles, self.end_ns)
        return is_clear if is_clear.any() else ~is_clear

    def seconds(self, starts: Ints, ends: Ints) -> np.ndarray:
        """Return the times of the steps that contain none of some spans, such as checkpoints, and no warming up."""
        seconds = self.duration_ns[self._is_clear_of(starts, ends)] / 1e9
        return seconds[1:] if len(seconds) > 2 and seconds[0] > _WARM_UP * np.median(seconds) else seconds

    def au_percent(self, starts: Ints, ends: Ints) -> float | None:
        """Return the utilisation as a run gives it: without each pass's first step, and without some spans."""
        counted = self._is_clear_of(starts, ends) & np.append(False, np.diff(self.passes) == 0)
        computing = int(self.duration_ns[counted].sum())
        return 100 * computing / (computing + int(self.wait_ns[counted].sum())) if computing else None


@dataclass
class RankLoop:
    """The steps of a rank's thread that took the most."""

    thread: int
    steps: Steps
    pass_start_ns: Ints  # by the number of a pass
    pass_end_ns: Ints
    is_aside: Mask  # whether a pass is over another loader than the training's, as an evaluation is

    @property
    def training(self) -> Steps:
        return self.steps[~self.is_aside[self.steps.passes]]

    @property
    def training_began_ns(self) -> int:
        return int(self.pass_start_ns[~self.is_aside].min())

    @property
    def aside(self) -> Steps:
        return self.steps[self.is_aside[self.steps.passes]]


def _aside_passes(trace_kind: str, steps: Steps, loaders: Ints, durations_ns: Ints) -> Mask:
    """Return which passes are no training. `loaders` and `durations_ns` have a value for each pass."""
    counts = np.bincount(steps.passes, minlength=len(loaders))
    of_steps = loaders[steps.passes]
    order = np.argsort(of_steps, kind="stable")
    numbers, firsts = np.unique(of_steps[order], return_index=True)
    uses = [
        LoaderUse(
            number=number,
            steps=int(counts[loaders == number].max()),
            batch_size=int(steps.samples[own].max()),
            step_ns=float(np.median(steps.duration_ns[own])),
            total_ns=int(durations_ns[loaders == number].sum()),
        )
        for number, own in zip(numbers.tolist(), np.split(order, firsts[1:]), strict=True)
    ]
    return ~np.isin(loaders, numbers[are_training(trace_kind, uses)])


def _rank_loop(trace: JobTrace, thread: int, rows: Ints) -> RankLoop:
    """`rows` has the thread's events of the loop."""
    events = trace.events
    rows = rows[np.argsort(events.offset[rows], kind="stable")]  # Each loader's events then lie together.
    ops = events.op[rows]
    begins_pass = (ops == Op.EPOCH) | np.append(True, np.diff(events.offset[rows]) != 0)
    firsts = rows[begins_pass]
    places = np.flatnonzero(ops == Op.STEP)
    places = places[np.argsort(rows[places])]
    at = rows[places]
    steps = Steps(
        start_ns=events.start_ns[at],
        duration_ns=events.duration_ns[at],
        wait_ns=np.where(ops[places - 1] == Op.WAIT, events.duration_ns[rows[places - 1]], 0),
        samples=events.requested[at],
        passes=np.searchsorted(np.flatnonzero(begins_pass), places, "right") - 1,
    )
    ends = events.start_ns[firsts]
    np.maximum.at(ends, steps.passes, steps.end_ns)
    is_aside = _aside_passes(trace.kind, steps, events.offset[firsts], ends - events.start_ns[firsts])
    return RankLoop(thread, steps, events.start_ns[firsts], ends, is_aside)


def loops_of(trace: JobTrace) -> dict[int, RankLoop]:
    """Return the loop of each rank that has one."""
    events = trace.events
    steps = np.bincount(events.thread[events.op == Op.STEP], minlength=len(trace.threads))
    ranks = ranks_of_threads(trace)
    busiest = {int(ranks[thread]): int(thread) for thread in np.argsort(steps) if steps[thread]}
    rows = np.flatnonzero(events.are(Op.EPOCH, Op.WAIT, Op.STEP))
    if np.count_nonzero(steps) == 1:
        rows = rows[events.thread[rows] == steps.argmax()]
        return {rank: _rank_loop(trace, thread, rows) for rank, thread in busiest.items()}
    rows = rows[np.argsort(events.thread[rows], kind="stable")]
    bounds = np.searchsorted(events.thread[rows], np.arange(len(trace.threads) + 1))
    return {rank: _rank_loop(trace, one, rows[bounds[one] : bounds[one + 1]]) for rank, one in busiest.items()}


def are_aside(loops: dict[int, RankLoop], times: Ints) -> Mask:
    """Return which times lie in some rank's pass over another loader than the training's."""
    starts = np.concatenate([loop.pass_start_ns[loop.is_aside] for loop in loops.values()])
    ends = np.concatenate([loop.pass_end_ns[loop.is_aside] for loop in loops.values()])
    return under_way(starts, ends, times) > 0
