"""Engines move byte ranges into buffers. They know no format."""

import importlib

from dlio._native.paths import Paths
from dlio.storage.engine import Engine
from dlio.workload import Workload

_ENGINES = {"pread": ("engine", "Engine"), "aiofiles": ("aio", "AiofilesEngine"), "mpiio": ("mpiio", "MpiioEngine")}


def open_engine(paths: Paths, workload: Workload) -> Engine:
    """Start the workload's engine, for one epoch."""
    module, name = _ENGINES[workload.storage.engine]
    engine: Engine = getattr(importlib.import_module(f"dlio.storage.{module}"), name)(paths, workload)
    return engine
