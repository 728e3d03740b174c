"""Libraries that the Makefile installs without their dependencies, which would take gigabytes."""

import importlib
import importlib.util
import sys
from types import SimpleNamespace

import pytest

FOLDER = f"{sys.prefix}/oracles"


def _without_its_init(package):
    """Let a package's modules be imported, without running what its `__init__.py` imports."""
    if package not in sys.modules:
        sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))


def _find(package):
    if FOLDER not in sys.path:
        sys.path.append(FOLDER)  # It comes last, since it also holds a package named `tests`.
    if not importlib.util.find_spec(package):
        pytest.skip(f"{package} is not installed: `make test` does that")


def megatron_datasets():
    """Return megatron-core's module for indexed datasets."""
    _find("megatron")
    return importlib.import_module("megatron.core.datasets.indexed_dataset")


def pydarshan():
    """Return PyDarshan, whose package also holds logs that Darshan wrote."""
    _find("darshan")
    return importlib.import_module("darshan")


def mosaic():
    """Return the classes of mosaicml-streaming that write and read local shards."""
    _find("streaming")
    _without_its_init("streaming")
    _without_its_init("streaming.base")
    return SimpleNamespace(
        MDSWriter=importlib.import_module("streaming.base.format").MDSWriter,
        LocalDataset=importlib.import_module("streaming.base.local").LocalDataset,
        StreamingDataset=importlib.import_module("streaming.base.dataset").StreamingDataset,
    )
