"""The CPU time and the memory of this process and all its descendants, watched from a thread."""

import mmap
import os
import threading
import time
from collections import defaultdict
from contextlib import suppress
from typing import NamedTuple

import psutil

from dlio.meters.contention import core_wait_seconds
from dlio.meters.stats import cpu_seconds
from dlio.threads import start_thread

_SHORTEST_PAUSE_SECONDS = 0.05
_GLANCE_SECONDS = 0.001
_PAUSE_PER_LOOK = 25  # a look walks the page tables; this keeps looking below 4% of a core


class Usage(NamedTuple):
    cpu_seconds: float
    busiest_worker_seconds: float  # on a core, or waiting for one
    workers: int
    peak_memory_bytes: int | None
    memory_growth_bytes: int | None
    strangers: int = 0  # workers that were there before, and so may be nothing to the loader
    own_cpu_seconds: float = 0  # of this process alone
    own_core_wait_seconds: float = 0  # of the two threads that waited longest, as a batch passes through two


class _Look(NamedTuple):
    ended: float
    memory_bytes: int | None
    worker_seconds: dict[int, float]  # by process, with that of the children that it has waited for
    core_wait_seconds: dict[tuple[int, int], float]  # by process and thread


def _memory_bytes(pid: int) -> int:
    """Return the proportional set size: forked workers share pages, and copying one on a write is growth.

    Mapped files are left out where the kernel tells them apart. Their share changes as unrelated programs come and go.
    """
    with open(f"/proc/{pid}/smaps_rollup") as lines:
        sizes = {name: int(size) for name, size, *_ in map(str.split, lines) if name.startswith("Pss")}
    return 1024 * (sizes.get("Pss:", 0) - sizes.get("Pss_File:", 0))


def _core_waits(pid: int) -> dict[tuple[int, int], float]:
    return {(pid, task): core_wait_seconds(task) or 0 for task in map(int, os.listdir(f"/proc/{pid}/task"))}


def _own_bytes() -> int:
    """Return this process's private resident memory, in a few microseconds."""
    with open("/proc/self/statm", "rb", buffering=0) as line:
        _, resident, of_files, *_ = map(int, line.read(200).split())
    return (resident - of_files) * mmap.PAGESIZE


def _look() -> _Look:
    me = psutil.Process()
    memory = 0
    seconds = {}
    queued: dict[tuple[int, int], float] = {}
    complete = True
    for process in (me, *me.children(recursive=True)):
        try:
            with suppress(psutil.NoSuchProcess, ProcessLookupError, FileNotFoundError):
                if process is not me:
                    seconds[process.pid] = sum(process.cpu_times()[:4])
                queued |= _core_waits(process.pid)
                memory += _memory_bytes(process.pid)
        except (psutil.AccessDenied, OSError):
            complete = False
    return _Look(time.perf_counter(), memory if complete and memory else None, seconds, queued)


class ProcessTree:
    """Counts CPU time from when it is made, and memory from the first `glance`, when the workers are up."""

    def __init__(self) -> None:
        self._before = _look()
        self._looks = list[_Look]()
        self._settled = threading.Event()
        self._stopped = threading.Event()
        self._own_seconds = 0.0
        self._thread = start_thread("process-tree", self._watch)
        self._glanced = 0.0
        self._first_bytes = 0
        self._last_bytes = 0
        self._most_bytes = 0
        self._cpu_before = cpu_seconds()

    def _watch(self) -> None:
        self._settled.wait()
        pause = 0.0
        while not self._stopped.wait(pause):
            began = time.thread_time()
            self._looks.append(_look())
            self._own_seconds = time.thread_time()
            pause = max(_SHORTEST_PAUSE_SECONDS, _PAUSE_PER_LOOK * (self._own_seconds - began))

    def glance(self, now: float) -> None:
        """Note this process's memory as a batch arrives. An ended loader has let go of it, and looks are far apart."""
        if now - self._glanced > _GLANCE_SECONDS:
            self._glanced = now
            self._last_bytes = _own_bytes()
            self._most_bytes = max(self._most_bytes, self._last_bytes)
            if not self._first_bytes:
                self._first_bytes = self._last_bytes
                self._last_bytes = 0
                self._settled.set()

    def look(self) -> None:
        """Look now, on the caller's time."""
        began = time.thread_time()
        self._looks.append(_look())
        self._cpu_before += time.thread_time() - began

    def close(self) -> None:
        self._stopped.set()
        self._settled.set()
        self._thread.join()

    def _core_waits_by_process(self, looks: list[_Look]) -> dict[int, list[float]]:
        """Return how long each thread has waited for a core since this was made."""
        latest: dict[tuple[int, int], float] = {}
        for look in looks:
            latest |= look.core_wait_seconds
        waits = defaultdict(list)
        for (pid, task), waited in latest.items():
            if task != self._thread.native_id:
                waits[pid].append(waited - self._before.core_wait_seconds.get((pid, task), 0))
        return waits

    def usage(self, until: float, *, exhausted: bool) -> Usage:
        """`until` is the end of the last step. A loader that is `exhausted` has let go of its memory since."""
        self.close()
        cpu = cpu_seconds() - self._cpu_before - self._own_seconds
        last = _look()
        before = self._before.worker_seconds
        cpu += sum(last.worker_seconds.values()) - sum(before.values())
        everything = [*self._looks, last]
        workers = {pid: spent - before.get(pid, 0) for look in everything for pid, spent in look.worker_seconds.items()}
        looks = sorted((look for look in self._looks if look.ended <= until), key=lambda look: look.ended)
        if not exhausted:
            looks.append(last)
        if len(looks) > 1:
            first = looks[0].memory_bytes
            final = looks[-1].memory_bytes
        else:
            first = None
            final = None
        peaks = [look.memory_bytes for look in everything if look.memory_bytes]
        working = [pid for pid, spent in workers.items() if pid not in before or spent > 0]
        if not working:
            first = self._first_bytes
            final = self._last_bytes or None
            peaks = [*peaks, self._most_bytes]
        waits = self._core_waits_by_process(everything)
        wanted = [workers[pid] + max(waits[pid], default=0) for pid in working]
        return Usage(
            max(cpu, 0),
            max(wanted, default=0),
            len(working),
            max(peaks, default=None),
            None if first is None or final is None else final - first,
            sum(pid in before for pid in working),
            max(cpu - sum(workers.values()), 0),
            sum(sorted(waits[os.getpid()])[-2:]),
        )
