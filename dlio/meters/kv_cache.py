"""What one rank counts while it serves requests from a KV cache."""

import os
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from dlio._native.histogram import Histogram
from dlio.meters.network import NetworkCount
from dlio.meters.writes import WriteStats
from dlio.resources import core_quota

_MOST_READINGS = 1000
_LONG_GAP_SECONDS = 1
_LEAST_BUSY_SHARE = 0.1  # A thread that has work gets at least so much of a core, even on a crowded host.


class Reading(NamedTuple):
    """The totals at one moment."""

    seconds: float
    answered: int
    first_token_seconds: float
    bytes_read: int
    bytes_written: int
    blocks_requested: int
    blocks_hit: int


@dataclass
class KvStats:
    """The fields are those of the result's `kv_cache`, for one rank."""

    host: str = ""
    page_cache: Literal["bypassed", "evicted", "kept"] | None = None
    capacity_bytes: int = 0
    seconds: float = 0
    suspended_seconds: float = 0
    overloaded_seconds: float = 0
    write_wait_seconds: float = 0
    requests: int = 0
    requests_finished: int = 0
    output_tokens: int = 0
    loaded_tokens: int = 0
    blocks_requested: int = 0
    blocks_hit: int = 0
    blocks_hit_in_memory: int = 0
    blocks_late: int = 0
    blocks_added: int = 0  # to the index, after which they are written
    blocks_written: int = 0
    blocks_evicted: int = 0
    peak_stored_bytes: int = 0
    bytes_read: int = 0
    bytes_written: int = 0
    opens: int = 0
    metadata_calls: int = 0
    retries: int = 0
    loads: Histogram = field(default_factory=Histogram)
    prefills: Histogram = field(default_factory=Histogram)
    first_tokens: Histogram = field(default_factory=Histogram)
    stores: Histogram = field(default_factory=Histogram)
    storage_times: Histogram = field(default_factory=Histogram)
    reads: Histogram = field(default_factory=Histogram)
    writing: WriteStats = field(default_factory=WriteStats)
    device_bytes_read: int | None = None
    network: NetworkCount = field(default_factory=NetworkCount)
    cpu_seconds: float = 0
    loop_cpu_seconds: float = 0
    cores: frozenset[int] = field(default_factory=lambda: frozenset(os.sched_getaffinity(0)))
    core_quota: float = field(default_factory=core_quota)
    peak_rss_bytes: int = 0
    readings: list[Reading] = field(default_factory=list)
    _reading_seconds: float = 0.04  # the least time between two readings

    def note_time(self, seconds: float, loop_cpu_seconds: float) -> None:
        """Be told the time since the start, and the event loop's CPU time, many times a second.

        A long gap means that the loop had too much to do, or else that the process did not run.
        """
        gap = seconds - self.seconds
        if gap > _LONG_GAP_SECONDS:
            if loop_cpu_seconds - self.loop_cpu_seconds > _LEAST_BUSY_SHARE * gap:
                self.overloaded_seconds += gap
            else:
                self.suspended_seconds += gap
        self.seconds = seconds
        self.loop_cpu_seconds = loop_cpu_seconds

    def is_reading_due(self) -> bool:
        return not self.readings or self.seconds >= self.readings[-1].seconds + self._reading_seconds

    def take_reading(self) -> None:
        """Note the totals. A long run keeps fewer readings a second, so that its memory stays flat."""
        if len(self.readings) >= _MOST_READINGS:
            self.readings = self.readings[::2]
            self._reading_seconds *= 2
        answered = self.first_tokens
        moved = (self.bytes_read, self.bytes_written)
        self.readings.append(
            Reading(
                self.seconds, answered.count, answered.total_ns / 1e9, *moved, self.blocks_requested, self.blocks_hit
            )
        )
