"""What a rank finds of a dataset's files before an epoch: how much is in the page cache, and how much is holes."""

from collections.abc import Sequence
from dataclasses import dataclass

from dlio.meters.mounts import Mount


@dataclass(eq=False, repr=False)
class CacheResidency:
    """The bytes are those of the files that fell to this rank, after any eviction."""

    refusals: int = 0  # files that the kernel would not evict
    seen_bytes: int = 0
    known_bytes: int = 0  # of the files whose pages the kernel showed
    resident_bytes: float = 0
    mapped_bytes: int = 0  # of the files whose holes the file system showed
    unwritten_bytes: float = 0
    remote: Mount | None = None  # the dataset's mount, if it is a network's
    bypassed: bool = False  # whether reads go straight to a server, whose own cache no client can see


def _share(part: float, known: int, residencies: Sequence[CacheResidency]) -> float | None:
    return part / known if 2 * known > sum(residency.seen_bytes for residency in residencies) else None


def resident_share(residencies: Sequence[CacheResidency]) -> float | None:
    """Return the share of the dataset that was in the page cache, unless that is unknown for half of it."""
    resident = sum(residency.resident_bytes for residency in residencies)
    return _share(resident, sum(residency.known_bytes for residency in residencies), residencies)


def unwritten_share(residencies: Sequence[CacheResidency]) -> float | None:
    """Return the share of the dataset that is holes, or allocated and never written, on the same condition."""
    unwritten = sum(residency.unwritten_bytes for residency in residencies)
    return _share(unwritten, sum(residency.mapped_bytes for residency in residencies), residencies)
