"""The figures and the verdict of jobs whose times are made up, and so are known."""

import os
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from dlio.traces.figures.result import job_result
from dlio.traces.model import Events, Op, Thread
from tests.support import answer, this_process
from tests.traces.recordings import MILLISECOND as MS
from tests.traces.recordings import made_up, save

_THREADS = [Thread("node7", 0, 10, 10), Thread("node7", 0, 11, 11, 10), Thread("node7", 0, 12, 12, 10)]


def _job(wait, *, op=Op.READ, size=4096, in_calls=0.9, cpu=0.1, first_wait=0, saving=0, evaluating=0, **account):
    """20 steps of 10 ms, fed by two workers. Times are in milliseconds."""
    rows = [(0, first_wait * MS, Op.EPOCH, 0, None, 0, 0, 0)]
    now = first_wait * MS
    for step in range(20):
        rows.append((now, wait * MS, Op.WAIT, 0, None, 0, 8, 0))
        for worker in (1, 2):
            rows.append((now, int(wait * MS * in_calls), op, worker, f"/data/{step}-{worker}", 0, size, size))
            rows.append((now + wait * MS, 0, Op.READ, worker, f"/data/{step}-{worker}", 4096, 1, 0))
        now += wait * MS
        extra = (saving + evaluating) * MS if step == 10 else 0
        rows.append((now, 10 * MS + extra, Op.STEP, 0, None, 0, 8, 0))
        if extra and saving:
            rows.append((now + MS, MS, Op.WRITE, 0, "/out/model.pt", 0, 1 << 20, 1 << 20))
            rows.append((now + 2 * MS, extra - MS, Op.CLOSE, 0, "/out/model.pt", 0, 0, 0))  # as on NFS
        elif extra:
            rows += [(now + MS, 0, Op.WAIT, 0, None, 1, 4, 0), (now + MS, extra, Op.STEP, 0, None, 1, 4, 0)]
        now += 10 * MS + extra
    usage = [
        {"host": "node7", "pid": pid, "seconds": 1, "cpu_seconds": cpu, "core_wait_seconds": 0} for pid in (11, 12)
    ]
    return made_up(rows, _THREADS, usage, **account)


def _report(trace):
    return answer("report", str(save(trace)), via=this_process)["runs"][0]


@pytest.mark.parametrize(
    ("job", "bound", "words"),
    [
        ({"wait": 0}, "compute", "The data kept up"),
        ({"wait": 10}, "storage", "loader's 2 readers spent 90% of that in calls"),
        ({"wait": 10, "op": Op.OPEN}, "storage", "to open and look up files"),
        ({"wait": 10, "file_system": "tmpfs", "size": 8 << 20}, "client", "came from memory"),
        ({"wait": 10, "file_system": "tmpfs"}, "storage", "4.5 ms on average"),
        ({"wait": 10, "in_calls": 0.1, "cpu": 0.9}, "client", "had or wanted a core for 90%"),
        ({"wait": 10, "in_calls": 0.1}, "client", "waited for something else"),
        ({"wait": 10, "in_calls": 0, "mapped_files": 40}, "storage", "cannot be seen"),
        ({"wait": 0, "first_wait": 100}, "client", "while the loader started"),
        ({"wait": 0, "saving": 200}, "checkpoint", "stood still for checkpoints for 50.0%"),
    ],
)
def test_the_verdict_names_the_cause(job, bound, words):
    run = _report(_job(**job))
    assert run["verdict.bound"] == bound
    assert words in run["verdict.text"]


def test_an_evaluation_inside_a_step_is_no_part_of_it():
    run = _report(_job(30, evaluating=500))
    assert run["train.compute_seconds"] == pytest.approx(0.2)
    assert run["train.au_percent"] == pytest.approx(25)
    assert run["train.samples_per_second"] == pytest.approx(200)
    assert run["evaluation.compute_seconds"] == pytest.approx(0.5)


def test_a_job_without_batches_has_its_reads_and_a_page():
    save(made_up([(0, 750 * MS, Op.READ, 0, "/data/a", 0, 4096, 4096)], seconds=1, program="<script>x"))
    (run,) = answer("report", ".", "--html", "job.html", via=this_process)["runs"]
    assert run["io.bytes_per_second"] == 4096
    assert "under way for 75%" in run["verdict.text"]
    assert "<script>x" not in Path("job.html").read_text()


def test_workers_that_persist_are_not_advised_again():
    assert "persist" not in _report(_job(0, first_wait=100))["verdict.text"]


def test_a_checkpoint_that_is_written_through_is_durable():
    assert not _report(_job(0, saving=200))["checkpoint.durable"]
    trace = _job(0, saving=200)
    trace.files.flags[:] = os.O_SYNC
    assert _report(trace)["checkpoint.durable"]


def test_the_calls_are_never_in_memory_twice():
    trace = _job(10)
    tracemalloc.start()
    try:
        reads = Events.of(1_000_000, start_ns=np.arange(1_000_000) * 300, duration_ns=400, op=Op.READ, result=9)
        trace.events = Events.joined([trace.events, reads])
        del reads
        trace.events.sort()
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.reset_peak()
        result = job_result(trace, trace.account)
        assert tracemalloc.get_traced_memory()[1] < 1.8 * held
    finally:
        tracemalloc.stop()
    assert result.io.reads == 1_000_080
    assert result.io.active_seconds == pytest.approx(0.3 + 5 * 0.009)
