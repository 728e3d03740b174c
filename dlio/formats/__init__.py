"""Formats say where samples lie, decode them and write them. They move no bytes of their own."""

import importlib
import re

from dlio.formats.base import Format

# Each is the module of that name, imported when it is used, with the file names that belong to it.
NAME_PATTERNS = {
    "tfrecord": re.compile(r"[.-]tfrec(ords?)?([.-].*)?$", re.IGNORECASE),
    "hdf5": re.compile(r"\.(h5|hdf5|hdf|he5)$", re.IGNORECASE),
    "npz": re.compile(r"\.npz$", re.IGNORECASE),
    "csv": re.compile(r"\.csv(\.(gz|bz2|zip|xz))?$", re.IGNORECASE),
}


def format_named(name: str) -> Format:
    """Return the format that a workload calls `name`."""
    found: Format = importlib.import_module(f"dlio.formats.{name}").FORMAT
    return found
