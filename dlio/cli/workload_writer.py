"""Workloads that a command writes, always to a new file."""

import math
import os
from collections.abc import Mapping
from typing import Any

import yaml

from dlio.atomic import create
from dlio.errors import UsageError, failed
from dlio.meters.progress import log
from dlio.redaction import holds_secret, redact_text
from dlio.workload import Parameters

_COMMENT_COLUMN = 36


def _exists_error(path: str) -> UsageError:
    return UsageError(f"{path} exists. Name a new file for the workload.")


def check_new(path: str) -> None:
    """Refuse, before long work, a name that `write_new` would refuse."""
    if os.path.lexists(path):
        raise _exists_error(path)
    if not os.access(os.path.dirname(path) or ".", os.W_OK):
        raise UsageError(f"cannot write {path}: its folder is missing or read-only.")


def write_new(path: str, text: str, keys: Parameters | None = None) -> None:
    """Write a new file. If the `keys` that `text` spells out hold a secret, only the file's owner may read it."""
    private = holds_secret(keys)
    try:
        create(path, text.encode(), private=private)
    except FileExistsError:
        raise _exists_error(path) from None
    except OSError as error:
        raise failed("write", path, error) from None
    if private:
        log.warning("%s holds a secret, so only you may read it. Keep it out of version control.", path)


def write_workload(path: str, heading: str, keys: Parameters) -> None:
    body = yaml.dump(keys, None, _Dumper, sort_keys=False, width=100)
    write_new(path, f"# {redact_text(' '.join(heading.split()))}\n{body}", keys)


def commented(keys: Parameters, comments: Mapping[str, str], section: str = "") -> str:
    """Return nested keys as YAML, each value on one line with the comment for its dotted key."""
    indent = "  " * section.count(".")
    lines = []
    for name, value in keys.items():
        if section + name in comments:
            spelt = yaml.safe_dump([value], default_flow_style=True, width=math.inf, sort_keys=False).strip()[1:-1]
            lines.append(f"{f'{indent}{name}: {spelt}':{_COMMENT_COLUMN}}  # {comments[section + name]}\n")
        else:
            lines.append(f"{indent}{name}:\n{commented(value, comments, f'{section}{name}.')}")
    return "".join(lines)


class _Dumper(yaml.SafeDumper):
    """Writes lists of plain values in brackets."""


def _represent_list(dumper: yaml.SafeDumper, values: list[Any]) -> yaml.Node:
    plain = not any(isinstance(value, dict) for value in values)
    return dumper.represent_sequence("tag:yaml.org,2002:seq", values, flow_style=plain)


_Dumper.add_representer(list, _represent_list)
