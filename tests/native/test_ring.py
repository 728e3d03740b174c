"""io_uring may turn a call down for the moment, which is no failure."""

import ctypes
import errno
import os
import re
import select
import shutil
import struct
import subprocess
import threading
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from dlio._native.meter import Meter
from dlio._native.paths import ListedPaths
from dlio._native.reads import Reader
from dlio._native.ring import Ring
from dlio._native.throttle import Throttle
from tests.support import BIN, generate

pytestmark = [pytest.mark.usefixtures("io_uring"), pytest.mark.timeout(60)]

FILE_BYTES = 4096
AT_FDCWD = -100
FAN_ALLOW = 1
FAN_DENY = 2
FAN_MARK_ADD = 1
FAN_CLASS_PRE_CONTENT = 8
FAN_OPEN_PERM = 0x10000
FAN_ACCESS_PERM = 0x20000


def read_through_a_ring(paths):
    reader = Reader(ListedPaths(map(str, paths)), 0, Throttle(0, 0), 0)
    ring = Ring(reader, Meter(), 4)
    server = threading.Thread(target=ring.serve)
    server.start()
    buffer = np.zeros(len(paths) * FILE_BYTES, np.uint8)
    try:
        ring.submit(np.array([[file, file * FILE_BYTES, FILE_BYTES, 0, 0, 0] for file in range(len(paths))]), buffer)
        select.select([ring.ready_fd], [], [])
        ((_, failure),) = ring.collect()
    finally:
        ring.finish()
        server.join()
        ring.close()
    assert failure is None
    return buffer.tobytes()


@contextmanager
def refusing_twice(paths, event):
    """Answer the first two opens, or reads, of each file with EAGAIN. That takes root and Linux 6.14."""
    libc = ctypes.CDLL(None)
    version = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
    if version < (6, 14) or (group := libc.fanotify_init(FAN_CLASS_PRE_CONTENT, os.O_RDONLY)) < 0:
        pytest.skip("fanotify cannot refuse a call with EAGAIN here")
    asked = Counter()
    done = threading.Event()

    def answer():
        while not done.is_set():
            if select.select([group], [], [], 0.02)[0]:
                for (descriptor,) in struct.iter_unpack("16xi4x", os.read(group, 4096)):
                    file = os.fstat(descriptor).st_ino
                    asked[file] += 1
                    verdict = FAN_DENY | errno.EAGAIN << 24 if asked[file] <= 2 else FAN_ALLOW
                    os.write(group, struct.pack("iI", descriptor, verdict))
                    os.close(descriptor)

    thread = threading.Thread(target=answer)
    thread.start()
    try:
        for path in paths:
            if libc.fanotify_mark(group, FAN_MARK_ADD, ctypes.c_uint64(event), AT_FDCWD, bytes(path)):
                pytest.skip("this kernel has no permission events")
        yield asked
    finally:
        done.set()
        thread.join()
        os.close(group)


@pytest.mark.parametrize("event", [FAN_OPEN_PERM, FAN_ACCESS_PERM], ids=["open", "read"])
def test_a_call_that_ends_in_eagain(event):
    contents = {Path(str(number)): os.urandom(FILE_BYTES) for number in range(10)}
    for path, content in contents.items():
        path.write_bytes(content)
    with refusing_twice(contents, event) as asked:
        assert read_through_a_ring(contents) == b"".join(contents.values())
    assert min(asked.values()) > 2


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_a_submission_that_ends_in_eagain():
    generate("npy", 20, 1)
    refuse = "strace -f --seccomp-bpf -o calls -e trace=io_uring_enter -e inject=io_uring_enter:error=EAGAIN:when=1+2"
    line = [*refuse.split(), BIN / "dlio", "run", "storage.engine=io_uring"]
    done = subprocess.run(line, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "INJECTED" in Path("calls").read_text()
