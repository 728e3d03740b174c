"""The resource monitor: a thread in each host's first rank samples the host, its ranks and its GPUs."""

import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from typing import Any

import psutil

from dlio.cluster import Cluster
from dlio.meters.gpus import Gpu, gpus
from dlio.meters.sysfs import hardware
from dlio.threads import start_thread

Sample = dict[str, float | None]

_MOST_POINTS = 512
_FEWEST_POINTS = 16
_POINTS_OF_ALL_HOSTS = 8192


class Series:
    """Samples in bounded memory. When there are too many points, neighbours merge in pairs.

    A point stands for the time since the one before. Of a size it holds the largest sample, and of all else the mean.
    """

    def __init__(self, most: int) -> None:
        self._most = most - most % 2
        self._count = 0
        self._points = list[tuple[float, Sample]]()
        self.samples_per_point = 1

    @staticmethod
    def _merged(first: tuple[float, Sample], second: tuple[float, Sample]) -> tuple[float, Sample]:
        seconds = first[0] + second[0]
        merged = Sample()
        for name, one in first[1].items():
            other = second[1][name]
            if one is None or other is None:
                merged[name] = other if one is None else one
            else:
                merged[name] = max(one, other) if name.endswith("_bytes") else one + (other - one) * second[0] / seconds
        return seconds, merged

    def add(self, seconds: float, sample: Sample, *, too_short: bool = False) -> None:
        """Add a sample that stands for so many seconds. One that is `too_short` to be a point joins the last."""
        points = self._points
        if not too_short and self._count == self._most * self.samples_per_point:
            points[:] = map(self._merged, points[::2], points[1::2])
            self.samples_per_point *= 2
        if points and (too_short or self._count % self.samples_per_point):
            points[-1] = self._merged(points[-1], (seconds, sample))
        else:
            points.append((seconds, sample))
        self._count += 1

    def columns(self) -> dict[str, list[float | None] | None]:
        """Return each series, or None for one that was never measured, and the `seconds` at which the points end."""
        columns: dict[str, list[float | None]] = {"seconds": []}
        elapsed = 0.0
        for seconds, sample in self._points:
            elapsed += seconds
            columns["seconds"].append(round(elapsed, 4))
            for name, value in sample.items():
                columns.setdefault(name, []).append(value and round(value, None if "bytes" in name else 1))
        return {name: values if values.count(None) < len(values) else None for name, values in columns.items()}


def _totals(read: Callable[[], Any], devices: Sequence[str], **fields: str) -> Sample:
    counters = []
    with suppress(OSError, NotImplementedError):  # psutil's word for a /proc that has no such file
        counters = [counter for name, counter in read().items() if name in devices]
    return {name: sum(getattr(one, field) for one in counters) if counters else None for name, field in fields.items()}


class _Sampler:
    """Turns the kernel's counters into rates since the last sample."""

    def __init__(
        self, ranks: Sequence[int], devices: Sequence[Gpu], disks: Sequence[str], *, with_workers: bool
    ) -> None:
        self._ranks = ranks
        self._gpus = devices
        self._with_workers = with_workers
        self._disks = disks or hardware("/sys/block")
        self._interfaces = hardware("/sys/class/net")
        if not self._interfaces:  # a container sees only its own
            self._interfaces = [name for name in psutil.net_if_stats() if name != "lo"]
        self._time = time.monotonic()
        self._times = psutil.cpu_times()
        self._counters = self._read()[0]

    def _of_processes(self) -> tuple[float | None, Sample]:
        pids = list(self._ranks)
        seconds = []
        sizes = []
        if self._with_workers:  # finding them takes a look at every process of the host
            pids += [one.pid for one in psutil.process_iter(["ppid"]) if one.info["ppid"] in self._ranks]
        for pid in pids:
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                seconds.append(sum(process.cpu_times()[:4]))
                sizes.append(process.memory_info())
        fields = {"process_virtual_bytes": "vms", "process_resident_bytes": "rss", "process_shared_bytes": "shared"}
        memory: Sample = {name: sum(getattr(size, field) for size in sizes) or None for name, field in fields.items()}
        return 100 * sum(seconds) if seconds else None, memory

    def _read(self) -> tuple[Sample, Sample]:
        """Return the counters, each under the name of its rate, and the levels."""
        cpu, levels = self._of_processes()
        memory = psutil.virtual_memory()
        counters = _totals(
            lambda: psutil.disk_io_counters(perdisk=True, nowrap=False),
            self._disks,
            disk_read_bytes_per_second="read_bytes",
            disk_write_bytes_per_second="write_bytes",
        ) | _totals(
            lambda: psutil.net_io_counters(pernic=True, nowrap=False),
            self._interfaces,
            network_receive_bytes_per_second="bytes_recv",
            network_send_bytes_per_second="bytes_sent",
        )
        levels = {"memory_used_bytes": memory.total - memory.available, "page_cache_bytes": memory.cached, **levels}
        for index, gpu in enumerate(self._gpus):
            levels |= {f"{index}.{name}": value for name, value in gpu.sample().items()}
        return counters | {"process_cpu_percent": cpu}, levels

    def sample(self) -> tuple[float, Sample]:
        """Return the seconds since the last sample, and the figures for them."""
        now = time.monotonic()
        times = psutil.cpu_times()
        counters, levels = self._read()
        spent = {name: max(0, getattr(times, name) - getattr(self._times, name)) for name in times._fields}
        total = sum(spent.values()) - spent.get("guest", 0) - spent.get("guest_nice", 0)  # which `user` includes
        shares = {"cpu_percent": total - spent["idle"] - spent["iowait"], "iowait_percent": spent["iowait"]}
        sample: Sample = {name: 100 * share / total if total else None for name, share in shares.items()}
        seconds = now - self._time
        for name, count in counters.items():
            before = self._counters[name]
            sample[name] = None if count is None or before is None or count < before else (count - before) / seconds
        self._time = now
        self._times = times
        self._counters = counters
        return seconds, sample | levels


def _pids_of_neighbours(cluster: Cluster) -> list[int]:
    """Return none if the host's ranks are in different containers, whose numbers mean nothing to each other."""
    everyone = cluster.gather((os.getpid(), os.path.realpath("/proc/self/ns/pid").rpartition("/")[2]))
    pids, namespaces = zip(*(everyone[rank] for rank in cluster.neighbours), strict=True)
    return list(pids) if len(set(namespaces)) == 1 else []


def _watch(sampler: _Sampler, series: Series, interval: float, stopped: threading.Event) -> None:
    began = time.monotonic()
    over = False
    while not over:
        over = stopped.wait(interval - (time.monotonic() - began) % interval)
        seconds, sample = sampler.sample()
        series.add(seconds, sample, too_short=over and seconds < interval / 2)


class Monitor:
    """Samples this host from when it is made until it is closed. Every rank makes one, and a host's first samples."""

    def __init__(self, cluster: Cluster, interval: float, disks: Sequence[str], *, with_workers: bool) -> None:
        """Without `disks`, all are counted. `with_workers` counts the ranks' child processes too."""
        pids = _pids_of_neighbours(cluster)
        self._stack = ExitStack()
        self.is_sampling = cluster.is_host_leader
        if not self.is_sampling:
            return
        self.series = Series(max(_FEWEST_POINTS, min(_MOST_POINTS, _POINTS_OF_ALL_HOSTS // len(set(cluster.hosts)))))
        devices = self._stack.enter_context(gpus())
        self.gpu_count = None if devices is None else len(devices)  # A GPU's series begin with its number and a dot.
        sampler = _Sampler(pids, devices or (), disks, with_workers=with_workers)
        self.started = datetime.now(UTC).isoformat(timespec="milliseconds")
        stopped = threading.Event()
        thread = start_thread("monitor", lambda: _watch(sampler, self.series, interval, stopped))
        self._stack.callback(thread.join)
        self._stack.callback(stopped.set)

    def close(self) -> None:
        self._stack.close()
