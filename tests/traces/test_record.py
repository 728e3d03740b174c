"""`dlio record` as the job and its user see it."""

import os
import random
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from dlio.traces.model import WRITE_BACK, Op
from dlio.traces.opening import open_trace
from dlio.traces.stored import _frames
from tests.support import answer, launcher, this_process
from tests.traces.recordings import PROGRAMS, RECORD, on, python, record

_WAITS_FOR_SIGNALS = """
import os, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
open("sample").read()
print(os.getpid(), flush=True)
signal.sigwait([signal.SIGTERM])
sys.exit(8 if signal.sigtimedwait([signal.SIGTERM], 0.5) else 7)
"""


@pytest.fixture(autouse=True)
def _sample(_own_folder_and_no_leaks):
    Path("sample").write_text("the content of a sample")


def _start(*flags):
    """Return the recorder, and the job's pid once it waits."""
    line = [*RECORD, *flags, "--", *python(_WAITS_FOR_SIGNALS)]
    recorder = subprocess.Popen(line, stdout=subprocess.PIPE, start_new_session=True)
    with recorder.stdout:
        return recorder, int(recorder.stdout.readline())


def _stored_text():
    with open("job.trace", "rb") as file:
        file.readline()
        return b"".join(_frames(file))


def test_the_streams_the_status_and_the_environment_are_the_jobs():
    script = 'cat; cat sample >&2; echo "$LD_PRELOAD $OPENBLAS_NUM_THREADS$LC_CTYPE$OWN"; exit 3'
    variables = {
        "PATH": os.defpath,
        "PYTHONPATH": os.getenv("PYTHONPATH", ""),
        "LD_PRELOAD": "libm.so.6",
        "OWN": "zebra",
    }
    trace, done = record("sh", "-c", script, "--json", "--password", "okapi", status=3, input="in\n", env=variables)
    assert done.stdout.startswith("in\n/")
    assert done.stdout.endswith(".so:libm.so.6 zebra\n")
    assert done.stderr.startswith("the content of a sample")
    assert trace.notes == ["The job ended with exit status 3."]
    assert sorted(os.listdir()) == ["job.trace", "sample"]
    assert not [word for word in (b"zebra", b"okapi", b"content of") if word in _stored_text()]


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_reaches_the_job_once(send):
    recorder, _ = _start()
    send(recorder.pid, signal.SIGTERM)
    assert recorder.wait(60) == 7


def test_a_killed_job_leaves_a_whole_trace():
    recorder, job = _start()
    os.kill(job, signal.SIGKILL)
    assert recorder.wait(60) == -signal.SIGKILL
    trace = open_trace("job.trace")
    assert on(trace, "sample", Op.READ).result.sum() == 23
    assert "signal 9" in trace.notes[0]


def test_a_killed_recorder_ends_its_job_and_leaves_a_usable_trace():
    recorder, job = _start()
    recorder.kill()
    recorder.wait()
    deadline = time.monotonic() + 30
    while subprocess.run(["grep", "-qs", "State:.[^Z]", f"/proc/{job}/status"]).returncode == 0:
        assert time.monotonic() < deadline
    assert "unfinished" in answer("export", "job.trace", "--output", "whole.trace", via=this_process)["warnings"][0]
    for trace in map(open_trace, ("job.trace", "whole.trace")):
        assert trace.is_cut
        assert on(trace, "sample", Op.READ).result.sum() == 23


def test_a_killed_anonymous_recording_leaves_no_name():
    recorder, _ = _start("--anonymous")
    os.killpg(recorder.pid, signal.SIGKILL)
    recorder.wait()
    deadline = time.monotonic() + 100
    while sorted(os.listdir()) != ["job.trace", "sample"]:
        assert time.monotonic() < deadline
        time.sleep(0.02)
    assert open_trace("job.trace").account.data_bytes_read == 23
    assert b"sample" not in _stored_text()


def test_a_fault_of_the_recorder_spares_the_job():
    code = "import sys; sys.modules['numpy'] = None; from dlio.cli.record import main; sys.exit(main(sys.argv[1:]))"
    line = [sys.executable, "-c", code, "-o", "job.trace", "sh", "-c", "sleep 0.2; cat sample"]
    done = subprocess.run(line, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "the content of a sample")
    assert on(open_trace("job.trace"), "sample", Op.READ).result.sum() == 23


def test_the_search_for_programs_and_modules_is_no_data():
    Path("code").mkdir()
    Path("code/job.py").write_text(
        "import csv, os; os.path.exists(''); os.path.exists('absent'); os.listdir(); open('sample').read()"
    )
    Path("start").write_text(f"PATH=$PWD/tools:$PATH; cat /dev/null; {sys.executable} code/job.py")  # It has no `#!`.
    Path("start").chmod(0o755)
    trace, _ = record("./start")
    calls = trace.events[trace.on_data()]
    assert {os.path.relpath(trace.files.paths[file]) for file in calls.file} == {".", "absent", "sample", "start"}
    assert on(trace, ".", Op.STAT).result.min(initial=0) == 0


def test_write_back_is_no_sync_and_a_hole_is_no_allocation():
    code = (
        "import ctypes, os; libc = ctypes.CDLL(None); size = ctypes.c_int64; fd = os.open('new', os.O_CREAT | 1);"
        "os.write(fd, bytes(1 << 20)); libc.sync_file_range(fd, size(0), size(4096), 2);"
        "assert libc.fallocate(fd, 3, size(0), size(1 << 21)) == 0"
    )
    trace, _ = record(*python(code))
    assert not len(on(trace, "new", Op.SYNC, Op.DATASYNC))
    assert on(trace, "new", Op.ADVISE, Op.ALLOCATE).result.tolist() == [WRITE_BACK | 2, 3]
    section = answer("replay", "job.trace", "--folder", "there", "--keep-files", via=this_process)["replay"]
    status = os.stat(section["folder"] + os.path.abspath("new"))
    assert (status.st_size, status.st_blocks, section["calls_differed"]) == (1 << 20, 0, 0)


@pytest.mark.parametrize("taken", ["job.trace", "job.trace.parts"])
def test_nothing_is_overwritten(taken):
    Path(taken).write_text("mine")
    done = subprocess.run([*RECORD, "touch", "ran"], capture_output=True, text=True)
    assert done.returncode == 2
    assert taken in done.stderr
    assert sorted(os.listdir()) == [taken, "sample"]
    assert Path(taken).read_text() == "mine"


def test_a_command_that_is_missing_leaves_nothing():
    done = subprocess.run([*RECORD, "--", "no-such-command"], capture_output=True, text=True)
    assert (done.returncode, os.listdir()) == (127, ["sample"])
    assert "cannot run no-such-command" in done.stderr


def test_a_job_goes_on_when_its_log_cannot_grow():
    code = (
        "import os, resource, signal; signal.signal(signal.SIGXFSZ, signal.SIG_DFL);"
        f"resource.setrlimit({resource.RLIMIT_FSIZE}, (500_000, 500_000)); fd = os.open('sample', 0);"
        "print(sum(len(os.pread(fd, 1, 0)) for _ in range(20_000)))"
    )
    trace, done = record(*python(code))
    assert done.stdout == "20000\n"
    assert trace.is_cut
    assert 5000 < len(on(trace, "sample", Op.READ)) < 20_000
    assert "could not be written" in trace.notes[0]
    assert trace.account.lost_events - (20_000 - len(on(trace, "sample", Op.READ))) in range(10)


def test_the_jobs_own_sitecustomize_runs_and_its_path_is_as_it_was():
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("OWN = 1")
    code = "import sys, sitecustomize; print(sitecustomize.OWN, sys.path)"
    line = ["env", "PYTHONPATH=site", sys.executable, "-c", code]
    assert record(*line)[1].stdout == subprocess.run(line, capture_output=True, text=True, check=True).stdout


def test_anonymous_leaves_no_name():
    Path("zebra/train").mkdir(parents=True)
    Path("zebra/train/okapi.jane.jpg").write_text("x")
    Path("zebra.sh").write_text("cat zebra/train/*")
    trace, _ = record("sh", "zebra.sh", flags=["--anonymous"])
    names = (b"zebra", b"okapi", b"jane", os.uname().nodename.encode() + b'"', Path.cwd().name.encode())
    assert not [name for name in names if name in _stored_text()]
    assert [path for path in trace.files.paths if path.endswith("/train/0.jpg")]


@pytest.mark.parametrize("launcher_is_first", [True, False])
def test_each_rank_is_recorded_in_one_file(launcher_is_first):
    code = "import os; from mpi4py import MPI; os.read(os.open('sample', 0), 1 + MPI.COMM_WORLD.rank)"
    job = [sys.executable, "-c", code]
    trace, _ = record(*job, before=launcher(2)) if launcher_is_first else record(*launcher(2), *job)
    reads = on(trace, "sample", Op.READ)
    ranks = [trace.threads[thread].rank for thread in reads.thread]
    assert sorted(zip(ranks, reads.result, strict=True)) == [(0, 1), (1, 2)]
    assert not trace.notes
    assert sorted(os.listdir()) == ["job.trace", "sample"]


def _batches(trace):
    """Return the loader and the samples of each wait."""
    waits = trace.events[trace.events.op == Op.WAIT]
    return list(zip(waits.offset.tolist(), waits.requested.tolist(), strict=True))


def test_a_dataloaders_batches_and_the_jobs_report():
    Path("data").mkdir()
    for number in range(10):
        Path(f"data/{number}.bin").write_bytes(bytes(1000))
    trace, _ = record(sys.executable, PROGRAMS / "torch_job.py")
    assert _batches(trace) == [(0, 4), (0, 4), (0, 2), (0, 0)] * 2 + [(1, 3), (1, 3), (1, 1), (1, 0), (2, 2), (2, 0)]
    steps = trace.events[(trace.events.op == Op.STEP) & (trace.events.offset == 0)]
    assert len(steps) == 6
    assert steps.duration_ns.min() >= 50_000_000
    assert not trace.notes

    (run,) = answer("report", "job.trace", "--html", "job.html", via=this_process)["runs"]
    expected = {"train.samples": 20, "train.steps": 6, "train.epoch_count": 2, "reader.batch_size": 4}
    expected |= {"io.bytes_read": 20_000, "dataset.files": 10, "checkpoint.count": 2, "evaluation.samples": 9}
    assert {key: run[key] for key in expected} == expected
    assert "torch_job.py on 1 accelerator" in Path("job.html").read_text()


def test_the_batches_after_one_that_failed_keep_their_sizes():
    code = """
import contextlib, torch
def collate(samples):
    return 1 / (len(samples) - 2)
for workers in (0, 1):
    sampler = [[0] * size for size in range(1, 5)]
    batches = iter(torch.utils.data.DataLoader([0], batch_sampler=sampler, collate_fn=collate, num_workers=workers))
    for _ in sampler:
        with contextlib.suppress(ZeroDivisionError):
            next(batches)
"""
    trace, _ = record(sys.executable, "-c", code)
    assert [size for _, size in _batches(trace)] == [1, 0, 3, 4] * 2


@pytest.mark.slow
def test_the_batches_of_tf_data():
    trace, _ = record(sys.executable, PROGRAMS / "tensorflow_job.py")
    assert _batches(trace) == [(0, 4), (0, 4), (0, 2), (0, 0), (1, 6), (1, 4), (1, 0)]
    assert on(trace, "data.tfrecord", Op.WRITE).result.sum() == 4160
    assert on(trace, "data.tfrecord", Op.READ).result.sum() == 3 * 4160
    assert "inside a tf.function" in trace.notes[0]


def test_calls_lie_between_the_jobs_own_looks_at_the_clock():
    subprocess.run(["cc", "-O1", "-o", "job", PROGRAMS / "interrupted_reads.c"], check=True)
    trace, done = record("./job")
    times = np.array(done.stdout.split(), np.int64)
    reads = on(trace, "sample", Op.READ)
    # A trace counts from its own beginning. One shift must fit all calls, within what the clock's rate may be off.
    least_shift = (times[:-1] - reads.start_ns).max()
    most_shift = (times[1:] - reads.start_ns - reads.duration_ns).min()
    assert least_shift < most_shift + 100_000


def test_a_path_is_stored_in_its_normal_form_however_it_was_spelt():
    chance = random.Random(0)
    parts = ["a", "b.", ".c", ".", "..", "", "d" * 15, "e" * 33, "f" * 90]
    paths = ["/missing/" + "/".join(chance.choices(parts, k=chance.randrange(1, 9))) for _ in range(3000)]
    Path("paths").write_text("\n".join(["/first", *paths]))
    trace, _ = record(*python("import os\nfor path in open('paths').read().split(): os.access(path, 0)"))
    recorded = [trace.files.paths[file] for file in trace.events.file[trace.events.are(Op.STAT)]]
    assert recorded[recorded.index("/first") + 1 :] == list(map(os.path.normpath, paths))
