"""strace's output, as it comes with the usual flags."""

import gzip
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from dlio.errors import UsageError
from dlio.traces.model import Lack, Op
from dlio.traces.opening import open_trace

NAME = 'a <b>, "c" = é).bin'
JOB = f"""
import os, threading
one = os.open({NAME!r}, os.O_RDONLY)
os.read(one, 100)
os.lseek(one, 1000, 0)
os.read(os.dup(one), 200)
thread = threading.Thread(target=os.read, args=(one, 300))
thread.start()
thread.join()
if not os.fork():
    os.readv(one, [bytearray(150), bytearray(250)])
    os._exit(0)
os.wait()
os.pread(one, 9000, 4000)
os.close(one)
ends = os.pipe()
os.write(ends[1], b"12")
os.read(ends[0], 2)
"""
READS = [(0, 100), (1000, 200), (1200, 300), (1500, 400), (4000, 1000)]
needs_strace = pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")


def strace(flags):
    Path(NAME).write_bytes(bytes(5000))
    Path("out").mkdir()
    line = ["strace", *flags.split(), sys.executable, "-S", "-c", JOB]
    stderr = subprocess.run(line, check=True, capture_output=True).stderr
    if "-o" not in flags:
        Path("out/job").write_bytes(stderr)
    return Path("out/job")


def reads_of(trace, name=NAME):
    events = trace.events[trace.events.op == Op.READ]
    reads = zip(events.file, events.offset.tolist(), events.result.tolist(), strict=True)
    return [(offset, size) for file, offset, size in reads if trace.files.paths[file].endswith(name)]


@needs_strace
@pytest.mark.parametrize(
    "flags",
    [
        "-f -ttt -T -y -o out/job",
        "-f -tt -o out/job",
        "-f -t -yy -xx -i -o out/job",
        "-ff -ttt -T -o out/job",
        "-f -tt -T -y",
        "-f -ttt -y -e trace=%file,%desc -o out/job",
    ],
)
def test_offsets_follow_a_descriptor_through_dups_threads_and_forks(flags):
    strace(flags)
    trace = open_trace("out")
    assert reads_of(trace) == READS
    assert not trace.is_cut
    assert {thread.rank for thread in trace.threads} == {0}
    assert (Lack.DURATIONS in trace.lacks) == ("-T" not in flags)


@needs_strace
@pytest.mark.parametrize(
    "flags", ["-f -o out/job", "-f -r -o out/job", "-c -o out/job", "-ttt -e trace=read -o out/job"]
)
def test_missing_flags_are_named(flags):
    with pytest.raises(UsageError, match="strace -f -ttt -T -y"):
        open_trace(strace(flags))


@needs_strace
def test_a_trace_without_the_children_says_so():
    assert "Give strace -f." in open_trace(strace("-ttt -y -o out/job")).notes[0]


@needs_strace
def test_a_trace_that_was_saved_on_windows_packed_or_cut():
    text = strace("-f -ttt -T -y -o out/job").read_bytes()
    Path("windows").write_bytes(b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n") + b"\r\n")
    Path("packed").write_bytes(gzip.compress(text))
    Path("cut").write_bytes(text[: text.index(b", 9000, 4000)") + 9])
    assert reads_of(open_trace("windows")) == reads_of(open_trace("packed")) == READS
    assert reads_of(open_trace("cut")) == READS[:-1]
    assert open_trace("cut").is_cut


@needs_strace
@pytest.mark.parametrize(
    ("flags", "output"), [("", "job.{}"), ("-e trace=openat,read", "job.{}"), ("-ff", "job"), ("-ff", "job.{}")]
)
def test_each_run_is_a_rank_however_its_files_are_numbered(flags, output):
    Path(NAME).write_bytes(bytes(5000))
    Path("out").mkdir()
    for rank in range(2):
        options = ["-ttt", "-y", *flags.split(), "-o", f"out/{output.format(rank)}"]
        subprocess.run(["strace", *options, sys.executable, "-S", "-c", JOB], check=True)
    assert {thread.rank for thread in open_trace("out").threads} == {0, 1}


@needs_strace
@pytest.mark.parametrize("flags", ["", "-yy"])
def test_copies_in_the_kernel_allocations_and_listings(flags):
    Path("in").mkdir()
    Path("in", NAME).write_bytes(bytes(5000))
    job = f"""
import os
os.fchdir(os.open("in", os.O_RDONLY))
source = os.open({NAME!r}, os.O_RDONLY)
target = os.open("copy", os.O_WRONLY | os.O_CREAT)
os.posix_fallocate(target, 10, 700)
os.sendfile(target, source, None, 100)
os.sendfile(target, source, 1000, 200)
os.copy_file_range(source, target, 300, None, 50)
os.splice(source, os.pipe()[1], 400, 2000)
os.listdir()
"""
    subprocess.run(["strace", "-ttt", "-T", *flags.split(), "-o", "job", sys.executable, "-S", "-c", job], check=True)
    trace = open_trace("job")
    assert reads_of(trace, f"in/{NAME}") == [(0, 100), (1000, 200), (100, 300), (2000, 400)]
    writes, allocations, listings = (trace.events[trace.events.op == op] for op in (Op.WRITE, Op.ALLOCATE, Op.LIST))
    assert (writes.offset.tolist(), writes.result.tolist()) == ([0, 100, 50], [100, 200, 300])
    assert (allocations.offset.tolist(), allocations.requested.tolist()) == ([10], [700])
    assert listings.result[-1] == 4  # with . and ..
    assert not trace.notes


def test_calls_that_are_not_understood_are_counted():
    Path("job").write_text(
        '1 1700000000.1 read(3</d/x>, "", 9) = 9\n'
        '1 1700000000.2 pread64(3</d/x>, "", 9, what) = 9\n'
        '1 9999999999.3 read(3</d/x>, "", 9) = 9\n'
        "1 1700000000.4 +++ exited with 0 +++\n"
    )
    trace = open_trace("job")
    assert reads_of(trace, "x") == [(0, 9)]
    assert "1 call (pread64)" in trace.notes[0]


def test_each_child_of_a_launcher_is_a_rank_and_time_passes_midnight():
    Path("job").write_text(
        '1 23:59:59.1 execve("/bin/python", ["python", "-m", "torch.distributed.run"], 0x1 /* 1 var */) = 0\n'
        "1 23:59:59.2 vfork( <unfinished ...>\n"
        '2 23:59:59.3 execve("/bin/python", ["python", "train.py"], 0x1 /* 1 var */) = 0\n'
        "1 23:59:59.4 <... vfork resumed>) = 2\n"
        "1 23:59:59.5 vfork() = 3\n"
        '3 23:59:59.6 execve("/bin/python", ["python", "train.py"], 0x1 /* 1 var */) = 0\n'
        "3 23:59:59.7 clone(child_stack=NULL, flags=SIGCHLD) = 4\n"
        "2 23:59:59.8 read(3</d/x>,  <unfinished ...>\n"
        '4 00:00:00.3 read(3</d/x>, "", 9) = 9\n'
        '2 00:00:00.4 <... read resumed>"", 7) = 7\n'
    )
    trace = open_trace("job")
    assert [trace.threads[thread].rank for thread in trace.events.thread] == [0, 1]
    assert trace.events.result.tolist() == [7, 9]
    assert trace.events.start_ns.tolist() == [0, 500_000_000]
