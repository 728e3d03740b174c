"""Whether a rank had to compete for its cores: the kernel's counts of their use, and of the wait for them."""

import os
import threading
from collections.abc import Sequence
from contextlib import suppress
from statistics import fmean
from typing import NamedTuple

from dlio.resources import throttled_periods

SATURATED = 0.85  # of a host's cores
_THREADS_SAMPLED = 8


class CoreUse(NamedTuple):
    """Counts for the cores in this process's affinity mask, whoever used them."""

    busy_ticks: int = 0
    idle_ticks: int = 0
    quota_periods: int = 0
    throttled_periods: int = 0

    @classmethod
    def now(cls) -> "CoreUse":
        names = {f"cpu{core}" for core in os.sched_getaffinity(0)}
        busy = 0
        idle = 0
        with suppress(OSError), open("/proc/stat") as lines:
            for name, *ticks in map(str.split, lines):
                if not name.startswith("cpu"):
                    break
                if name in names:
                    user, nice, system, halted, iowait, irq, softirq, steal = map(int, ticks[:8])
                    busy += user + nice + system + irq + softirq + steal
                    idle += halted + iowait
        return cls(busy, idle, *throttled_periods())

    def since(self, earlier: "CoreUse") -> "CoreUse":
        return CoreUse(*(now - then for now, then in zip(self, earlier, strict=True)))


def busy_percent(uses: Sequence[CoreUse]) -> float | None:
    """Return how busy the cores were, or in how many of its periods a cgroup's quota ran out if that is more."""
    total = CoreUse(*map(sum, zip(*uses, strict=True)))
    if total.busy_ticks + total.idle_ticks <= 0:
        return None
    busy = total.busy_ticks / (total.busy_ticks + total.idle_ticks)
    return 100 * max(busy, total.throttled_periods / max(total.quota_periods, 1))


def core_wait_seconds(task: int) -> float | None:
    """Return how long a thread, or a process's main thread, has been ready to run without a core."""
    with suppress(OSError), open(f"/proc/{task}/schedstat", "rb", buffering=0) as line:
        return int(line.read().split()[1]) / 1e9
    return None


def pipeline_core_wait_seconds() -> float | None:
    """Return the wait of the calling thread, which schedules the reads, plus that of the mean reader thread."""
    own = core_wait_seconds(threading.get_native_id())
    readers = [thread.native_id for thread in threading.enumerate() if thread.name.startswith("dlio-read")]
    waits = [core_wait_seconds(task) or 0 for task in readers[:_THREADS_SAMPLED] if task]
    return None if own is None else own + fmean(waits or [0])
