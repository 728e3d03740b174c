"""A deep-learning I/O emulator and benchmark. The names here are the public API; everything else is internal."""

import importlib
from typing import TYPE_CHECKING, Any

from dlio.importing import collector_paused

if TYPE_CHECKING:
    from dlio.api import load_workload, run, sweep
    from dlio.errors import DlioError
    from dlio.library.adapters import tf_dataset, torch_dataset
    from dlio.library.loader import Loader
    from dlio.library.result import Result
    from dlio.library.running import generate
    from dlio.library.stress import stress, stress_async
    from dlio.pipeline.batch import Batch
    from dlio.workload import Workload

__version__ = "0.1.0"
__all__ = [
    "Batch",
    "DlioError",
    "Loader",
    "Result",
    "Workload",
    "generate",
    "load_workload",
    "run",
    "stress",
    "stress_async",
    "sweep",
    "tf_dataset",
    "torch_dataset",
]

_MODULES = {
    "Batch": "pipeline.batch",
    "DlioError": "errors",
    "Loader": "library.loader",
    "Result": "library.result",
    "Workload": "workload",
    "generate": "library.running",
    "load_workload": "api",
    "run": "api",
    "stress": "library.stress",
    "stress_async": "library.stress",
    "sweep": "api",
    "tf_dataset": "library.adapters",
    "torch_dataset": "library.adapters",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'dlio' has no attribute {name!r}")
    with collector_paused():
        return getattr(importlib.import_module(f"dlio.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
