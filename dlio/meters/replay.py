"""What a rank counts while it replays a trace."""

from dataclasses import dataclass, field
from typing import NamedTuple

from dlio._native.histogram import Histogram
from dlio.meters.cache_residency import CacheResidency
from dlio.meters.network import NetworkCount


class Moment(NamedTuple):
    """How far a rank was at some time of the replay."""

    seconds: float
    bytes_read: int
    bytes_written: int
    behind_seconds: float  # of the thread that was the furthest behind


@dataclass
class ReplayStats:
    """Sums over the rank's threads."""

    seconds: float = 0
    calls: int = 0
    bytes_read: int = 0
    bytes_written: int = 0
    opens: Histogram = field(default_factory=Histogram)
    reads: Histogram = field(default_factory=Histogram)
    writes: Histogram = field(default_factory=Histogram)
    syncs: Histogram = field(default_factory=Histogram)
    metadata: Histogram = field(default_factory=Histogram)
    behind: Histogram = field(default_factory=Histogram)
    waited_seconds: float = 0  # for calls of other threads
    late_seconds: float = 0  # the most that a thread lost between its calls, or while the process was stopped
    evict_seconds: float = 0
    flush_seconds: float = 0  # after the last call
    differed: int = 0
    first_difference: str | None = None
    skipped: int = 0
    cpu_seconds: float = 0
    peak_rss_bytes: int = 0
    device_bytes_read: int | None = None
    network: NetworkCount = field(default_factory=NetworkCount)
    residency: CacheResidency = field(default_factory=CacheResidency)  # as the replay began
    moments: list[Moment] = field(default_factory=list)
