"""Finds a job's training loops among its events: their epochs, their steps, and the checkpoints that held them up."""

from bisect import bisect
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress
from statistics import median
from typing import NamedTuple

import numpy as np

from dlio.meters.cache_residency import CacheResidency
from dlio.meters.stats import EpochStats, PipelineStats
from dlio.traces.checkpoint_files import are_checkpoints, checkpoint_files
from dlio.traces.figures.intervals import Intervals
from dlio.traces.loaders import LoaderUse, are_training
from dlio.traces.model import Events, JobTrace, Op


class Step(NamedTuple):
    asked_ns: int  # when the wait for its batch began
    arrived_ns: int
    ended_ns: int
    samples: int


@dataclass
class Pass:
    """One pass over a loader."""

    loader: tuple[int, int]  # the thread that takes its batches, and its number
    start_ns: int
    starting_ns: int  # the time to make its iterator
    steps: list[Step] = field(default_factory=list)
    cpu_ns: int = 0  # of its process, during the waits

    @property
    def end_ns(self) -> int:
        return self.steps[-1].ended_ns


class Save(NamedTuple):
    """A checkpoint, from the first call on its files to the last."""

    start_ns: int
    end_ns: int
    writes: Events


@dataclass
class Loop:
    """What one process, or several in turn, took from their loaders. It stands for a rank."""

    rank: int
    host: str
    training: list[Pass]
    others: list[Pass]  # such as evaluations
    saves: list[Save] = field(default_factory=list)

    def stats(self, passes: list[Pass]) -> list[EpochStats]:
        """Count passes as epochs. A step's time leaves out the checkpoints, and the passes of the other kind."""
        is_training = passes is self.training
        breaks = spans_of([*self.saves, *(self.others if is_training else ())])
        epochs = []
        for one in passes:
            stats = EpochStats(PipelineStats(CacheResidency()), 0, foreign_loader=False)
            asked, arrived, ended, samples = np.array(one.steps).T
            stalls = (arrived - asked) / 1e9
            stalls[0] += one.starting_ns / 1e9
            computes = (ended - arrived - breaks.overlap_ns(arrived, ended)) / 1e9
            for compute, stall, count in zip(computes.tolist(), stalls.tolist(), samples.tolist(), strict=True):
                stats.count_step(compute, stall, compute + stall, max(1, count))
            epochs.append(stats)
        starts = [one.start_ns for one in passes]
        for save in self.saves if is_training else ():
            epoch = epochs[max(0, bisect(starts, save.start_ns) - 1)]
            epoch.checkpoint_seconds += (save.end_ns - save.start_ns) / 1e9
        return epochs

    def waits(self) -> Intervals:
        """Return when the training waited for data."""
        spans = [(step.asked_ns, step.arrived_ns) for one in self.training for step in one.steps]
        spans += [(one.start_ns, one.start_ns + one.starting_ns) for one in self.training]
        return Intervals.union(*np.array(spans).T)


def spans_of(parts: Sequence[Pass | Save]) -> Intervals:
    return Intervals.union([part.start_ns for part in parts], [part.end_ns for part in parts])


def _passes(trace: JobTrace) -> list[Pass]:
    """Return the passes that have a step. A last batch after which the job left its loop has none."""
    events = trace.events[trace.events.are(Op.EPOCH, Op.WAIT, Op.STEP)]
    passes: list[Pass] = []
    current: dict[tuple[str, int, int], Pass] = {}
    waits: dict[tuple[str, int, int], tuple[int, int]] = {}
    for start, duration, op, thread, _, loader, samples, cpu in events.rows():
        key = (trace.threads[thread].host, trace.threads[thread].pid, loader)
        if op == Op.EPOCH or key not in current:
            current[key] = Pass((thread, loader), start, duration if op == Op.EPOCH else 0)
            passes.append(current[key])
        if op == Op.WAIT:
            waits[key] = (start, max(0, cpu) * 1000)
        elif op == Op.STEP:
            asked, cpu_ns = waits.pop(key, (start, 0))
            current[key].steps.append(Step(asked, start, start + duration, samples))
            current[key].cpu_ns += cpu_ns
    return [one for one in passes if one.steps]


def _split(trace_kind: str, passes: list[Pass]) -> tuple[list[Pass], list[Pass]]:
    """Return the passes of the training, and the others."""
    by_loader: dict[tuple[int, int], list[Pass]] = defaultdict(list)
    for one in passes:
        by_loader[one.loader].append(one)
    uses = [
        LoaderUse(
            number=number,
            steps=max(len(one.steps) for one in own),
            batch_size=max(step.samples for one in own for step in one.steps),
            step_ns=median(step.ended_ns - step.arrived_ns for one in own for step in one.steps),
            total_ns=sum(one.end_ns - one.start_ns for one in own),
        )
        for (_, number), own in by_loader.items()
    ]
    training = set(compress(by_loader, are_training(trace_kind, uses)))
    return [one for one in passes if one.loader in training], [one for one in passes if one.loader not in training]


def _saves(writes: Events, loop: Loop) -> list[Save]:
    """Return the checkpoints that the stepping threads wrote between two batches, from the first batch on."""
    writes = writes[np.isin(writes.thread, [one.loader[0] for one in loop.training])]
    steps = [step for one in (*loop.training, *loop.others) for step in one.steps]
    edges = np.sort([edge for step in steps for edge in (step.asked_ns, step.arrived_ns)])
    places = np.searchsorted(edges, writes.start_ns)
    bounds = np.flatnonzero(np.diff(places, prepend=-1, append=-1))
    saves = []
    sizes = []
    for first, end in zip(bounds[:-1].tolist(), bounds[1:].tolist(), strict=True):
        is_in_a_wait = places[first] % 2
        part = writes[first:end]
        if places[first] and not is_in_a_wait:
            saves.append(Save(int(part.start_ns[0]), int((part.start_ns + part.duration_ns).max()), part))
            sizes.append(int(part.result[part.op == Op.WRITE].sum()))
    return list(compress(saves, are_checkpoints(np.array(sizes, np.int64))))


def find_loops(trace: JobTrace, calls: Events) -> list[Loop]:
    """`calls` are the trace's events on data that did not fail."""
    by_process: dict[tuple[int, str, int], list[Pass]] = defaultdict(list)
    for one in _passes(trace):
        thread = trace.threads[one.loader[0]]
        by_process[thread.rank, thread.host, thread.pid].append(one)
    # Processes of one rank that step at the same time are as several ranks.
    lanes: list[tuple[int, str, list[Pass]]] = []
    for (rank, host, _), passes in by_process.items():
        for lane in lanes:
            if lane[:2] == (rank, host) and max(one.end_ns for one in lane[2]) <= passes[0].start_ns:
                lane[2].extend(passes)
                break
        else:
            lanes.append((rank, host, passes))
    lanes.sort(key=lambda lane: lane[0])
    loops = [Loop(rank, host, *_split(trace.kind, passes)) for rank, host, passes in lanes]
    is_write = calls.op == Op.WRITE
    written = np.bincount(calls.file[is_write], calls.result[is_write], len(trace.files)).astype(np.int64)
    is_saved = checkpoint_files(trace.files.paths, written, np.bincount(calls.file[is_write], None, len(trace.files)))
    writes = calls[is_saved[calls.file] & ~calls.are(Op.READ, Op.STAT, Op.UNLINK)]  # On NFS, closing is what waits.
    for loop in loops:
        loop.saves = _saves(writes, loop)
    return loops
