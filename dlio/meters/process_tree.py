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
_OWN_MEMORY_SECONDS = 0.001
# A snapshot walks the page tables. Pausing for so many times its CPU time keeps the cost below 4% of a core.
_PAUSE_PER_SNAPSHOT = 25


class Usage(NamedTuple):
    """What the process tree used."""

    cpu_seconds: float
    busiest_worker_seconds: float  # on a core, or waiting for one
    workers: int
    peak_memory_bytes: int | None
    memory_growth_bytes: int | None
    older_workers: int = 0  # They ran before the count began, and so may not belong to the loader.
    own_cpu_seconds: float = 0  # of this process alone
    own_core_wait_seconds: float = 0  # of the two threads that waited longest, as a batch passes through two


class _Snapshot(NamedTuple):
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


def _snapshot() -> _Snapshot:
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
    return _Snapshot(time.perf_counter(), memory if complete and memory else None, seconds, queued)


class ProcessTree:
    """Counts CPU time from when it is made, and memory from the first `note_own_memory`, when the workers are up."""

    def __init__(self) -> None:
        self._before = _snapshot()
        self._snapshots = list[_Snapshot]()
        self._workers_up = threading.Event()
        self._stopped = threading.Event()
        self._own_seconds = 0.0
        self._thread = start_thread("process-tree", self._watch)
        self._noted_at = 0.0
        self._first_bytes = 0
        self._last_bytes = 0
        self._most_bytes = 0
        self._cpu_before = cpu_seconds()

    def _watch(self) -> None:
        self._workers_up.wait()
        pause = 0.0
        while not self._stopped.wait(pause):
            began = time.thread_time()
            self._snapshots.append(_snapshot())
            self._own_seconds = time.thread_time()
            pause = max(_SHORTEST_PAUSE_SECONDS, _PAUSE_PER_SNAPSHOT * (self._own_seconds - began))

    def note_own_memory(self, now: float) -> None:
        """Call this as a batch arrives. Snapshots are far apart, and a loader that has ended has freed its memory."""
        if now - self._noted_at > _OWN_MEMORY_SECONDS:
            self._noted_at = now
            self._last_bytes = _own_bytes()
            self._most_bytes = max(self._most_bytes, self._last_bytes)
            if not self._first_bytes:
                self._first_bytes = self._last_bytes
                self._last_bytes = 0
                self._workers_up.set()

    def take_snapshot(self) -> None:
        """Take one now, on the calling thread."""
        began = time.thread_time()
        self._snapshots.append(_snapshot())
        self._cpu_before += time.thread_time() - began

    def close(self) -> None:
        self._stopped.set()
        self._workers_up.set()
        self._thread.join()

    def _core_waits_by_process(self, snapshots: list[_Snapshot]) -> dict[int, list[float]]:
        """Return how long each thread has waited for a core since this was made."""
        latest: dict[tuple[int, int], float] = {}
        for snapshot in snapshots:
            latest |= snapshot.core_wait_seconds
        waits = defaultdict(list)
        for (pid, task), waited in latest.items():
            if task != self._thread.native_id:
                waits[pid].append(waited - self._before.core_wait_seconds.get((pid, task), 0))
        return waits

    def usage(self, until: float, *, exhausted: bool) -> Usage:
        """`until` is the end of the last step. A loader that is `exhausted` has let go of its memory since."""
        self.close()
        cpu = cpu_seconds() - self._cpu_before - self._own_seconds
        last = _snapshot()
        before = self._before.worker_seconds
        cpu += sum(last.worker_seconds.values()) - sum(before.values())
        everything = [*self._snapshots, last]
        workers = {
            pid: spent - before.get(pid, 0) for snapshot in everything for pid, spent in snapshot.worker_seconds.items()
        }
        snapshots = sorted(
            (snapshot for snapshot in self._snapshots if snapshot.ended <= until), key=lambda snapshot: snapshot.ended
        )
        if not exhausted:
            snapshots.append(last)
        if len(snapshots) > 1:
            first = snapshots[0].memory_bytes
            final = snapshots[-1].memory_bytes
        else:
            first = None
            final = None
        peaks = [snapshot.memory_bytes for snapshot in everything if snapshot.memory_bytes]
        working = [pid for pid, spent in workers.items() if pid not in before or spent > 0]
        if not working:
            first = self._first_bytes
            final = self._last_bytes or None
            peaks = [*peaks, self._most_bytes]
        waits = self._core_waits_by_process(everything)
        wanted = [workers[pid] + max(waits[pid], default=0) for pid in working]
        return Usage(
            cpu_seconds=max(cpu, 0),
            busiest_worker_seconds=max(wanted, default=0),
            workers=len(working),
            peak_memory_bytes=max(peaks, default=None),
            memory_growth_bytes=None if first is None or final is None else final - first,
            older_workers=sum(pid in before for pid in working),
            own_cpu_seconds=max(cpu - sum(workers.values()), 0),
            own_core_wait_seconds=sum(sorted(waits[os.getpid()])[-2:]),
        )
