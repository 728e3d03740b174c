"""What one rank counts. Rank 0 turns the tallies of all ranks into the result."""

import resource
from dataclasses import dataclass, field

from dlio._native.histogram import Histogram


@dataclass
class Reading:
    """The pipeline's work in one epoch. Seconds are summed over its threads."""

    bytes_read: int = 0
    opens: int = 0
    reads: Histogram = field(default_factory=Histogram)
    sample_bytes: int = 0
    decode_seconds: float = 0
    preprocess_seconds: float = 0
    queue_peak_bytes: int = 0


@dataclass
class EpochTally:
    """Times leave out checkpoints. The `later_` ones leave out the first step and the empty ones too, as AU does."""

    reading: Reading
    samples_dropped: int
    samples: int = 0
    empty_steps: int = 0
    step_seconds: Histogram = field(default_factory=Histogram)
    seconds: float = 0
    compute_seconds: float = 0
    stall_seconds: float = 0
    sync_seconds: float = 0
    later_seconds: float = 0
    later_compute_seconds: float = 0
    cpu_seconds: float = 0
    device_bytes_read: int | None = None


@dataclass
class Checkpointing:
    count: int = 0
    bytes_written: int = 0
    write_seconds: float = 0


@dataclass
class RankTally:
    epochs: list[EpochTally] = field(default_factory=list)
    checkpointing: Checkpointing = field(default_factory=Checkpointing)
    eviction_failures: int = 0
    peak_rss_bytes: int = 0


def peak_rss_bytes() -> int:
    # getrusage would include what the parent process held when it forked this one.
    high_water = _proc_field("status", "VmHWM")
    return 1024 * (high_water or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


def device_bytes_read() -> int | None:
    """Return the bytes that the kernel has fetched from block devices for this process."""
    return _proc_field("io", "read_bytes")


def _proc_field(file: str, name: str) -> int | None:
    try:
        with open(f"/proc/self/{file}") as lines:
            return next((int(line.split()[1]) for line in lines if line.startswith(f"{name}:")), None)
    except OSError:
        return None
