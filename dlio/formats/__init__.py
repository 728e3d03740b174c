"""Formats say where samples lie, decode them and write them. They move no bytes of their own."""

import importlib
import re

from dlio import plugins
from dlio.formats.base import Format
from dlio.workload.entry_points import instance

# Each is the module of that name, imported when it is used, with the file names that belong to it.
NAME_PATTERNS = {
    "tfrecord": re.compile(r"[.-]tfrec(ords?)?([.-].*)?$", re.IGNORECASE),
    "hdf5": re.compile(r"\.(h5|hdf5|hdf|he5)$", re.IGNORECASE),
    "npz": re.compile(r"\.npz$", re.IGNORECASE),
    "npy": re.compile(r"\.npy$", re.IGNORECASE),
    "csv": re.compile(r"\.[ct]sv(\.(gz|bz2|zip|xz))?$", re.IGNORECASE),
    "jpeg": re.compile(r"\.jpe?g$", re.IGNORECASE),
    "png": re.compile(r"\.png$", re.IGNORECASE),
    "indexed_binary": re.compile(r"\.indexed_binary$", re.IGNORECASE),
    "mmap_indexed_binary": re.compile(r"\.mmap_indexed_binary$", re.IGNORECASE),
    "parquet": re.compile(r"\.(parquet|parq|pq)$", re.IGNORECASE),
    "webdataset": re.compile(r"\.(tar(\.(gz|bz2|xz))?|tgz)$", re.IGNORECASE),
}


def format_named(name: str) -> Format:
    """Return the format that a workload calls `name`."""
    if name not in NAME_PATTERNS:
        from dlio.formats.plugin_adapter import adapted

        return adapted(name, instance("formats", name, plugins.Format))
    found: Format = importlib.import_module(f"dlio.formats.{name}").FORMAT
    return found
