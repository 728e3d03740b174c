"""Puts a recorded job's result together, and has it judged."""

from collections.abc import Sequence
from datetime import UTC, datetime
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dlio.meters.stats import EpochStats
from dlio.results.models.io import Indexing
from dlio.results.models.run import Evaluation, EvaluationEpoch, Rank, RunResult
from dlio.results.models.steps import Train
from dlio.results.models.timeline import Span, Timeline
from dlio.results.steps import StepFigures, step_figures
from dlio.results.verdict.evidence import Evidence
from dlio.results.verdict.judge import judge
from dlio.results.verdict.recorded_job import judge_job_without_steps
from dlio.traces.account import Account
from dlio.traces.figures.intervals import active_ns
from dlio.traces.figures.loops import Loop, find_loops, spans_of
from dlio.traces.figures.requests import bytes_moved, checkpoint_figures, dataset_size, io_figures, note_origin
from dlio.traces.figures.waits import explain_waits
from dlio.traces.model import Events, JobTrace, Op
from dlio.workload.keys.train import MetricKeys
from dlio.workload.loader_settings import LoaderSettings

_MOST_INTERVALS = 200
_SHORTEST_INTERVAL_NS = 50_000_000
_MOST_SPANS = 3000
_STAGES = 3  # before the training, in it, and in an evaluation


def _steps(stats_of: Sequence[list[EpochStats]]) -> StepFigures:
    """Count the epochs that every rank began. What a long run would reach is for an emulation to tell."""
    figures = step_figures(list(zip(*stats_of, strict=False)), overlap=True, counted=False)
    for part in (figures.train, *figures.train.epochs):
        part.sustained_au_percent = None
        part.loading_seconds = None
        part.off_clock_loading_seconds = None
    return figures


def _samples_an_epoch(train: Train) -> int:
    return max(epoch.samples for epoch in train.epochs)


def _loop_of_each_thread(trace: JobTrace, loops: Sequence[Loop]) -> list[int]:
    """A thread belongs to the loop of its process, or of its nearest ancestor that has one, or else of its rank."""
    owners: dict[tuple[str, int], int] = {}
    for number, loop in enumerate(loops):
        threads = (trace.threads[one.loader[0]] for one in (*loop.training, *loop.others))
        owners |= {(thread.host, thread.pid): number for thread in threads}
    for thread in trace.threads:  # A parent comes before its children.
        if (thread.host, thread.parent_pid) in owners:
            owners.setdefault((thread.host, thread.pid), owners[thread.host, thread.parent_pid])
    of_rank = {loop.rank: number for number, loop in enumerate(loops)}
    return [owners.get((thread.host, thread.pid), of_rank.get(thread.rank, 0)) for thread in trace.threads]


def _grouped(calls: Events, groups: NDArray[Any], count: int) -> list[Events]:
    """Order the calls by their groups, and return a view of each group."""
    bounds = np.cumsum([0, *np.bincount(groups, minlength=count)]).tolist()
    calls.keep(np.argsort(groups, kind="stable"))
    return [calls[first:end] for first, end in pairwise(bounds)]


def _stages(loop: Loop, calls: Events) -> NDArray[np.uint8]:
    stages = (calls.start_ns >= loop.training[0].start_ns).astype(np.uint8)
    for first, end in np.searchsorted(calls.start_ns, np.transpose(spans_of(loop.others))).tolist():
        stages[first:end] = _STAGES - 1
    return stages


def _split_calls(trace: JobTrace, loops: Sequence[Loop], calls: Events) -> list[list[Events]]:
    """Return each loop's calls before its training, in it and in its evaluations. This reorders `calls`."""
    count = _STAGES * len(loops)
    groups = np.array(_loop_of_each_thread(trace, loops), np.min_scalar_type(count))[calls.thread]
    stages = np.concatenate(list(map(_stages, loops, _grouped(calls, groups, len(loops)))))
    parts = _grouped(calls, np.sort(groups) * _STAGES + stages, count)
    return [parts[stage::_STAGES] for stage in range(_STAGES)]


def _rank(loop: Loop, epochs: Sequence[EpochStats], calls: Events, account: Account) -> Rank:
    return Rank(
        rank=loop.rank,
        host=loop.host,
        host_cores=account.cores,
        samples=sum(epoch.samples for epoch in epochs),
        bytes_read=bytes_moved(calls, Op.READ),
        compute_seconds=sum(epoch.compute_seconds for epoch in epochs),
        stall_seconds=sum(epoch.stall_seconds for epoch in epochs),
        sync_seconds=None,
        cpu_seconds=None,
        active_seconds=active_ns(calls) / 1e9,
        peak_rss_bytes=None,
    )


def _timeline(loops: Sequence[Loop], calls: Events, first_ns: int, last_ns: int, account: Account) -> Timeline:
    count = min(_MOST_INTERVALS, max(1, (last_ns - first_ns) // _SHORTEST_INTERVAL_NS))
    edges = np.linspace(first_ns, max(last_ns, first_ns + 1), count + 1)
    interval = float(edges[1] - edges[0]) / 1e9
    samples = np.zeros(count)
    for one in (one for loop in loops for one in loop.training):
        times = [one.start_ns, *(step.ended_ns for step in one.steps)]
        samples += np.diff(np.interp(edges, times, np.cumsum([0, *(max(1, step.samples) for step in one.steps)])))
    read = np.zeros(count)
    for block in calls.blocks():
        sizes = np.where(block.op == Op.READ, block.result, 0.0)
        read += np.histogram(block.start_ns + block.duration_ns, edges, weights=sizes)[0]
    spans = []
    for loop in loops[:1]:
        for name, parts in (("epoch", loop.training), ("evaluation", loop.others), ("checkpoint", loop.saves)):
            for part in parts:
                start, end = ((ns - first_ns) / 1e9 for ns in (part.start_ns, part.end_ns))
                spans.append(Span(name=name, start_seconds=start, end_seconds=end))
    return Timeline(
        unix_seconds=(account.started_unix_ns + first_ns) / 1e9,
        interval_seconds=interval,
        seconds=((edges[1:] - first_ns) / 1e9).tolist(),
        samples_per_second=(samples / interval).tolist(),
        bytes_per_second=(read / interval).tolist(),
        queued_batches=None,
        least_queued_batches=None,
        spans=sorted(spans, key=lambda span: span.end_seconds)[:_MOST_SPANS],
    )


def _evaluation(trace: JobTrace, loops: Sequence[Loop], calls_of: Sequence[Events]) -> Evaluation | None:
    evaluating = [loop for loop in loops if loop.others]
    if not evaluating:
        return None
    steps = _steps([loop.stats(loop.others) for loop in evaluating]).train
    starts = [one.start_ns for one in evaluating[0].training]
    epochs = [
        epoch.extended(EvaluationEpoch, after_epoch=int(np.searchsorted(starts, one.start_ns)))
        for epoch, one in zip(steps.epochs, evaluating[0].others, strict=False)
    ]
    dataset = dataset_size(trace, calls_of, _samples_an_epoch(steps))
    io = io_figures(calls_of, steps.seconds)
    return steps.extended(Evaluation, epochs=epochs, dataset=dataset, index=Indexing(), io=io)


def _add_training(result: RunResult, trace: JobTrace, loops: Sequence[Loop], calls: Events, account: Account) -> None:
    before_training, of_training, of_evaluation = _split_calls(trace, loops, calls)
    bytes_before = sum(bytes_moved(own, Op.READ) for own in before_training)
    stats_of = [loop.stats(loop.training) for loop in loops]
    train, time = _steps(stats_of)
    first_ns = min(loop.training[0].start_ns for loop in loops)
    last_ns = max(int(spans_of([*loop.training, *loop.others, *loop.saves]).ends[-1]) for loop in loops)
    result.ranks = len(loops)
    result.accelerators = len(loops)
    result.train = train
    result.io = io_figures(of_training, train.seconds)
    note_origin(result.io, account)
    result.index = Indexing(seconds=first_ns / 1e9, bytes_read=bytes_before)
    result.dataset = dataset_size(trace, of_training, _samples_an_epoch(train))
    result.evaluation = _evaluation(trace, loops, of_evaluation)
    result.checkpoint = checkpoint_figures(trace, loops, train.checkpoint_seconds)
    result.timeline = _timeline(loops, calls, first_ns, last_ns, account)
    result.per_rank = [_rank(*parts, account) for parts in zip(loops, stats_of, of_training, strict=True)]
    evidence = Evidence(
        settings=LoaderSettings(),
        metric=MetricKeys(),
        train=train,
        time=time,
        io=result.io,
        ranks=result.per_rank,
        checkpoint=result.checkpoint,
        recorded=explain_waits(trace, loops, of_training),
    )
    result.verdict = judge(evidence)


def job_result(trace: JobTrace, account: Account) -> RunResult:
    """Return the figures and the verdict of a job that `dlio record` ran.

    The trace is left with only its loops' events, so that its calls are never in memory twice.
    """
    last_ns = int((trace.events.start_ns + trace.events.duration_ns).max(initial=0))
    is_call = trace.on_data() & (trace.events.result >= 0)
    calls = trace.events
    trace.events = calls[calls.op >= Op.EPOCH]
    calls.keep(is_call)
    ranks = len({thread.rank for thread in trace.threads}) or 1
    result = RunResult(
        started=datetime.fromtimestamp(account.started_unix_ns / 1e9, UTC).isoformat(timespec="seconds"),
        workload={},
        ranks=ranks,
        hosts=len({thread.host for thread in trace.threads}) or 1,
        accelerators=ranks,
        warnings=list(trace.notes),
    )
    if loops := find_loops(trace, calls):
        _add_training(result, trace, loops, calls, account)
        return result
    seconds = account.seconds if account.seconds and not trace.is_cut else last_ns / 1e9
    result.io = io_figures([calls], seconds)
    note_origin(result.io, account)
    result.timeline = _timeline([], calls, 0, last_ns, account)
    result.verdict = judge_job_without_steps(result.io, seconds, bytes_moved(calls, Op.WRITE))
    return result
