"""A sweep's folder: its locks, and which runs it already holds."""

import errno
import fcntl
import json
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from dlio.atomic import json_text, set_aside, write_atomically
from dlio.errors import UsageError
from dlio.meters.progress import log
from dlio.redaction import is_tagged, redact, redact_text
from dlio.report.dlbs import parameters_in
from dlio.study.sweep.planning import Experiment

Document = dict[str, Any]

VERSION = 1
_OF_THE_STEP = [f"exp.{name}" for name in ("phase", "dtype", "gpus", "data", "replica_batch", "num_batches")]


def read_json(path: Path) -> Document:
    """Return an empty document for a file that is missing or damaged."""
    with suppress(OSError, ValueError):
        return found if isinstance(found := json.loads(path.read_bytes()), dict) else {}
    return {}


def write_json(path: Path, document: Document) -> None:
    write_atomically(path, json_text(document))


def keep_and_write(path: Path, text: str) -> Path | None:
    """Write a file, and return where another that was there is kept: as NAME.1, which no report reads."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.exists() and not path.is_file():  # such as /dev/null
        path.write_text(text, "utf-8")
        return None
    kept = set_aside(path, path) if path.is_file() and path.read_bytes() != text.encode() else None
    write_atomically(path, text)
    return kept


def _try_lock(descriptor: int, how: int) -> bool | None:
    """Return whether the lock was had, or None on a mount that has no locks."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | how)
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        return None
    return True


@contextmanager
def _claimed(folder: Path) -> Iterator[None]:
    """Stand in for a lock with a file that names this process. Of two sweeps that start together, at most one stays."""
    host = socket.gethostname()
    own = folder / f".sweep-{os.getpid()}@{host}"
    own.touch()
    try:
        for other in set(folder.glob(".sweep-*@*")) - {own}:
            process, _, where = other.name.removeprefix(".sweep-").partition("@")
            if where != host or os.path.exists(f"/proc/{process}"):
                raise UsageError(
                    f"another sweep is at work in {folder}, on {where}. Wait for it, or name another with --output. "
                    f"If it was killed, remove {other}."
                )
            other.unlink(missing_ok=True)
        yield
    finally:
        own.unlink(missing_ok=True)


@contextmanager
def locked(folder: Path) -> Iterator[int]:
    """Yield a lock for each run's process to inherit. It outlives a killed sweep until that run has ended."""
    index = folder / "sweep.json"
    if os.path.lexists(index) and (read_json(index).get("version") != VERSION or "runs" not in read_json(index)):
        raise UsageError(f"{index} is not one that this release of dlio wrote. Name another folder with --output.")
    (folder / "runs").mkdir(parents=True, exist_ok=True)
    with (folder / ".sweep.lock").open("a") as own, (folder / ".run.lock").open("a") as inherited:
        is_locked = _try_lock(own.fileno(), fcntl.LOCK_NB)
        if is_locked is False:
            raise UsageError(f"another sweep is at work in {folder}. Wait for it, or name another with --output.")
        if _try_lock(inherited.fileno(), fcntl.LOCK_NB) is False:
            log.info("Waiting for the last run of an interrupted sweep to end.")
            _try_lock(inherited.fileno(), 0)
        with nullcontext() if is_locked else _claimed(folder):
            yield inherited.fileno()


def fresh(place: Path) -> None:
    """Make a run's folder. An attempt that started a process is kept."""
    if (place / "workload.yaml").exists():
        set_aside(place, place.parent.parent / "earlier" / place.name)
    place.mkdir(exist_ok=True)
    (place / "run.json").unlink(missing_ok=True)


def _logged(path: str | None) -> Document:
    return parameters_in(Path(path))[0] if path and os.path.isfile(path) else {}


def _masked_as_planned(run: Document, one: Experiment) -> Document:
    """The `run.json` of dlio 0.1.0 holds secrets."""
    tags = {name: value for name, value in one.parameters.items() if is_tagged(value)}
    message = run["message"] and redact_text(run["message"], foreign=True)
    return dict(redact(run | {"parameters": run["parameters"] | tags, "message": message}))


def finished(one: Experiment, place: Path) -> Document | None:
    """Return the `run.json` of an attempt that came to its own end, and all of whose files are there."""
    run = read_json(place / "run.json")
    if run.get("version") != VERSION or run.get("id") != one.id or not run.get("command"):
        return None
    limited = run["cause"] == "time_limit" and run["parameters"]["sweep.time_limit"] != one.setting("sweep.time_limit")
    lost = run["status"] == "ok" and read_json(place / "result.json").get("status") != "ok"
    # A run whose log could not be written has none to look for. A path with a secret in it is stored masked.
    logged = one.log if run["log"] == redact(one.log) else run["log"]
    unlogged = one.log and logged and _logged(logged).get("sweep.id") != one.id
    pairs = ((value, one.parameters.get(name)) for name, value in run["parameters"].items())
    other_secret = any(old != new and is_tagged(old) and is_tagged(new) for old, new in pairs)
    if limited or lost or unlogged or other_secret or run["cause"] == "killed":
        return None
    return _masked_as_planned(run, one)


def is_logged_elsewhere(one: Experiment, place: Path) -> bool:
    """Return whether `exp.log_file` tells of this experiment's success, under DLBS or in another sweep's folder."""
    if place.exists() or "results.time" not in (found := _logged(one.log)):
        return False
    if "sweep.id" in found:
        return bool(found["sweep.id"] == one.id)
    wanted = {name: one.setting(name) for name in _OF_THE_STEP} | one.stated
    logged = {name: value for name, value in wanted.items() if name.startswith("exp.")} | found
    measured = isinstance(found["results.time"], int | float) and found["results.time"] > 0
    return measured and all(str(logged.get(name)) == str(wanted[name]) for name in wanted if name != "exp.log_file")
