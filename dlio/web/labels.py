"""Labels results after the fact, as if `output.labels` had been set, so that reports and comparisons see them too."""

import os
from collections.abc import Mapping
from pathlib import Path

from dlio.api import load_workload
from dlio.atomic import result_lock
from dlio.errors import UsageError
from dlio.report.sweep_files import read_plan
from dlio.results.labelling import can_take_labels, label
from dlio.web.folder import inside


def _files(root: Path, path: Path) -> list[Path]:
    """Return the results that a row of the list stands for."""
    if not path.is_dir():
        return [path]
    plan = read_plan(path)
    folders = [path / "runs" / name for name in plan.runs] if plan else [path]
    return [inside(root, folder / "result.json") for folder in folders if (folder / "result.json").is_file()]


def set_labels(root: Path, names: list[str], labels: Mapping[str, str]) -> None:
    """Set some labels on each result. One with no text is removed. If any result cannot take them, none is changed."""
    load_workload(None, {f"output.labels.{name}": text or "none" for name, text in labels.items()})
    if any("***" in text for text in labels.values()):
        raise UsageError("a label cannot hold ***, which stands for a secret.")
    files: dict[Path, int] = {}  # with the inode of each
    for name in names:
        found = {file: file.stat() for file in _files(root, inside(root, name))}
        if not found or not all(map(can_take_labels, found)):
            raise UsageError(f"{name} cannot be labelled: it holds no workload of dlio's.")
        for file, status in found.items():
            if not (status.st_mode & 0o222 and os.access(file, os.W_OK) and os.access(file.parent, os.W_OK)):
                raise UsageError(f"{name} cannot be labelled: it is read-only.")
            files[file] = status.st_ino
    for file, inode in files.items():
        with result_lock(file):
            if file.stat().st_ino != inode:
                raise UsageError(f"{file} has just been replaced. Reload the list, and label it again.")
            label(file, labels)
