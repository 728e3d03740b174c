"""What this process may use: the user's cache, and the host's cores and memory within its cgroups and affinity mask."""

import functools
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil

_PROC = Path("/proc/self")


def cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME", "")
    return Path(home if os.path.isabs(home) else os.path.expanduser("~/.cache"), "dlio")


def prune_cache(pattern: str, most_files: int, most_bytes: int) -> None:
    """Remove the files of one kind that were used longest ago, beyond those limits. The newest always stays."""
    with suppress(OSError):
        files = [(path.stat().st_mtime, path.stat().st_size, path) for path in cache_folder().glob(pattern)]
        total = 0
        for number, (_, size, path) in enumerate(sorted(files, reverse=True)):
            total += size
            if number >= most_files or (number and total > most_bytes):
                path.unlink()


def _words(path: Path) -> list[str]:
    """Return a file's words, or none if it is absent, as the files of a controller that is not enabled are."""
    with suppress(OSError):
        return path.read_text().split()
    return []


def _fields(path: Path) -> dict[str, int]:
    words = _words(path)
    return {name: int(value) for name, value in zip(words[::2], words[1::2], strict=True)}


@functools.cache
def _cgroups(controller: str) -> list[Path]:
    """Return the folders of this process's cgroup and of its ancestors, in version 1 and version 2."""
    member_of = {}
    with suppress(OSError):
        for line in (_PROC / "cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                member_of["cgroup"] = PurePosixPath(path)
            elif not controllers:
                member_of["cgroup2"] = PurePosixPath(path)
    folders = []
    for mount in (_PROC / "mountinfo").read_bytes().splitlines() if member_of else ():
        fields = os.fsdecode(mount).split(" ")
        root, mount_point = fields[3:5]
        kind = fields[-3]
        has_controller = kind == "cgroup2" or controller in fields[-1].split(",")
        if kind in member_of and has_controller and member_of[kind].is_relative_to(root):
            own = member_of[kind].relative_to(root)
            folders += [Path(mount_point, path) for path in (own, *own.parents)]
    return folders


def core_quota() -> float:
    """Return the cores' worth of CPU time that the cgroups allow, which is infinite if they set no limit."""
    quota = math.inf
    for folder in _cgroups("cpu"):
        words = _words(folder / "cpu.max") or _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        if words and words[0].isdecimal():
            quota = min(quota, int(words[0]) / int(words[1]))
    return quota


def usable_cores(ranks_on_host: int = 1) -> int:
    """Return how many threads can compute at once, where so many ranks share the host."""
    share = min(os.cpu_count() or 1, core_quota()) / ranks_on_host
    return min(len(os.sched_getaffinity(0)), math.ceil(share))


def _memory_limits() -> Iterator[tuple[Path, int]]:
    for folder in _cgroups("memory"):
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            yield from ((folder, int(word)) for word in _words(folder / name) if word.isdecimal())


def usable_memory_bytes() -> int:
    """Return the memory that this process, the others in its cgroup and their page cache may take together."""
    return min([psutil.virtual_memory().total, *(limit for _, limit in _memory_limits())])


def available_memory_bytes() -> int:
    """Return the memory that can still be taken. The page cache gives way, so it counts as available."""
    available: int = psutil.virtual_memory().available
    for folder, limit in _memory_limits():
        fields = _fields(folder / "memory.stat")
        held = sum(fields.get(name, 0) for name in ("anon", "shmem", "total_rss"))
        available = min(available, max(0, limit - held))
    return available


def throttled_periods() -> tuple[int, int]:
    """Return the periods of the CPU quota so far, and those in which it ran out, for the most throttled cgroup."""
    counts = [_fields(folder / "cpu.stat") for folder in _cgroups("cpu")]
    throttled, periods = max(
        ((fields.get("nr_throttled", 0), fields.get("nr_periods", 0)) for fields in counts), default=(0, 0)
    )
    return periods, throttled
