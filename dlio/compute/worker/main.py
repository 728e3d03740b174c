"""The worker's script. It imports dlio's portable modules from their source files, since dlio is not installed here.

pyproject.toml lists those modules. They run on Python 3.6, and import only NumPy, the framework and each other.
"""

import ast
import importlib
import os
import sys
from importlib.machinery import SOURCE_SUFFIXES, FileFinder, SourceFileLoader
from types import ModuleType
from typing import Any

_FOLDER = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(os.path.dirname(_FOLDER))


class _WithoutAnnotations(SourceFileLoader):
    """Leaves annotations unevaluated, as `from __future__ import annotations` does from Python 3.7 on.

    It writes no bytecode, since the files belong to another Python's installation.
    """

    def get_code(self, fullname: str) -> Any:
        tree = ast.parse(self.get_data(self.path), self.path)
        tree.body = [node for node in tree.body if getattr(node, "module", None) != "__future__"]
        for node in ast.walk(tree):
            for field in ("annotation", "returns"):
                if getattr(node, field, None):
                    setattr(node, field, ast.parse("None", mode="eval").body)
        return compile(tree, self.path, "exec", dont_inherit=True)


def _finder(folder: str) -> FileFinder:
    if folder != _PACKAGE and not folder.startswith(_PACKAGE + os.sep):
        raise ImportError(folder)  # which leaves the folder to Python's own finders
    return FileFinder(folder, (_WithoutAnnotations, SOURCE_SUFFIXES))


def mount_dlio() -> None:
    """Make the portable modules importable, and none of the packages that are installed beside dlio."""
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != os.path.realpath(_FOLDER)]
    sys.path_hooks.insert(0, _finder)
    sys.path_importer_cache.clear()
    # These packages' own `__init__.py` are for dlio's Python.
    for name, folder in (("dlio", _PACKAGE), ("dlio.compute", os.path.dirname(_FOLDER))):
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__path__ = [folder]
    # dlio knows the secrets, and removes them from whatever a worker says.
    sys.modules["dlio.redaction"] = ModuleType("dlio.redaction")
    vars(sys.modules["dlio.redaction"])["redact_text"] = str


if __name__ == "__main__":
    descriptors = [int(word) for word in sys.argv[1:]]
    del sys.argv[1:]  # a user's module may read the command line
    mount_dlio()
    try:
        server = importlib.import_module("dlio.compute.worker.server")
    except ImportError as error:  # it lacks NumPy, and a traceback would only hide that
        sys.exit(str(error))
    server.serve(descriptors)
