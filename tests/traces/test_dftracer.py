"""DFTracer's files, in the forms that its versions write."""

import json
from pathlib import Path

import pytest

from dlio.errors import UsageError
from dlio.traces.model import Op
from dlio.traces.opening import open_trace


def write(name, pid, events, phases=("X", "M"), end=""):
    lines = []
    for time, (call, category, arguments) in enumerate(events):
        phase = phases[call in ("FH", "PR", "CM")]
        event = {"name": call, "cat": category, "pid": pid, "tid": pid, "ts": pid + time, "dur": 1, "ph": phase}
        lines.append(json.dumps(event | {"args": arguments}) + end + "\n")
    Path(name).write_text("".join(lines))


@pytest.mark.parametrize(("phases", "key", "end"), [(("X", "M"), 2**64 - 1, ""), ((1, 4), "ea9d47b5", ",")])
def test_a_forked_worker_uses_its_parents_names(phases, key, end):
    named = {"fhash": key}
    parent = [
        ("start", "dftracer", {"ppid": 1}),
        ("PR", "dftracer", {"name": "rank", "value": "3"}),
        ("FH", "dftracer", {"name": "/d/x", "value": key}),
        ("end", "dftracer", {}),
    ]
    child = [
        ("start", "dftracer", {"ppid": 100}),
        ("open64", "POSIX", named | {"flags": 0}),
        ("read", "POSIX", named | {"count": 50, "ret": 50}),
        ("read", "POSIX", named | {"count": 50, "ret": 20}),
        ("lseek64", "POSIX", named | {"offset": 0, "whence": 2, "ret": 900}),
        ("read", "POSIX", named | {"count": 5, "ret": 5}),
        ("fseek", "STDIO", named | {"offset": 100, "whence": 0, "ret": 0}),
        ("fread", "STDIO", named | {"count": 10, "size": 8, "ret": 10}),
    ]
    write("b.pfw", 100, parent, phases, end)
    write("a.pfw", 200, child, phases, end)
    trace = open_trace(".")
    reads = trace.events[trace.events.op == Op.READ]
    assert list(zip(reads.offset, reads.result, strict=True)) == [(0, 50), (50, 20), (900, 5), (100, 80)]
    assert list(trace.files.paths) == ["/d/x"]
    assert {thread.rank for thread in trace.threads} == {3}
    assert not trace.notes


def test_damaged_lines_are_named_and_left_out():
    read = ("pread", "POSIX", {"fname": "/d/x", "offset": 0, "count": 5, "ret": 5})
    write("a.pfw", 1, [read, ("pread", "POSIX", {"fname": "/d/x", "ret": 10**30}), read])
    trace = open_trace("a.pfw")
    assert len(trace.events) == 2
    assert "first line 2" in trace.notes[0]


def test_a_trace_without_metadata_names_the_variable():
    write("a.pfw", 1, [("read", "POSIX", {})])
    with pytest.raises(UsageError, match="DFTRACER_INC_METADATA=1"):
        open_trace("a.pfw")
