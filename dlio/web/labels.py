"""Labels results after the fact, as if `output.labels` had been set, so that reports and comparisons see them too."""

import json
import os
import stat
from collections.abc import Iterator, Mapping
from pathlib import Path

from dlio.api import load_workload
from dlio.atomic import replace_file, result_lock
from dlio.documents import Json
from dlio.errors import UsageError
from dlio.report.sweep_files import read_plan
from dlio.results.loading import read_json
from dlio.web.folder import inside


def _files(root: Path, path: Path) -> list[Path]:
    """Return the results that a row of the list stands for."""
    if not path.is_dir():
        return [path]
    plan = read_plan(path)
    folders = [path / "runs" / name for name in plan.runs] if plan else [path]
    return [inside(root, folder / "result.json") for folder in folders if (folder / "result.json").is_file()]


def _workloads(document: object) -> Iterator[Json]:
    if not isinstance(document, dict) or not {"schema", "started"} <= document.keys():
        return
    if isinstance(document.get("workload"), dict):
        yield document["workload"]
    for tenant in document.get("tenants", ()):
        yield from _workloads(tenant.get("alone"))
        yield from _workloads(tenant.get("together"))


def _label(file: Path, labels: Mapping[str, str]) -> None:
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


def set_labels(root: Path, names: list[str], labels: Mapping[str, str]) -> None:
    """Set some labels on each result. One with no text is removed. If any result cannot take them, none is changed."""
    load_workload(None, {f"output.labels.{name}": text or "none" for name, text in labels.items()})
    if any("***" in text for text in labels.values()):
        raise UsageError("a label cannot hold ***, which stands for a secret.")
    files: dict[Path, int] = {}  # with the inode of each
    for name in names:
        found = {file: file.stat() for file in _files(root, inside(root, name))}
        if not found or not all(list(_workloads(read_json(file))) for file in found):
            raise UsageError(f"{name} cannot be labelled: it holds no workload of dlio's.")
        for file, status in found.items():
            if not (status.st_mode & 0o222 and os.access(file, os.W_OK) and os.access(file.parent, os.W_OK)):
                raise UsageError(f"{name} cannot be labelled: it is read-only.")
            files[file] = status.st_ino
    for file, inode in files.items():
        with result_lock(file):
            if file.stat().st_ino != inode:
                raise UsageError(f"{file} has just been replaced. Reload the list, and label it again.")
            _label(file, labels)
