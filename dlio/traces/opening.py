"""Opens a trace of any kind."""

import importlib
import os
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
    trace: JobTrace = importlib.import_module(kind).read(files)
    return trace
