"""The file that holds a trace of dlio's: a line with the version, and then frames.

A frame is its length, as a little-endian u32, and that many bytes of Zstandard with a checksum. The first frame is the
JSON of `_Heading`. Each later one is a block of events, in the order of their starts, and an empty frame ends the file.
A block brings the files that it is the first to name, so a file that is cut can be read up to its last whole frame.

A block is three u32 (events, new files, bytes of paths), the files' columns, their paths with a NUL after each, and the
events' columns. A column is little-endian, with the first bytes of all its values, then the second bytes, and so on:
that makes runs of the high bytes. `start_ns` and `file` hold the difference from the block's row before.
"""

import json
import os
import re
import struct
from collections.abc import Iterable, Iterator
from dataclasses import astuple, fields, replace
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import zstandard
from numpy.typing import NDArray

from dlio.documents import Model, means
from dlio.errors import DamagedError, UsageError
from dlio.traces.account import Account
from dlio.traces.model import UNKNOWN, Events, Files, Op, Role, Thread

VERSION = 1
FIRST_LINE = re.compile(rb"dlio trace (\d{1,9})( unfinished)?\n")

_LENGTH = struct.Struct("<I")
_COUNTS = struct.Struct("<III")
_FIRST_BLOCK_EVENTS = 256  # Blocks grow from this size, so that even a short trace is of use when it is cut.
_MOST_BLOCK_EVENTS = 1 << 15
_MOST_FRAME_BYTES = 1 << 30
_FILE_COLUMNS = {"size": np.int64, "flags": np.int32, "role": np.uint8}
_DIFFERENCED = ("start_ns", "file")
# Flags are stored with x86-64's numbers. These differ on aarch64.
_STORED_FLAGS = {os.O_DIRECT: 0o40000, os.O_DIRECTORY: 0o200000, os.O_NOFOLLOW: 0o400000}


class Tables(NamedTuple):
    """All of a recording but its events."""

    files: Files
    threads: list[Thread]
    account: Account


class _Heading(Model):
    most_events: int = means("No fewer than the blocks hold.")
    threads: list[tuple[str, int, int, int, int]] = means("The fields of each `Thread`.")
    account: Account = means("What else is known of the job.")


def _translated(flags: NDArray[Any], *, to_stored: bool) -> NDArray[Any]:
    pairs = [(own, stored) if to_stored else (stored, own) for own, stored in _STORED_FLAGS.items() if own != stored]
    result: NDArray[Any] = flags & ~sum({bit for pair in pairs for bit in pair})
    for source, target in pairs:
        result[(flags & source) != 0] |= target
    return result


def _with_flags(events: Events, *, to_stored: bool) -> Events:
    if all(own == stored for own, stored in _STORED_FLAGS.items()):
        return events
    translated = _translated(events.requested, to_stored=to_stored)
    return replace(events, requested=np.where(events.op == Op.OPEN, translated, events.requested))


def _planes(column: NDArray[Any]) -> bytes:
    return np.ascontiguousarray(column).view(np.uint8).reshape(-1, column.itemsize).T.copy().tobytes()


class _Numbering:
    """Numbers a trace's files in the order in which the blocks name them."""

    def __init__(self, files: int) -> None:
        self.numbers = np.full(files + 1, UNKNOWN, np.int32)  # UNKNOWN finds the last, which stays so.
        self._count = 0

    def add(self, files: NDArray[Any]) -> NDArray[Any]:
        """Number the files that are new, and return them."""
        unnumbered = files[(self.numbers[files] == UNKNOWN) & (files != UNKNOWN)]
        new: NDArray[Any] = unnumbered[np.sort(np.unique(unnumbered, return_index=True)[1])]
        self.numbers[new] = self._count + np.arange(len(new))
        self._count += len(new)
        return new


def _block(events: Events, files: Files, numbering: _Numbering) -> bytes:
    is_rename = events.op == Op.RENAME
    new = numbering.add(np.append(events.file, events.offset[is_rename]))
    offsets = events.offset.copy()
    offsets[is_rename] = numbering.numbers[offsets[is_rename]]
    events = replace(_with_flags(events, to_stored=True), file=numbering.numbers[events.file], offset=offsets)
    paths = os.fsencode("".join([f"{files.paths[file]}\0" for file in new.tolist()]))
    file_columns = (files.size[new], _translated(files.flags[new], to_stored=True), files.role[new])
    pieces = [_COUNTS.pack(len(events), len(new), len(paths)), *map(_planes, file_columns), paths]
    for field in fields(events):
        column = getattr(events, field.name)
        is_differenced = field.name in _DIFFERENCED
        pieces.append(_planes(np.diff(column, prepend=column.dtype.type(0)) if is_differenced else column))
    return b"".join(pieces)


def write_trace(out: BinaryIO, tables: Tables, most_events: int, blocks: Iterable[Events]) -> None:
    """Write a trace whose events come in `blocks`. Files that no event names are left out."""
    compressor = zstandard.ZstdCompressor(level=1, write_checksum=True)

    def write_frame(data: bytes) -> None:
        frame = compressor.compress(data)
        out.write(_LENGTH.pack(len(frame)) + frame)

    out.write(b"dlio trace %d\n" % VERSION)
    heading = _Heading(most_events=most_events, threads=list(map(astuple, tables.threads)), account=tables.account)
    write_frame(json.dumps(heading.to_json()).encode())
    numbering = _Numbering(len(tables.files))
    size = _FIRST_BLOCK_EVENTS
    for events in blocks:
        while len(events):
            write_frame(_block(events[:size], tables.files, numbering))
            events = events[size:]
            size = min(size + size // 4, _MOST_BLOCK_EVENTS)
    write_frame(b"")


def _frames(file: BinaryIO) -> Iterator[bytes]:
    """Yield the frames before the last. Raise ValueError at one that is cut or damaged."""
    decompressor = zstandard.ZstdDecompressor()
    size = os.fstat(file.fileno()).st_size
    while True:
        try:
            (length,) = _LENGTH.unpack(file.read(_LENGTH.size))
            frame = file.read(min(length, size))
            if len(frame) < length or not 0 <= zstandard.frame_content_size(frame) <= _MOST_FRAME_BYTES:
                raise ValueError("a frame's size is out of range")
            data = decompressor.decompress(frame)
        except (struct.error, zstandard.ZstdError) as error:
            raise ValueError(str(error)) from None
        if not data:
            return
        yield data


class _Reading:
    """The events and the files of the blocks so far."""

    def __init__(self, most_events: int, threads: int) -> None:
        empty = Events.of(0)
        # Only the pages that are filled take memory.
        self._events = Events(*(np.empty(most_events, getattr(empty, field.name).dtype) for field in fields(empty)))
        self._count = 0
        self._threads = threads
        self._paths: list[str] = []
        self._file_columns = [[np.empty(0, kind)] for kind in _FILE_COLUMNS.values()]

    def add(self, block: bytes) -> None:
        """Raise ValueError, and add nothing, if the block breaks the format."""
        if len(block) < _COUNTS.size:
            raise ValueError("a block is too short")
        count, new_files, path_bytes = _COUNTS.unpack_from(block)
        done = _COUNTS.size

        def take(length: int, kind: Any) -> NDArray[Any]:
            nonlocal done
            width = np.dtype(kind).itemsize
            planes = np.frombuffer(block, np.uint8, length * width, done).reshape(width, length)
            done += planes.size
            column: NDArray[Any] = np.stack(list(planes), axis=1).view(kind)
            return column.reshape(length)

        size, flags, role = (take(new_files, kind) for kind in _FILE_COLUMNS.values())
        paths = os.fsdecode(take(path_bytes, np.uint8).tobytes()).split("\0")[:-1]
        events = Events(*(take(count, getattr(self._events, field.name).dtype) for field in fields(self._events)))
        for name in _DIFFERENCED:
            np.cumsum(getattr(events, name), out=getattr(events, name))
        files = len(self._paths) + new_files
        ranges = [
            (role, 0, len(Role)),
            (events.op, 0, len(Op)),
            (events.thread, 0, self._threads),
            (events.file, UNKNOWN, files),
            (events.file[events.op < Op.EPOCH], 0, files),
            (events.offset[events.op == Op.RENAME], 0, files),
            (events.duration_ns, 0, 1 << 62),
        ]
        is_in_range = all(((least <= column) & (column < end)).all() for column, least, end in ranges)
        if not is_in_range or len(paths) != new_files or self._count + count > len(self._events):
            raise ValueError("a block's numbers are out of range")
        events = _with_flags(events, to_stored=False)
        for field in fields(events):
            getattr(self._events, field.name)[self._count : self._count + count] = getattr(events, field.name)
        self._count += count
        self._paths += paths
        for pieces, column in zip(self._file_columns, (size, _translated(flags, to_stored=False), role), strict=True):
            pieces.append(column)

    def events(self) -> Events:
        return self._events[: self._count]

    def files(self) -> Files:
        return Files(self._paths, *map(np.concatenate, self._file_columns))


def read_trace(path: Path) -> tuple[Tables, Events, int | None]:
    """Return what a file holds and, if it is cut or damaged, the offset at which reading stopped."""
    with path.open("rb") as file:
        line = FIRST_LINE.match(file.readline(64))
        if not line or int(line[1]) != VERSION:
            raise UsageError(f"{path} is a trace in a later format than this dlio reads. Upgrade dlio.")
        frames = _frames(file)
        try:
            heading = _Heading.from_json(json.loads(next(frames, b"")))
            reading = _Reading(heading.most_events, len(heading.threads))
        except (ValueError, MemoryError):
            raise DamagedError(f"{path} is a trace that is cut or damaged before its first event.") from None
        stopped: int | None = file.tell()
        try:
            for block in frames:
                reading.add(block)
                stopped = file.tell()
            stopped = None
        except ValueError:
            pass
    threads = [Thread(*values) for values in heading.threads]
    return Tables(reading.files(), threads, heading.account), reading.events(), stopped
