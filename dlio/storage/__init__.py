"""Engines move byte ranges into buffers. They know no format."""

from dlio._native.paths import Paths
from dlio.storage.engine import Engine
from dlio.storage.pread import PreadEngine
from dlio.workload import Workload


def open_engine(paths: Paths, workload: Workload) -> Engine:
    """Start the workload's engine, for one epoch."""
    if workload.storage.engine == "aiofiles":
        from dlio.storage.aio import AiofilesEngine

        return AiofilesEngine(paths, workload)
    return PreadEngine(paths, workload)
