"""Engines move byte ranges into buffers. They know no format."""

import importlib

from dlio._native.paths import Paths
from dlio.storage import forks  # noqa: F401 (it must be there before a fork)
from dlio.storage.engine import Engine
from dlio.workload import Workload
from dlio.workload.keys.storage import on_s3

_ENGINES = {
    "pread": ("engine", "Engine"),
    "aiofiles": ("aio", "AiofilesEngine"),
    "io_uring": ("uring", "UringEngine"),
    "mpiio": ("mpiio", "MpiioEngine"),
}


def engine_of(workload: Workload) -> type[Engine]:
    module, name = _ENGINES.get(workload.storage.engine, ("python_engine", "PluginEngine"))
    reader = workload.reader
    if on_s3(workload.dataset.data_folder):
        module = "s3.engine"
        name = "ObjectEngine"
    elif workload.dataset.format == "mmap_indexed_binary" and module == "engine":
        module, name = (module, name) if reader.dont_use_mmap or reader.odirect else ("mapped", "MappedEngine")
    kind: type[Engine] = getattr(importlib.import_module(f"dlio.storage.{module}"), name)
    return kind


def open_engine(paths: Paths, workload: Workload, block: int) -> Engine:
    """Start the workload's engine, for one epoch. `block` is that of O_DIRECT, or 0."""
    return engine_of(workload)(paths, workload, block)
