"""What the preloaded library logs, with strace as the oracle."""

import os
import re
import shutil
import subprocess
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from dlio.traces.model import Op, Role
from tests.traces.recordings import PROGRAMS, on, python, record

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")

_CALL = re.compile(r'^(\w+)\(\d+<([^>]+)>(?:, (?:\[\{iov_base=)?"(\d{7}))?.* = (\d+)$', re.MULTILINE)
_OPENED = re.compile(r"^(?:open|openat|creat)\(.* = \d+<([^>]+)>$", re.MULTILINE)
_OPS = {"read": Op.READ, "write": Op.WRITE, "fsync": Op.SYNC, "fdatasync": Op.DATASYNC}


def _build(*flags):
    Path("data/listed").mkdir(parents=True)
    for name in ("positions", "relative", "stat", "stream", "source", "threads", "shared", "listed/a", "listed/b"):
        Path("data", name).write_text("".join(f"{offset:07}\n" for offset in range(0, 65536, 8)))
    subprocess.run(["cc", "-pthread", "-w", *flags, PROGRAMS / "calls.c", "-o", "calls"], check=True)


def _by_strace(folder):
    """The offset of a read or a write is what its bytes spell."""
    calls = Counter()
    for log in Path().glob("strace.*"):
        text = log.read_text()
        calls.update((Op.OPEN, path, None, None) for path in _OPENED.findall(text))
        for name, path, spelt, result in _CALL.findall(text):
            if op := _OPS.get(re.sub(r"^p|v?(64|2)?$", "", name)):
                calls[op, path, int(spelt) if spelt else None, int(result) if spelt else None] += 1
    return {call: count for call, count in calls.items() if call[1].startswith(folder)}


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
@pytest.mark.parametrize("flags", [[], ["-O2", "-D_FORTIFY_SOURCE=2", "-D_FILE_OFFSET_BITS=64"]], ids=["plain", "64"])
def test_the_calls_equal_those_that_strace_sees(flags):
    _build(*flags)
    folder = os.path.abspath("data")
    trace, _ = record("strace", "-ff", "-y", "-o", "strace", "./calls")
    ours = Counter()
    for _, _, op, _, file, offset, _, result in trace.events[trace.events.are(Op.OPEN, *_OPS.values())].rows():
        path = trace.files.paths[file]
        is_copied = path.endswith(("/copy", "/source")) and op != Op.OPEN
        if path.startswith(folder) and result >= 0 and not is_copied:
            ours[(op, path, offset, result) if op in (Op.READ, Op.WRITE) else (op, path, None, None)] += 1
    ours[Op.OPEN, f"{folder}/listed", None, None] += 1  # It is a part of the listing.
    assert ours == _by_strace(folder)
    assert len(on(trace, "data/threads", Op.READ)) == 1500

    assert on(trace, "data/missing", Op.OPEN).result.tolist() == [-2]
    assert len(on(trace, "data/stat", Op.STAT)) == 5
    assert on(trace, "data/listed", Op.LIST).result.tolist() == [4]
    assert len(on(trace, "data/folder", Op.MKDIR, Op.RMDIR, Op.CLOSE)) == 3
    for name, op in (("source", Op.READ), ("copy", Op.WRITE)):
        copied = on(trace, f"data/{name}", op)
        assert list(zip(copied.offset, copied.result, strict=True)) == [(0, 800), (800, 1600)]
    assert len(on(trace, "data/copy", Op.UNLINK)) == 1
    mapped = on(trace, "data/source", Op.MMAP)
    assert (mapped.offset[0], mapped.requested[0]) == (4096, 8192)
    final = on(trace, "data/draft", Op.RENAME).offset[0]
    assert (trace.files.paths[final], trace.files.size[final]) == (f"{folder}/final", 1000)
    assert trace.files.size[on(trace, "data/positions", Op.READ).file[0]] == 65536
    assert len({trace.threads[thread].pid for thread in on(trace, "data/shared", Op.READ).thread}) == 4
    assert (np.diff(trace.events.start_ns) >= 0).all()


def test_no_read_is_lost_to_a_signal_handler():
    _build()
    trace, done = record("./calls", "ticks")
    assert on(trace, "data/positions", Op.READ).offset.tolist() == [count % 1000 * 8 for count in range(100_000)]
    assert on(trace, "data/shared", Op.READ).result.sum() == int(done.stdout) > 0
    assert Path("job.trace").stat().st_size < 10 * len(trace.events)
    assert not trace.notes


def test_a_static_program_is_named_with_the_kernels_count():
    Path("reader.c").write_text('char b[1<<20]; int main() { int f = open("big", 0); while (read(f, b, 1<<20)); }')
    if subprocess.run(["cc", "-static", "-w", "-std=gnu89", "reader.c", "-o", "reader"]).returncode:
        pytest.skip("needs a static C library")
    Path("big").write_bytes(bytes(20 << 20))
    trace, _ = record("sh", "-c", "./reader; true")
    assert "statically linked programs cannot be seen: reader" in trace.notes[0]
    assert "The kernel counted 20.0 MiB" in trace.notes[0]


@pytest.mark.skipif(not shutil.which("fio"), reason="needs fio")
@pytest.mark.parametrize(
    ("engine", "named"), [("io_uring", "io_uring"), ("libaio", "libaio"), ("mmap", "mapped 1 file")]
)
def test_what_cannot_be_seen_is_said(engine, named):
    Path("big").write_bytes(bytes(1 << 20))
    fio = ["fio", "--name=job", "--filename=big", "--thread", f"--ioengine={engine}", "--output=/dev/null"]
    if subprocess.run(fio).returncode:
        pytest.skip(f"{engine} is not available")
    trace, done = record(*fio)
    assert named in trace.notes[0]
    assert "The kernel counted" in trace.notes[0]
    assert trace.notes[0] in done.stderr


def test_a_ring_beside_reads_that_are_all_seen_is_no_blind_spot():
    Path("sample").write_text("sample")
    ring = "ctypes.CDLL(None).syscall(425, 8, ctypes.create_string_buffer(120))"  # io_uring_setup
    code = f"import ctypes, mmap, sys; fd = {ring}; print(fd); fd < 0 or mmap.mmap(fd, 0x100); open('sample').read()"
    trace, done = record(*python(code))
    if int(done.stdout) < 0:
        pytest.skip("io_uring is not available")
    assert not trace.notes


def test_imports_are_set_apart_and_odd_names_are_kept():
    name = os.fsdecode(b"caf\xe9 \n" + b"x" * 200)
    Path(name).write_text("sample")
    trace, _ = record(*python(f"import json, decimal; open({name!r}).read()"))
    read = trace.events.file[(trace.events.op == Op.READ) & trace.on_data()]
    assert {trace.files.paths[file] for file in read} == {os.path.abspath(name)}
    assert (trace.files.role[trace.events.file[trace.events.op == Op.READ]] == Role.CODE).any()
    assert abs(trace.account.kernel_bytes_read - trace.account.seen_bytes_read) < 200_000


def test_the_time_in_another_preloaded_library_is_the_calls():
    Path("slow.c").write_text(
        "#include <sys/syscall.h>\n"
        "long read(int fd, void *data, long size) { usleep(20000); return syscall(SYS_read, fd, data, size); }"
    )
    subprocess.run(["cc", "-shared", "-fPIC", "-w", "-std=gnu89", "slow.c", "-o", "slow.so"], check=True)
    trace, _ = record("sh", "-c", "LD_PRELOAD=./slow.so head -c 8 slow.c")
    assert on(trace, "slow.c", Op.READ).duration_ns[0] >= 20_000_000
