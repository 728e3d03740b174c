"""All that a worker imports runs on Python 3.6, with NumPy and the framework alone."""

import ast
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import vermin

from dlio.compute.selection import _EXECUTORS
from dlio.workload.keys.real_model import RUNTIMES

ROOT = Path(__file__).parents[2]
ENTRIES = ["dlio.compute.worker.main", "dlio.compute.worker.server"]
ENTRIES += [f"dlio.compute.{module}" for name, (_, module, _) in _EXECUTORS.items() if name not in RUNTIMES]
MADE_BY_THE_SCRIPT = {"dlio", "dlio.compute", "dlio.redaction"}


def _path(module):
    path = ROOT / module.replace(".", "/")
    return path / "__init__.py" if path.is_dir() else path.with_suffix(".py")


class _AsRun(ast.NodeTransformer):
    """Leaves out what a worker never runs: annotations, and the blocks for the type checker."""

    def visit_If(self, node):
        return None if ast.unparse(node.test) == "TYPE_CHECKING" else self.generic_visit(node)

    def visit_ImportFrom(self, node):
        return None if node.module == "__future__" else node

    def generic_visit(self, node):
        for field in ("annotation", "returns"):
            if getattr(node, field, None):
                setattr(node, field, ast.Constant(None))
        return super().generic_visit(node)


def _imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module
            yield from (name for alias in node.names if _path(name := f"{node.module}.{alias.name}").exists())


@pytest.fixture(scope="module")
def portable():
    """The syntax tree of each of our modules that a worker can reach."""
    trees = {}
    waiting = list(ENTRIES)
    while waiting:
        module = waiting.pop()
        if module.startswith("dlio") and module not in {*trees, *MADE_BY_THE_SCRIPT}:
            trees[module] = _AsRun().visit(ast.parse(_path(module).read_text(), module, feature_version=(3, 6)))
            waiting += [*_imports(trees[module]), module.rpartition(".")[0]]
    return trees


def test_they_import_only_numpy_and_the_standard_library(portable):
    packages = {name.partition(".")[0] for tree in portable.values() for name in _imports(tree)}
    assert packages - sys.stdlib_module_names == {"dlio", "numpy"}


def test_they_use_nothing_newer_than_python_3_6(portable):
    needs = {module: vermin.detect(ast.unparse(tree))[1] for module, tree in portable.items()}
    assert {module: version for module, version in needs.items() if version > (3, 6)} == {}


def test_ruff_is_told_of_each(portable):
    listed = set()
    for pattern in tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["ruff"]["per-file-target-version"]:
        folder, _, names = pattern.removesuffix("}.py").partition("{")
        listed |= {(folder + name).replace("/", ".") for name in names.split(",")}
    assert listed == {module for module in portable if _path(module).name != "__init__.py"}


@pytest.mark.slow
def test_a_real_python_3_6_imports_each(portable, environments):
    """The frameworks that it lacks are mocks, since only the modules' own code is tried."""
    code = f"""
import importlib, runpy, sys, unittest.mock
assert sys.version_info[:2] == (3, 6)
runpy.run_path({str(_path(ENTRIES[0]))!r})["mount_dlio"]()
importlib.import_module("dlio.extras").need = unittest.mock.MagicMock()
print(len([importlib.import_module(name) for name in {list(portable)}]))
"""
    assert int(subprocess.check_output([environments("caffe"), "-I", "-c", code])) == len(portable)
