"""Opens a trace of any kind."""

import hashlib
import importlib
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from dlio.errors import UsageError, failed
from dlio.traces.model import JobTrace

_HEAD_BYTES = 64 << 10
# The module of each kind, and what a message calls it. Each module has `recognises(path, head) -> bool`, where `head`
# is the file's first bytes, and `read(paths) -> JobTrace`, where the paths are the files of one job.
_KINDS: dict[str, str] = {
    "dlio.traces.recorded": "what `dlio record` wrote",
    "dlio.traces.darshan": "Darshan's logs",
    "dlio.traces.dftracer": "DFTracer's .pfw files",
    "dlio.traces.strace": "strace's output",
}


def _kind_of(path: Path) -> str | None:
    try:
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
    except OSError as error:
        raise UsageError(str(failed("read", path, error))) from None
    return next((kind for kind in _KINDS if importlib.import_module(kind).recognises(path, head)), None)


def _distinct(files: list[Path]) -> list[Path]:
    """Leave out a file that is named twice, or is a copy of another. It would count as more epochs or more ranks."""
    real_paths = {os.path.realpath(file) for file in files}
    sizes = Counter(file.stat().st_size for file in files)
    distinct: dict[tuple[int, bytes], Path] = {}
    for file in files:
        if f"{os.path.realpath(file)}.gz" in real_paths:
            raise UsageError(f"{file} and {file}.gz seem to be the same trace. Name only one, or move the other away.")
        size = file.stat().st_size
        digest = b""
        if sizes[size] > 1:
            with file.open("rb") as opened:
                digest = hashlib.file_digest(opened, "sha256").digest()
        distinct.setdefault((size, digest), file)
    return list(distinct.values())


def open_trace(paths: str | os.PathLike[str] | Sequence[str | os.PathLike[str]]) -> JobTrace:
    """Read one job's trace from a file, from several, or from those in a folder that are traces."""
    named = [Path(paths)] if isinstance(paths, str | os.PathLike) else [Path(path) for path in paths]
    found: dict[str, list[Path]] = {}
    for path in named:
        inside = sorted(filter(Path.is_file, path.iterdir())) if path.is_dir() else [path]
        traces = [(kind, file) for file in inside if (kind := _kind_of(file))]
        if not traces:
            verb = "holds" if path.is_dir() else "is"
            raise UsageError(f"{path} {verb} no trace. dlio reads {', '.join(_KINDS.values())}.")
        for kind, file in traces:
            found.setdefault(kind, []).append(file)
    (kind, files), *others = found.items()
    if others:
        raise UsageError(f"{files[0]} and {others[0][1][0]} are traces of different kinds. Name those of one job.")
    trace: JobTrace = importlib.import_module(kind).read(_distinct(files))
    return trace
