"""A rank's spans, streamed to a file in Chrome's trace format, which Perfetto opens."""

import json
import os
import re
import threading
import time
from contextlib import suppress
from pathlib import Path

from dlio._native.paths import Paths
from dlio._native.spans import Spans, Track
from dlio.cluster import Cluster
from dlio.errors import failed
from dlio.redaction import holds_secret, redact_text
from dlio.threads import start_thread

VERSION = 1
OPENING = b"["
ENDING = b"\n]\n"
_TEXT_BYTES = 256 << 10  # spelt at once, and written while they are in the CPU's cache
_FLUSH_SECONDS = 0.025
_CLOCK_ROUNDS = 16
_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')


def _redacted(string: re.Match[str]) -> str:
    return json.dumps(redact_text(json.loads(string[0]))) if "/" in string[0] else string[0]


def offset_bounds(own: list[tuple[int, int]], first: list[tuple[int, int]]) -> tuple[int, int]:
    """Return what rank 0's clock is ahead of this rank's, at least and at most.

    Each list has when a rank entered and left the same barriers. Neither can leave one before the other has entered.
    """
    pairs = list(zip(own, first, strict=True))
    return max(theirs[0] - ours[1] for ours, theirs in pairs), min(theirs[1] - ours[0] for ours, theirs in pairs)


class Trace:
    """Every rank makes one. Its file is whole JSON after each write, so even a killed run leaves it readable.

    A write that fails ends the trace and not the run, and leaves a warning in `failure`.
    """

    def __init__(self, path: Path, cluster: Cluster) -> None:
        self.path = path
        self._cluster = cluster
        self._spans = Spans(cluster.rank, cluster.size)
        self.failure: str | None = None
        self.clock_error_seconds = 0.0
        self._has_secret_paths = False
        self._latest_paths: Paths | None = None
        self._origin_ns, unix_seconds = cluster.first(lambda: (time.monotonic_ns(), time.time()))
        self._spans.shift_ns = -self._origin_ns
        self.align()
        self._tracks: dict[str, int] = {}
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._size = 0
        self._unwritten: list[bytes] = []
        try:
            os.makedirs(path.parent, exist_ok=True)
            self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        except OSError as error:
            raise failed("create", path, error) from None
        name = f"rank {cluster.rank} on {cluster.hosts[cluster.rank]}"
        self._write(OPENING + self._note("process_name", name=name, schema=VERSION, unix_seconds=unix_seconds))
        self._local = threading.local()
        self.steps = self.track("steps")
        self._local.track = self.steps
        self._thread = start_thread("trace", self._serve)

    def _note(self, kind: str, track: int = 0, **arguments: object) -> bytes:
        ids = {"pid": self._cluster.rank, "tid": self._spans.thread_id(track)}
        return json.dumps({"name": kind, "ph": "M", **ids, "args": arguments}).encode()

    def align(self) -> None:
        """Set this rank's clock by rank 0's. Every rank calls this. One that may be right, as on its host, stays."""
        cluster = self._cluster
        rounds = []
        for _ in range(_CLOCK_ROUNDS):
            entered = time.monotonic_ns()
            cluster.sync()
            rounds.append((entered, time.monotonic_ns()))
        least, most = offset_bounds(rounds, cluster.first(lambda: rounds))
        offset = self._spans.shift_ns + self._origin_ns
        if not least <= offset <= most:
            offset = (least + most) // 2
        self._spans.shift_ns = offset - self._origin_ns
        if offset:
            self.clock_error_seconds = max(self.clock_error_seconds, (offset - least) / 1e9, (most - offset) / 1e9)

    def _note_paths(self, paths: Paths) -> None:
        """Redacting is too slow for every trace, so it begins when some paths are found to hold a secret."""
        self._has_secret_paths = self._has_secret_paths or holds_secret(paths[0])
        self._latest_paths = paths

    def track(self, name: str | None = None, paths: Paths | None = None) -> Track:
        """Return the track of that name, or the calling thread's. Tracks are numbered as they are first asked for."""
        name = name or threading.current_thread().name.removeprefix("dlio-")
        if paths:
            self._note_paths(paths)
        with self._lock:
            if name not in self._tracks:
                self._tracks[name] = len(self._tracks)
                self._unwritten.append(b",\n" + self._note("thread_name", self._tracks[name], name=name))
        return Track(self._spans, self._tracks[name], paths)

    def _own_track(self) -> Track:
        track: Track | None = getattr(self._local, "track", None)
        if track is None:
            track = self.track()
            self._local.track = track
        return track

    def span(self, name: str, began: float, ended: float) -> None:
        """Add a span of the calling thread's. Times are by `time.perf_counter`."""
        self._own_track().span(name, began, ended)

    def request(
        self, name: str, began: float, ended: float, paths: Paths, file: int, offset: int = 0, size: int = -1
    ) -> None:
        """The same, for a call on one of `paths`. Only a call that moves bytes has an offset and a size."""
        if paths is not self._latest_paths:
            self._note_paths(paths)
        self._own_track().span(name, began, ended, paths, file, offset, size)

    def _write(self, events: bytes | memoryview) -> None:
        if self.failure or not events:
            return
        try:
            done = os.pwritev(self._file, (events, ENDING), self._size)
            while done < len(events) + len(ENDING):  # the next call says why
                done += os.pwrite(self._file, b"".join((events, ENDING))[done:], self._size + done)
            self._size += len(events)
        except OSError as error:
            self.failure = f"The trace ends early: {failed('write', self.path, error)}"
            with suppress(OSError):
                os.ftruncate(self._file, self._size)
                os.pwrite(self._file, ENDING if self._size else OPENING + ENDING, self._size)

    def _serve(self) -> None:
        text = bytearray(_TEXT_BYTES)
        over = False
        while not over:
            over = self._closing.wait(_FLUSH_SECONDS)
            count = _TEXT_BYTES
            while count > _TEXT_BYTES // 2:
                with self._lock:
                    notes = b"".join(self._unwritten)
                    self._unwritten = []
                self._write(notes)
                events = memoryview(text)[: (count := self._spans.take(text))]
                if self._has_secret_paths:
                    self._write(_JSON_STRING.sub(_redacted, str(events, "utf-8", "replace")).encode())
                else:  # a file's name need not be UTF-8
                    self._write(events if text.isascii() else str(events, "utf-8", "replace").encode())
        self._spans.closed = True

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        try:
            os.close(self._file)
        except OSError as error:
            self.failure = self.failure or f"The trace may end early: {failed('write', self.path, error)}"
