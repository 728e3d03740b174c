"""What a rank counts while it loads a model."""

from dataclasses import dataclass, field
from operator import add

from dlio._native.histogram import Histogram
from dlio.meters.cache_residency import CacheResidency
from dlio.meters.contention import CoreUse
from dlio.meters.folding import MOST_ENTRIES
from dlio.meters.network import NetworkCount


def _add(total: object, part: object, *names: str) -> None:
    for name in names:
        setattr(total, name, getattr(total, name) + getattr(part, name))


@dataclass
class LoadStats:
    """Sums over the loads that every rank finished."""

    cores: frozenset[int] = frozenset()
    core_quota: float = 0
    weight_bytes: int = 0  # of this rank's slices, in one load
    host_bytes: int = 0  # What the ranks of this host need between them in one load. Only the first of them has it.
    load_seconds: Histogram = field(default_factory=Histogram)  # each by the slowest rank
    each_seconds: list[float] = field(default_factory=list)  # the same, for the first loads
    seconds: float = 0  # this rank's own
    cpu_seconds: float = 0
    suspended_seconds: float = 0
    copy_seconds: float = 0  # in copies to a GPU, summed over threads
    core_use: CoreUse = field(default_factory=CoreUse)
    bytes_read: int = 0
    prefetched_bytes: int = 0
    opens: Histogram = field(default_factory=Histogram)
    reads: Histogram = field(default_factory=Histogram)
    metadata_calls: int = 0
    retries: int = 0
    device_bytes_read: int = 0
    counts_device: bool = False  # whether the kernel has that count at all
    network: NetworkCount = field(default_factory=NetworkCount)
    residency: CacheResidency = field(default_factory=CacheResidency)  # as the loads began
    peak_rss_bytes: int = 0
    # The seconds and the bytes so far, at some moments of the last load.
    progress: list[tuple[float, int]] = field(default_factory=list)

    def add(self, load: "LoadStats") -> None:
        """Add the counts of one more load."""
        self.load_seconds.merge(load.load_seconds)
        self.each_seconds = (self.each_seconds + load.each_seconds)[:MOST_ENTRIES]
        self.opens.merge(load.opens)
        self.reads.merge(load.reads)
        self.core_use = CoreUse(*map(add, self.core_use, load.core_use))
        _add(self, load, "seconds", "cpu_seconds", "suspended_seconds")
        _add(self, load, "bytes_read", "prefetched_bytes", "metadata_calls", "retries", "device_bytes_read")
        # These two keep the last load's description, such as its mount, and any load's doubt.
        _add(load.network, self.network, "received_bytes", "reply_bytes", "requested_bytes")
        _add(load.residency, self.residency, "seen_bytes", "known_bytes", "resident_bytes")
        load.network.doubt = load.network.doubt or self.network.doubt
        self.network = load.network
        self.residency = load.residency
        self.progress = load.progress
