"""Times the batches of PyTorch's DataLoader and of tf.data, inside a job that `dlio record` runs.

Python imports this as it starts, because its folder leads PYTHONPATH. That is the job's own Python, from version 3.7
on, which need not have dlio. Nothing is imported or changed until the job itself imports one of the two libraries.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False  # Importing `typing` would slow the start of every Python of the job.
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from typing import Any

_FOLDER = os.path.dirname(__file__)
# The function of `_dlio_loaders.py` that is given each of these modules.
_HOOKS = {"torch.utils.data.dataloader": "hook_torch", "tensorflow.python.data.ops.iterator_ops": "hook_tf_data"}


def _loaders() -> Any:
    """Import `_dlio_loaders.py`, whose folder is no longer on the path."""
    import importlib.util

    name = "_dlio_loaders"
    if name not in sys.modules:
        spec: Any = importlib.util.spec_from_file_location(name, os.path.join(_FOLDER, "_dlio_loaders.py"))
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


class _Finder:
    """Lets the other finders find a module, and hooks it once it has run."""

    def __init__(self, hooks: dict[str, str], loaders: Any) -> None:
        self._hooks = hooks
        self._loaders = loaders

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._hooks:
            return None
        import importlib.util

        hook = self._hooks.pop(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._hooks[name] = hook
        if spec and spec.loader:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_hook(module: Any) -> None:
                execute(module)
                if module.__name__ == name:
                    getattr(self._loaders(), hook)(module)

            loader.exec_module = execute_and_hook
        return spec


def _import_the_jobs_own() -> None:
    """Import the sitecustomize that this one hides, if there is one."""
    own = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", own)


if __name__ == "sitecustomize":
    sys.path[:] = [entry for entry in sys.path if entry != _FOLDER]
    sys.meta_path.insert(0, _Finder(_HOOKS, _loaders))
    _import_the_jobs_own()
