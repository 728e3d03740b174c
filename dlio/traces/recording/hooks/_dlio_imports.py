"""Waits for a job to import PyTorch's DataLoader or tf.data. Until then, nothing else is imported or changed."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False  # Importing `typing` would slow the start of every Python of the job.
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from typing import Any

# The function of `_dlio_loaders.py` that is given each of these modules.
_HOOKS = {"torch.utils.data.dataloader": "hook_torch", "tensorflow.python.data.ops.iterator_ops": "hook_tf_data"}


def _loaders() -> Any:
    """Import `_dlio_loaders.py`, whose folder is no longer on the path."""
    import importlib.util

    name = "_dlio_loaders"
    if name not in sys.modules:
        spec: Any = importlib.util.spec_from_file_location(name, f"{os.path.dirname(__file__)}/{name}.py")
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        sys.modules[name] = module
    return sys.modules[name]


def _hook(function: str, module: Any) -> None:
    try:
        getattr(_loaders(), function)(module)
    except Exception as error:  # The job matters more than its batches' times.
        print(f"dlio: warning: The batches of {module.__name__} cannot be recorded: {error!r}.", file=sys.stderr)


class _Finder:
    """Lets the other finders find a module, and hooks it once it has run."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _HOOKS:
            return None
        import importlib.util

        function = _HOOKS.pop(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            _HOOKS[name] = function
        loader: Any = spec and spec.loader
        if hasattr(loader, "exec_module"):
            execute = loader.exec_module

            def execute_and_hook(module: Any) -> None:
                execute(module)
                if module.__name__ == name:
                    _hook(function, module)

            loader.exec_module = execute_and_hook
        return spec


def watch() -> None:
    sys.meta_path.insert(0, _Finder())
