"""The figures of each second of a run, as the live file, Prometheus and the terminal show them."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from dlio._native.histogram import Histogram
from dlio.meters.ticker import Tick
from dlio.units import format_bytes, format_seconds

_EARLY_SECONDS = 0.001  # A tick that is due on a whole second may be timed just before it.


def _quantile(times: Histogram, share: float) -> float | None:
    return times.quantile(share) if times.count else None


class Interval(NamedTuple):
    """What all ranks did between two ticks. The fields are the columns of the live file."""

    elapsed_seconds: float
    seconds: float
    samples: int
    evaluation_samples: int
    requests: int
    bytes_read: int
    bytes_written: int
    finished_bytes: int
    reads: int
    writes: int
    opens: int
    metadata_calls: int
    samples_per_second: float
    requests_per_second: float
    read_bytes_per_second: float
    write_bytes_per_second: float
    read_p50_seconds: float | None
    read_p99_seconds: float | None
    write_p50_seconds: float | None
    write_p99_seconds: float | None
    first_token_p50_seconds: float | None
    first_token_p99_seconds: float | None
    compute_percent: float | None

    @classmethod
    def between(cls, start: Tick, end: Tick) -> "Interval":
        gained = end.totals.since(start.totals)
        both = gained.both
        counts = both.counts
        samples = gained.main.counts.samples
        reads = both.reads
        writes = both.writes
        first_tokens = both.first_tokens
        seconds = end.seconds - start.seconds
        steps = gained.main.counts
        took_steps = samples and steps.clock_ns
        return cls(
            elapsed_seconds=end.seconds,
            seconds=seconds,
            samples=samples,
            evaluation_samples=counts.samples - samples,
            requests=counts.requests,
            bytes_read=counts.bytes_read,
            bytes_written=counts.bytes_written,
            finished_bytes=counts.finished_bytes,
            reads=reads.count,
            writes=writes.count,
            opens=counts.opens,
            metadata_calls=counts.metadata_calls,
            samples_per_second=samples / seconds,
            requests_per_second=counts.requests / seconds,
            read_bytes_per_second=counts.bytes_read / seconds,
            write_bytes_per_second=counts.bytes_written / seconds,
            read_p50_seconds=_quantile(reads, 0.5),
            read_p99_seconds=_quantile(reads, 0.99),
            write_p50_seconds=_quantile(writes, 0.5),
            write_p99_seconds=_quantile(writes, 0.99),
            first_token_p50_seconds=_quantile(first_tokens, 0.5),
            first_token_p99_seconds=_quantile(first_tokens, 0.99),
            compute_percent=min(100 * steps.compute_ns / steps.clock_ns, 100.0) if took_steps else None,
        )

    def describe(self) -> str:
        """Return the rates and the 99th percentiles, short enough to stand beside a progress bar."""
        parts = []
        if samples := self.samples + self.evaluation_samples:
            parts.append(f"{samples / self.seconds:,.0f} samples/s")
        if self.requests:
            parts.append(f"{self.requests_per_second:,.1f} requests/s")
        if self.first_token_p99_seconds is not None:
            parts.append(f"first token p99 {format_seconds(self.first_token_p99_seconds)}")
        for verb, rate, p99 in (
            ("read", self.read_bytes_per_second, self.read_p99_seconds),
            ("write", self.write_bytes_per_second, self.write_p99_seconds),
        ):
            if p99 is not None:
                parts.append(f"{verb} {format_bytes(rate)}/s, p99 {format_seconds(p99)}")
        return ", ".join(parts)


class EachSecond:
    """A ticker's listener that makes an interval of each second, and one of what is left at the end."""

    def __init__(self, listeners: Sequence[Callable[[Interval], None]]) -> None:
        self._listeners = listeners
        self._start = Tick.zero()
        self._latest: Interval | None = None

    def __call__(self, tick: Tick) -> None:
        second = math.floor(tick.seconds + _EARLY_SECONDS)
        if tick.is_last or second > math.floor(self._start.seconds + _EARLY_SECONDS):
            self._latest = Interval.between(self._start, tick)
            self._start = tick
            for listener in self._listeners:
                listener(self._latest)

    def describe(self) -> str:
        return self._latest.describe() if self._latest else ""
