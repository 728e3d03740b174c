"""A run's checkpoints one by one: how long each took, at what rate, and what it cost the training."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

from dlio.documents import Json
from dlio.report.amounts import amount
from dlio.report.record import number
from dlio.results.models.checkpoint import BackgroundWriteCost, Checkpoints, Transfer
from dlio.results.models.run import RunResult
from dlio.units import format_seconds


def _waits(result: RunResult, section: Checkpoints) -> list[float]:
    """Return how long the training waited for each write, as far as the timeline goes."""
    spans = result.timeline.spans if result.timeline else []
    pauses = [span.end_seconds - span.start_seconds for span in spans if span.name == "checkpoint"]
    if not section.asynchronous or not pauses:
        return pauses
    # A write in the background is waited for when the next one is due, and the last one after the training.
    waits = pauses[1:]
    if len(pauses) == section.count:
        waits.append(0 if _drains_between_epochs(result) else section.asynchronous.drain_seconds or 0)
    if waits:
        waits[0] += pauses[0]
    return waits


def _drains_between_epochs(result: RunResult) -> bool:
    return bool(result.workload.get("train", {}).get("between_epochs"))


def waits_for_writes(result: RunResult, section: Checkpoints) -> list[float | None]:
    """Return the training's wait for each entry of `section.writes`, which may stand for several."""
    waits = _waits(result, section)
    ends = accumulate((write.merged for write in section.writes), initial=0)
    return [sum(waits[start:end]) if end <= len(waits) else None for start, end in pairwise(ends)]


def _cells(transfer: Transfer) -> list[str]:
    count = max(transfer.merged, 1)
    return [
        transfer.name if count == 1 else f"{transfer.name}, mean of {count:,}",
        amount("bytes", transfer.bytes / count),
        amount("seconds", transfer.seconds / count),
        amount("bytes_per_second", transfer.bytes_per_second),
    ]


def _background_notes(result: RunResult, cost: BackgroundWriteCost) -> Iterator[str]:
    yield "These were written in the background. Training waited for one only if it was not done when it had to be."
    if _drains_between_epochs(result) and cost.drain_seconds:
        yield f"Besides, it waited {format_seconds(cost.drain_seconds)} in all for them at the ends of epochs."
    if (slowdown := number(cost.slowdown_percent)) is not None:
        yield (
            f"The {cost.during_writes.steps:,} steps beside a write took {abs(slowdown):.1f}% "
            f"{'fewer' if slowdown > 0 else 'more'} samples a second than the {cost.between_writes.steps:,} others."
        )


def _writes(result: RunResult, section: Checkpoints) -> Json:
    heading = ["Written", "Size", "Time", "Rate, not durable" if section.durable is False else "Rate"]
    rows = list(map(_cells, section.writes))
    train = result.train
    if section.blocked_seconds is not None and train and train.seconds:
        heading += ["Training waited", "Share of training"]
        whole_seconds = train.seconds + (train.checkpoint_seconds or 0)
        for row, write, wait in zip(rows, section.writes, waits_for_writes(result, section), strict=True):
            each = wait and wait / max(write.merged, 1)
            row += [amount("seconds", each), amount("percent", each and 100 * each / whole_seconds)]
    notes = list(_background_notes(result, section.asynchronous)) if section.asynchronous else []
    return {"heading": heading, "rows": rows, "notes": notes}


def checkpoint_tables(result: object) -> Sequence[Json]:
    """Return a table of a result's writes and one of its restores, as far as it has them."""
    if not isinstance(result, RunResult) or not (section := result.checkpoint):
        return []
    tables = [_writes(result, section)] if section.writes else []
    if section.reads:
        rows = [[*_cells(read), amount("percent", read.cached_percent)] for read in section.reads]
        tables.append({"heading": ["Restored", "Size", "Time", "Rate", "From memory"], "rows": rows, "notes": []})
    return tables
