"""What a job did, as far as an imitation needs it and its trace tells."""

import os
from dataclasses import dataclass

import numpy as np

from dlio._native.columns import Ints
from dlio.study.job_imitation.amounts import Amounts, amounts_of
from dlio.study.job_imitation.checkpoints import Checkpoints, find_checkpoints
from dlio.study.job_imitation.dataset_files import DatasetFiles, find_dataset
from dlio.study.job_imitation.figures import figures_of
from dlio.study.job_imitation.loop import RankLoop, Steps, loops_of
from dlio.study.job_imitation.models import Observed
from dlio.study.job_imitation.order import Order, order_of_requests, order_of_totals
from dlio.study.job_imitation.readers import Readers, readers_of_requests, readers_of_totals
from dlio.study.job_imitation.scanning import Mask, calls, first_calls
from dlio.study.job_imitation.usage import Usage, usage_of
from dlio.traces.model import Events, JobTrace, Lack, Op, Role
from dlio.units import format_bytes, plural

_PROGRESS_POINTS = 1 << 16


@dataclass
class Loop:
    """The steps of one rank, and the totals of all."""

    training: Steps
    evaluation: Steps | None
    began_ns: int  # its longest pass
    steps: int  # of training, over all ranks
    samples: int | None
    pauses: tuple[Ints, Ints]  # the starts and ends of evaluations and checkpoints, which a step may seem to include


@dataclass
class Evaluation:
    amounts: Amounts
    passes: float
    first_ns: int
    last_ns: int


@dataclass
class Observation:
    """All but `evaluation`, `checkpoints` and `summary` is of the files that were trained on."""

    files: DatasetFiles
    amounts: Amounts
    extents: Ints  # where the furthest read of each file ended
    file_bytes: Ints  # the larger of that and the size that the trace tells
    is_direct: bool | None
    is_cut: bool
    order: Order
    readers: Readers | None  # None if the files are mapped
    reads: Events  # the first of one rank
    progress_ns: Ints  # times that part the reading into equal shares
    loop: Loop | None
    evaluation: Evaluation | None
    checkpoints: Checkpoints | None
    summary: Observed
    warnings: list[str]

    @property
    def ranks(self) -> int:
        return self.summary.ranks

    def progress(self, time_ns: int) -> float:
        """Return the share of the training that was done by then."""
        times = self.loop.training.start_ns if self.loop else self.progress_ns
        return int(np.searchsorted(times, time_ns)) / len(times)


def _progress_ns(trace: JobTrace, files: Mask, amounts: Amounts, usage: Usage, *, by_requests: bool) -> Ints:
    if not by_requests:
        span = (usage.first_read_ns[files].min(), usage.last_read_ns[files].max())
        return np.linspace(*span, _PROGRESS_POINTS).astype(np.int64)
    stride = 1 + int(amounts.requests.counts.sum()) // _PROGRESS_POINTS
    return np.concatenate([reads.start_ns[::stride].copy() for reads in calls(trace, files, Op.READ)])


def _loop(loops: dict[int, RankLoop], rank: int, *, evaluates: bool) -> Loop | None:
    """Another loader that has no files of its own is imitated as more training."""
    if not loops:
        return None
    own = loops.get(rank) or next(iter(loops.values()))
    counted = [loop.training if evaluates else loop.steps for loop in loops.values()]
    training = own.training
    is_counted = all(steps.batch_size for steps in counted)
    return Loop(
        training=training,
        evaluation=own.aside if evaluates and len(own.aside) else None,
        began_ns=int(own.pass_start_ns[np.bincount(training.passes).argmax()]),
        steps=sum(map(len, counted)),
        samples=sum(int(steps.samples.sum()) for steps in counted) if is_counted else None,
        pauses=(own.pass_start_ns[own.is_aside], own.pass_end_ns[own.is_aside]),
    )


def _evaluation(trace: JobTrace, files: Mask, usage: Usage) -> Evaluation | None:
    if not files.any():
        return None
    amounts = amounts_of(trace, files)
    passes = amounts.bytes_read / max(int(usage.extent[files].sum()), 1)
    return Evaluation(amounts, passes, int(np.median(usage.first_read_ns[files])), int(usage.last_read_ns[files].max()))


def _warnings(trace: JobTrace, usage: Usage, files: DatasetFiles, amounts: Amounts) -> list[str]:
    warnings = list(trace.notes)
    others = (trace.files.role == Role.DATA) & ~files.training & ~files.evaluation & (usage.bytes_read > 0)
    if (size := int(usage.bytes_read[others].sum())) > 0.05 * amounts.bytes_read and not files.is_mapped:
        largest = trace.files.paths[int((usage.bytes_read * others).argmax())]
        warnings.append(
            f"The job also read {format_bytes(size)} from {plural(int(others.sum()), 'file')} outside its dataset, "
            f"most from {largest}. That is not imitated."
        )
    if files.is_mapped:
        warnings.append(
            "The job reads its dataset through memory maps, which no trace sees into. "
            "The imitation takes each epoch to read all of it."
        )
    if not amounts.has_every_request and Lack.REQUESTS not in trace.lacks:
        warnings.append("DXT lacks some of the dataset's reads, such as those of `fread`, so only the totals are used.")
    return warnings


def observe(trace: JobTrace) -> Observation:
    usage = usage_of(trace)
    loops = loops_of(trace)
    files = find_dataset(trace, usage, loops)
    training = files.training
    amounts = amounts_of(trace, training)
    evaluation = _evaluation(trace, files.evaluation, usage)
    rank = amounts.busiest_rank
    loop = _loop(loops, rank, evaluates=bool(evaluation))
    by_requests = amounts.has_every_request and not files.is_mapped
    sample = first_calls(trace, training, rank) if by_requests else Events.of(0)
    readers = None
    if by_requests:
        order = order_of_requests(trace, training, amounts, usage, sample)
        readers = readers_of_requests(trace, sample, loops[rank].thread if rank in loops else None)
    elif files.is_mapped:
        order = Order(passes=1, runs=amounts.files, is_scattered=False)
    else:
        order = order_of_totals(trace, training, amounts, usage)
        readers = readers_of_totals(trace, training, amounts)
    progress_ns = _progress_ns(trace, training, amounts, usage, by_requests=by_requests)

    dataset = training | files.evaluation
    # What is written before the training, such as a converted dataset, is no checkpoint.
    began_ns = int(loop.training.start_ns[0] if loop else usage.first_read_ns[training].min())
    checkpoints = find_checkpoints(trace, dataset, began_ns, loop.training.start_ns if loop else progress_ns)
    if loop and checkpoints:
        loop.pauses = (np.append(loop.pauses[0], checkpoints.start_ns), np.append(loop.pauses[1], checkpoints.end_ns))

    whole = amounts_of(trace, dataset) if evaluation else amounts
    whole_sample = first_calls(trace, dataset, rank) if evaluation and by_requests else sample
    figures = figures_of(
        whole.bytes_read,
        whole.opens,
        whole.requests,
        whole_sample[whole_sample.op == Op.READ],
        loop.training.au_percent(*loop.pauses) if loop else None,
    )
    if Lack.DURATIONS in trace.lacks:
        figures.requests_in_flight = None
    summary = figures.extended(
        Observed,
        trace=trace.kind,
        is_cut=trace.is_cut,
        ranks=len(amounts.bytes_by_rank),
        files=whole.files,
        evaluation_files=whole.files - amounts.files,
        steps=len(loop.training) if loop else None,
        checkpoints=len(checkpoints.bytes) if checkpoints else 0,
        checkpoint_bytes=int(checkpoints.bytes.sum()) if checkpoints else 0,
    )
    extents = usage.extent[training]
    is_direct = bool((trace.files.flags[training] & os.O_DIRECT).astype(bool).mean() > 0.5)
    return Observation(
        files=files,
        amounts=amounts,
        extents=extents,
        file_bytes=np.maximum(extents, trace.files.size[training]),
        is_direct=None if Lack.OPENS in trace.lacks else is_direct,
        is_cut=trace.is_cut,
        order=order,
        readers=readers,
        reads=sample[sample.op == Op.READ],
        progress_ns=progress_ns,
        loop=loop,
        evaluation=evaluation,
        checkpoints=checkpoints,
        summary=summary,
        warnings=_warnings(trace, usage, files, amounts),
    )
