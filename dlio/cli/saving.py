"""Workloads that a command writes, always to a new file."""

import os
from typing import Any

import yaml

from dlio.errors import UsageError, failed


def _taken(path: str) -> UsageError:
    return UsageError(f"{path} exists. Name a new file for the workload.")


def check_new(path: str) -> None:
    """Refuse, before long work, a name that `write_new` would refuse."""
    if os.path.lexists(path):
        raise _taken(path)
    if not os.access(os.path.dirname(path) or ".", os.W_OK):
        raise UsageError(f"cannot write {path}: its folder is missing or read-only.")


def write_new(path: str, text: str) -> None:
    try:
        with open(path, "x", encoding="utf-8") as out:
            out.write(text)
    except FileExistsError:
        raise _taken(path) from None
    except OSError as error:
        raise failed("write", path, error) from None


def write_workload(path: str, heading: str, keys: dict[str, Any]) -> None:
    write_new(path, f"# {' '.join(heading.split())}\n{yaml.dump(keys, None, _Dumper, sort_keys=False, width=100)}")


class _Dumper(yaml.SafeDumper):
    """Writes lists of plain values in brackets."""


def _list(dumper: yaml.SafeDumper, values: list[Any]) -> yaml.Node:
    plain = not any(isinstance(value, dict) for value in values)
    return dumper.represent_sequence("tag:yaml.org,2002:seq", values, flow_style=plain)


_Dumper.add_representer(list, _list)
