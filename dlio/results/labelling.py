"""Changes the labels in a stored result, a capacity search or a mix, and nothing else in it."""

import json
import os
import stat
from collections.abc import Iterator, Mapping
from pathlib import Path

from dlio.atomic import replace_file
from dlio.documents import Json
from dlio.results.loading import read_json


def _workloads(document: object) -> Iterator[Json]:
    if not isinstance(document, dict) or not {"schema", "started"} <= document.keys():
        return
    if isinstance(document.get("workload"), dict):
        yield document["workload"]
    for tenant in document.get("tenants", ()):
        yield from _workloads(tenant.get("alone"))
        yield from _workloads(tenant.get("together"))


def can_take_labels(file: Path) -> bool:
    return next(_workloads(read_json(file)), None) is not None


def label(file: Path, labels: Mapping[str, str]) -> None:
    """Set some labels, and remove those that have no text. The file keeps its mode and its times."""
    document = read_json(file)
    is_changed = False
    for workload in _workloads(document):
        old = (workload.get("output") or {}).get("labels") or {}
        new = {name: text for name, text in (old | dict(labels)).items() if text or name not in labels}
        if new != old:
            workload["output"] = (workload.get("output") or {}) | {"labels": new}
            is_changed = True
    if is_changed:
        before = file.stat()
        # `json_text` would mask what looks like a secret, and nothing but the labels may change.
        replace_file(file, (json.dumps(document, indent=2) + "\n").encode(), stat.S_IMODE(before.st_mode))
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
