"""Formats say where samples lie, decode them and write them. They move no bytes of their own."""

import importlib

from dlio.formats.format import Format
from dlio.workload.entry_points import instance
from dlio.workload.keys.dataset import FORMAT_TRAITS


def format_named(name: str) -> Format:
    """Return the format that a workload calls `name`. A built-in format's module is imported only now."""
    if name not in FORMAT_TRAITS:
        from dlio import plugins
        from dlio.formats.plugin_adapter import adapted

        return adapted(name, instance("formats", name, plugins.Format))
    found: Format = importlib.import_module(f"dlio.formats.{name}").FORMAT
    return found
