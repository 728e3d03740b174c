"""How many reads a worker of MLCommons' fork of DLIO keeps in flight, and how far it reads ahead, as our keys.

A worker of DLIO's has one read in flight, as each of our `reader.read_threads` has. The fork's may have many, depending
on the format, the type of storage and the client's library. The numbers are its defaults and limits, in
`data_loader/torch_data_loader.py` and in the iterable readers of `reader/`.
"""

import math

from dlio.compat.dlio_benchmark.mlperf_keys import OPTIONS, checked, ours
from dlio.units import plural
from dlio.workload import Parameters
from dlio.workload.values import MOST_THREADS_AN_ACCELERATOR, Count, Seconds, Whole

_WINDOW = f"{OPTIONS}.prefetch_window"
_WORKERS = f"{OPTIONS}.prefetch_workers"
_PREFETCH = f"{OPTIONS}.prefetch"
_OUTSTANDING = f"{OPTIONS}.max_outstanding"
_LIBRARIES = (f"{OPTIONS}.storage_library", "storage.storage_library", "reader.storage_library")
FOREIGN_KEYS = frozenset({_WINDOW, _WORKERS, _PREFETCH, _OUTSTANDING, *_LIBRARIES})

_WHOLE_FILE_FORMATS = ("npz", "npy", "jpeg", "png")


def _word(values: Parameters, *keys: str) -> str:
    """Return the value of the first of some keys that is set."""
    return next((str(values[key]).strip().lower() for key in keys if values.get(key) is not None), "")


class _Worker:
    """One of the fork's DataLoader workers. It notes the keys that bear on it."""

    def __init__(self, values: Parameters) -> None:
        self._values = values
        self._storage = _word(values, "storage.storage_type") or "local_fs"
        self.used_keys: set[str] = set()

    @property
    def _library(self) -> str:
        self.used_keys.update(_LIBRARIES)
        return _word(self._values, *_LIBRARIES)

    def _count(self, key: str, default: int) -> int:
        self.used_keys.add(key)
        return checked(self._values, key, Count, default)

    def _files_in_flight(self) -> int:
        if self._storage == "direct_fs":
            return min(64, self._count(_WINDOW, 64))
        if self._storage == "s3" and self._library == "s3dlio":
            return self._count(_WINDOW, 64)
        if self._storage == "s3" and self._library == "minio":
            return min(16, self._count(_WINDOW, 16))
        return 1

    def _row_groups_in_flight(self) -> int:
        if self._library == "s3dlio":
            threads = self._count(_WORKERS, 0) or self._count(_PREFETCH, 32)
            return min(threads, self._count(_OUTSTANDING, 1024))
        if self._storage == "s3" and self._library == "minio":
            return 1
        return min(self._count(_WORKERS, 64), self._count(_WINDOW, 64))

    def reads_in_flight(self) -> int:
        data_format = _word(self._values, "dataset.format")
        if data_format == "parquet":
            return self._row_groups_in_flight()
        return self._files_in_flight() if data_format in _WHOLE_FILE_FORMATS else 1


def _emulates_workers(values: Parameters) -> bool:
    return (
        _word(values, "reader.data_loader") == "pytorch"
        and ours(values, "workflow.train", bool)
        and not ours(values, "reader.use_framework_loader", bool)
    )


def _read_ahead(values: Parameters, workers: int) -> None:
    """The window is the reads that each worker may be ahead. Our queue is a rank's, and counted in batches."""
    if window := checked(values, _WINDOW, Count, 0):
        batches = math.ceil(window * workers / ours(values, "reader.batch_size", Count))
        values["reader.prefetch_size"] = max(batches, checked(values, "reader.prefetch_size", Whole, 0))


def _keep_in_flight(values: Parameters, workers: int, depth: int) -> str:
    """Return a warning that says what was set."""
    threads = max(workers, min(workers * depth, MOST_THREADS_AN_ACCELERATOR))
    values["reader.read_threads"] = threads
    if ours(values, "reader.preprocess_time", Seconds) and values.get("reader.computation_threads") is None:
        values["reader.computation_threads"] = workers
    limit = ", which is the most" if threads < workers * depth else ""
    return (
        f"MLCommons' DLIO would have {plural(workers, 'worker')} with {depth} reads in flight each. "
        f"So reader.read_threads becomes {threads}{limit}."
    )


def translate(values: Parameters, *, under_mlpstorage: bool) -> list[str]:
    """Return warnings. This must see the type of storage as the fork spells it."""
    given = [key for key in sorted(FOREIGN_KEYS) if values.get(key) is not None]
    if not (given or under_mlpstorage):
        return []
    workers = ours(values, "reader.read_threads", Count)
    _read_ahead(values, workers)
    worker = _Worker(values)
    depth = worker.reads_in_flight() if _emulates_workers(values) else 1
    warnings = [_keep_in_flight(values, workers, depth)] if depth > 1 else []
    for key in given:
        if key not in worker.used_keys and key != _WINDOW:
            reason = "dlio has a client of its own" if key in _LIBRARIES else "no reader of this workload goes by it"
            warnings.append(f"{key} has no effect: {reason}.")
    return warnings
