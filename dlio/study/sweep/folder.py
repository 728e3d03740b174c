"""Reads and writes the files in a sweep's folder."""

import json
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TypeVar

from dlio.atomic import json_text, set_aside, write_atomically
from dlio.documents import adapter
from dlio.errors import DlioError
from dlio.results.loading import load_result
from dlio.results.models.run import RunResult
from dlio.study.sweep.documents import StoredRun, SweepIndex

_Stored = TypeVar("_Stored")


def parse_document(content: object, kind: type[_Stored]) -> _Stored:
    """Return parsed JSON as the dataclass `kind`, or raise ValueError."""
    checked: type = kind
    document: _Stored = adapter(checked).validate_python(content)
    return document


def read_stored(path: Path, kind: type[_Stored]) -> _Stored | None:
    """Return None for a file that is missing, damaged or of another version."""
    with suppress(OSError, ValueError):
        return parse_document(json.loads(path.read_bytes()), kind)
    return None


def write_stored(path: Path, document: StoredRun | SweepIndex) -> None:
    write_atomically(path, json_text(asdict(document)))


def read_run(run_folder: Path) -> StoredRun | None:
    return read_stored(run_folder / "run.json", StoredRun)


def read_result(run_folder: Path) -> RunResult | None:
    """Return a run's result, or None if that is missing or damaged. The run then counts as not finished."""
    with suppress(DlioError):
        if isinstance(result := load_result(run_folder / "result.json"), RunResult):
            return result
    return None


def reset_run_folder(run_folder: Path) -> None:
    """Make the folder for a new attempt. An earlier attempt that started a process moves to `earlier/`."""
    if (run_folder / "workload.yaml").exists():
        set_aside(run_folder, run_folder.parent.parent / "earlier" / run_folder.name)
    run_folder.mkdir(exist_ok=True)
    (run_folder / "run.json").unlink(missing_ok=True)


def keep_and_write(path: Path, text: str) -> Path | None:
    """Write a file. If a different one was there, keep it as NAME.1, which no report reads, and return that path."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.exists() and not path.is_file():  # such as /dev/null
        path.write_text(text, "utf-8")
        return None
    kept = set_aside(path, path) if path.is_file() and path.read_bytes() != text.encode() else None
    write_atomically(path, text)
    return kept
