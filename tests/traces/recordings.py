"""Records real commands, and makes traces up."""

import subprocess
import sys
from pathlib import Path

import numpy as np

from dlio.traces.account import Account, ProcessUsage
from dlio.traces.model import UNKNOWN, Events, Files, JobTrace, Op, Thread
from dlio.traces.opening import open_trace
from dlio.traces.roles import roles_of
from dlio.traces.stored import Tables, write_trace

PROGRAMS = Path(__file__).with_name("programs")
RECORD = [sys.executable, "-m", "dlio", "record", "--output", "job.trace"]
MILLISECOND = 1_000_000


def python(code):
    return [sys.executable, "-S", "-c", code]


def record(*words, flags=(), before=(), status=0, **options):
    """Return the trace and the finished process."""
    line = [*before, *RECORD, *flags, "--", *words]
    done = subprocess.run(line, capture_output=True, text=True, timeout=200, **options)
    assert done.returncode == status, done.stderr
    return open_trace("job.trace"), done


def on(trace, path, *ops):
    """Return the events of these kinds on a file."""
    events = trace.events
    return events[(events.file == list(trace.files.paths).index(str(Path(path).absolute()))) & events.are(*ops)]


def made_up(rows, threads=None, usage=(), **account):
    """Return a recording of rows of (start, duration, op, thread, path or None, offset, requested, result)."""
    paths = list(dict.fromkeys(row[4] for row in rows if row[4]))
    numbers = {path: number for number, path in enumerate(paths)}
    columns = zip(*[(*row[:4], numbers.get(row[4], UNKNOWN), *row[5:]) for row in rows], strict=True)
    events = Events.of(len(rows), **dict(zip(vars(Events.of(0)), columns, strict=True)))
    events.sort()
    files = Files(paths, np.full(len(paths), 4096), np.zeros(len(paths), np.int32), roles_of(paths))
    read = int(events.result[events.op == Op.READ].sum())
    known = {"program": "python train.py", "is_finished": True, "file_system": "nfs4", "cores": 8}
    known |= {"data_bytes_read": read, "seen_bytes_read": read, "kernel_bytes_read": read, "static_programs": []}
    known |= {"has_batches": bool(events.are(Op.WAIT).any()), "processes": [ProcessUsage(**one) for one in usage]}
    flags = dict.fromkeys(("is_anonymous", "left_processes", "was_cut_in_storage"), False)
    whole = Account(**dict.fromkeys(Account.__dataclass_fields__, 0) | flags | known | account)
    return JobTrace("dlio", events, files, threads or [Thread("node7", 0, 10, 10)], account=whole)


def save(trace, path="job.trace"):
    with open(path, "wb") as out:
        write_trace(out, Tables(trace.files, trace.threads, trace.account), len(trace.events), [trace.events])
    return Path(path)
