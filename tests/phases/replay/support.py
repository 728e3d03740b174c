"""A job that makes real calls for pretended threads, and notes each outcome as a trace would."""

import os
from pathlib import Path

import numpy as np

import dlio
from dlio.phases.replay import checks
from dlio.traces.model import UNKNOWN, Events, Files, JobTrace, Op, Role, Thread

MILLISECOND = 1_000_000
CREATE = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
_COLUMNS = ("start_ns", "duration_ns", "op", "thread", "file", "offset", "requested", "result")


class Job:
    """Its files are in the folder `job`, which its trace calls /data. `thread` is the one that makes the next call."""

    def __init__(self, threads=1, *, forked=False, ranks=1):
        Path("job").mkdir(exist_ok=True)
        self.threads = [
            Thread("host", number % ranks, 100 + number * forked, 100 + number, 100 if number and forked else UNKNOWN)
            for number in range(threads)
        ]
        self.thread = 0
        self.now_ns = 0
        self.rows = []
        self.sizes = {}
        self._opened = {}

    def _file(self, name):
        path = name if name.startswith(("/", "..")) else f"/data/{name}"
        self.sizes.setdefault(path, UNKNOWN)
        return list(self.sizes).index(path)

    def note(self, op, name, offset=UNKNOWN, requested=UNKNOWN, result=0, duration_ns=100):
        """Add an event, and make no call."""
        self.rows.append((self.now_ns, duration_ns, op, self.thread, self._file(name), offset, requested, result))
        self.now_ns += duration_ns + 100

    def _call(self, op, name, call, offset=UNKNOWN, requested=UNKNOWN):
        try:
            result = call()
        except OSError as error:
            result = -error.errno
        self.note(op, name, offset, requested, result if isinstance(result, int) else 0)
        return result

    def open(self, name, flags=os.O_RDONLY):
        descriptor = self._call(Op.OPEN, name, lambda: os.open(f"job/{name}", flags), requested=flags)
        if descriptor < 0:
            return None
        self._opened[descriptor] = name
        self.sizes[f"/data/{name}"] = max(self.sizes[f"/data/{name}"], os.fstat(descriptor).st_size)
        return descriptor

    def close(self, descriptor):
        self._call(Op.CLOSE, self._opened.pop(descriptor), lambda: os.close(descriptor))

    def read(self, descriptor, offset, size):
        self._call(Op.READ, self._opened[descriptor], lambda: len(os.pread(descriptor, size, offset)), offset, size)

    def write(self, descriptor, offset, size):
        self._call(Op.WRITE, self._opened[descriptor], lambda: os.pwrite(descriptor, bytes(size), offset), offset, size)

    def sync(self, descriptor):
        self.note(Op.SYNC, self._opened[descriptor])

    def by_name(self, op, name):
        calls = {Op.STAT: os.stat, Op.MKDIR: os.mkdir, Op.RMDIR: os.rmdir, Op.UNLINK: os.unlink}
        call = calls.get(op, lambda path: len(os.listdir(path)) + 2)
        self._call(op, name, lambda: call(f"job/{name}"))

    def rename(self, name, new_name):
        self._call(Op.RENAME, name, lambda: os.rename(f"job/{name}", f"job/{new_name}"), self._file(new_name))

    def put(self, name, size):
        if (descriptor := self.open(name, CREATE)) is not None:
            self.write(descriptor, 0, size)
            self.close(descriptor)

    def get(self, name, size):
        if (descriptor := self.open(name)) is not None:
            self.read(descriptor, 0, size)
            self.close(descriptor)

    def trace(self, **more):
        events = Events.of(len(self.rows), **dict(zip(_COLUMNS, zip(*self.rows, strict=True), strict=False)))
        count = len(self.sizes)
        sizes = np.array(list(self.sizes.values()), np.int64)
        files = Files(list(self.sizes), sizes, np.zeros(count, np.int32), np.full(count, Role.DATA, np.uint8))
        return JobTrace("dlio", events, files, self.threads, **more)


def replay(trace, monkeypatch, **keys):
    """Return the result of a replay in the folder `replay`, at speed 0 unless a key says otherwise."""
    monkeypatch.setattr(checks, "open_trace", lambda paths: trace)
    keys = {f"replay.{name}": value for name, value in ({"trace": "job.trace", "speed": 0} | keys).items()}
    return dlio.run(dlio.load_workload(None, {"workflow.replay": True} | keys)).to_dict()


def sizes_below(folder):
    """The size of each file, and None for each folder."""
    paths = Path(folder).rglob("*")
    return {str(path.relative_to(folder)): None if path.is_dir() else path.stat().st_size for path in paths}
