"""Small files that are either whole or absent, also where many processes write to one folder."""

import json
import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

from dlio.errors import DlioError, failed
from dlio.redaction import redact

_POLL_SECONDS = 0.02
# A lock is held only for a few renames, so one that lasts is stale. The wait is counted in polls and not in seconds,
# because an outage of the file system stops the holder and the waiter alike.
_POLLS_UNTIL_STALE = 500


def json_text(document: Any) -> str:
    """Return a document as dlio prints and stores it, without its secrets."""
    return json.dumps(redact(document), indent=2) + "\n"


def create(path: str | Path, data: bytes, *, private: bool = False) -> None:
    """Write a file that must not exist yet. A `private` one is never readable by anyone but its owner."""
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if private else 0o666), "wb") as out:
        out.write(data)


@contextmanager
def _hidden_name(path: Path) -> Iterator[Path]:
    draft = path.with_name(f".{path.name[:200]}.{os.urandom(4).hex()}")
    try:
        yield draft
    except OSError as error:
        raise failed("write", path, error) from None
    finally:
        with suppress(OSError):
            draft.unlink()


@contextmanager
def _durable(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as out:
        yield out
        out.flush()
        os.fsync(out.fileno())


@contextmanager
def _draft(path: Path, content: str | bytes) -> Iterator[Path]:
    with _hidden_name(path) as draft:
        with _durable(draft) as out:
            out.write(content.encode() if isinstance(content, str) else content)
        yield draft


@contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    """Give a file to write, which takes the place of `path` once the block has ended well.

    At no moment may more people read it than `mode` and the umask allow.
    """
    with _hidden_name(path) as draft:
        with _durable(draft, mode) as out:
            yield out
        draft.replace(path)


def replace_file(path: Path, data: bytes, mode: int) -> None:
    """Replace a file at once with one that has just this mode, whatever the umask."""
    with replacing(path, mode) as out:
        os.fchmod(out.fileno(), mode)
        out.write(data)


def write_atomically(path: Path, content: str | bytes) -> None:
    """Write a file under a hidden name and rename it, so that it is never seen half written."""
    with _draft(path, content) as draft:
        draft.replace(path)


def _holder(lock: Path) -> tuple[int, int] | None:
    """Return what tells one holding of a lock from the next."""
    try:
        status = lock.stat()
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_mtime_ns


def _acquire(lock: Path) -> None:
    holder = None
    polls = 0
    while True:
        with suppress(FileExistsError):
            create(lock, b"")
            return
        time.sleep(_POLL_SECONDS)
        earlier = holder
        holder = _holder(lock)
        polls = polls + 1 if holder == earlier else 0
        if polls >= _POLLS_UNTIL_STALE:
            # Its holder was killed. The waiters take turns, or one could remove the lock that another has just taken.
            with _locked(lock.with_name(f"{lock.name}.stale")):
                if _holder(lock) == holder:
                    lock.unlink(missing_ok=True)


@contextmanager
def _locked(lock: Path) -> Iterator[None]:
    """Exclude other processes, on any host. Many shared file systems lack flock or hard links, but all have O_EXCL."""
    _acquire(lock)
    try:
        yield
    finally:
        with suppress(OSError):
            lock.unlink()


def result_lock(path: Path) -> AbstractContextManager[None]:
    """Keep a run from renaming or replacing a result, such as `result.json` or `result.2.json`."""
    return _locked(path.with_name(f".{path.name.partition('.')[0]}.lock"))


def _publish(folder: Path, drafts: Mapping[str, Path], names: tuple[str, ...]) -> None:
    with result_lock(folder / names[0]):
        if earlier := [name for name in names if os.path.lexists(folder / f"{name}.json")]:
            numbered = re.compile(rf"(?:{'|'.join(names)})\.(\d+)\.json")
            last = max((int(match[1]) for match in map(numbered.fullmatch, os.listdir(folder)) if match), default=0)
            for name in earlier:
                (folder / f"{name}.json").rename(folder / f"{name}.{last + 1}.json")
        for name, draft in drafts.items():
            draft.rename(folder / f"{name}.json")


def write_results(folder: Path, documents: Mapping[str, Any]) -> None:
    """Write each document as NAME.json. Those that are there become NAME.1.json and so on, all under one number.

    If there is room for the first documents only, they are kept.
    """
    drafts: dict[str, Path] = {}
    failure = None
    with ExitStack() as stack:
        try:
            for name, document in documents.items():
                drafts[name] = stack.enter_context(_draft(folder / f"{name}.json", json_text(document)))
        except DlioError as error:
            failure = error
        if drafts:
            _publish(folder, drafts, tuple(documents))
    if failure:
        raise failure


def set_aside(path: Path, place: Path) -> Path:
    """Move a file or a folder to the first of PLACE.1, PLACE.2 and so on that is free, and return that."""
    place.parent.mkdir(exist_ok=True)
    with _locked(place.with_name(f".{place.name}.lock")):
        return path.rename(next(name for number in count(1) if not os.path.lexists(name := f"{place}.{number}")))
