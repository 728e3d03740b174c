"""Measures that need a C compiler: the limits of bare threads, and the share of the CPU time under the GIL."""

import ctypes
import functools
import os
import statistics
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import numpy as np

import dlio
from dlio._native.buffers import Pool
from dlio.phases.train.loop import Loop

_RUN_BYTES = 1 << 20  # of a file that is read in order
_HUGE_PAGE = 2 << 20
TIME_REQUESTS = 1
CHECK_FILES = 2
CRC_32C = 4
CRC_32 = 8
HAND_OVER = 16


@functools.cache
def _library():
    with tempfile.TemporaryDirectory() as folder:
        source = Path(__file__).with_suffix(".c")
        options = ["-O2", "-shared", "-fPIC", "-pthread", "-I", Path(dlio.__file__).with_name("_native")]
        subprocess.run(["cc", *options, "-o", f"{folder}/probes.so", source], check=True)
        library = ctypes.CDLL(f"{folder}/probes.so")
    pointer = ctypes.c_void_p
    number = ctypes.c_int64
    library.copy_all.argtypes = [pointer, pointer, pointer, number, number, pointer, number, number, number]
    library.copy_all.restype = number
    return library


@contextmanager
def copy_limit(paths, *, samples_per_file, batch_size, shuffled, sample_bytes=0, threads=2, duties=0, start=0):
    """Yield a function that returns the seconds in which bare threads read the files, as the median of five.

    Each thread reads into a ring of one batch on huge pages, and does nothing else but its `duties`. Requests begin at
    `start` in each file.
    """
    sizes = [os.path.getsize(path) for path in paths]
    sample_bytes = sample_bytes or sum(sizes) // len(sizes) // samples_per_file
    run = max(sizes) if samples_per_file == 1 else sample_bytes if shuffled else _RUN_BYTES
    rows = [(file, at, min(run, size - at)) for file, size in enumerate(sizes) for at in range(start, size, run)]
    requests = np.random.default_rng(0).permutation(rows) if shuffled else np.array(rows)
    ring_bytes = -(-max(batch_size * sample_bytes, run) // _HUGE_PAGE) * _HUGE_PAGE
    memory = Pool().take(threads * ring_bytes)
    memory[:] = 0
    names = (ctypes.c_char_p * len(paths))(*map(os.fsencode, paths))
    with ExitStack() as stack:
        descriptors = None
        if samples_per_file > 1:
            descriptors = (ctypes.c_int * len(paths))(*(stack.enter_context(open(path)).fileno() for path in paths))
        arguments = (names, descriptors, requests.ctypes.data, len(requests), max(1, _RUN_BYTES // run))

        def once():
            began = time.perf_counter()
            moved = _library().copy_all(*arguments, memory.ctypes.data, ring_bytes, threads, duties)
            assert moved == sum(sizes) - start * len(sizes)
            return time.perf_counter() - began

        yield lambda: statistics.median(once() for _ in range(5))


@contextmanager
def direct_reads(paths, request_bytes, *, ring_bytes, threads, duties):
    """Yield a function that returns the bytes a second at which bare threads read the files with O_DIRECT."""
    ranges = (range(0, os.path.getsize(path) - request_bytes, request_bytes) for path in paths)
    rows = [(file, at, request_bytes) for file, offsets in enumerate(ranges) for at in offsets]
    requests = np.random.default_rng(0).permutation(rows)
    ring_bytes = -(-ring_bytes // _HUGE_PAGE) * _HUGE_PAGE
    memory = Pool().take(threads * ring_bytes)
    memory[:] = 0
    with ExitStack() as stack:
        descriptors = (ctypes.c_int * len(paths))(*(os.open(path, os.O_RDONLY | os.O_DIRECT) for path in paths))
        for descriptor in descriptors:
            stack.callback(os.close, descriptor)
        arguments = (None, descriptors, requests.ctypes.data, len(requests), 1, memory.ctypes.data, ring_bytes)

        def rate():
            began = time.perf_counter()
            moved = _library().copy_all(*arguments, threads, duties)
            assert moved == len(requests) * request_bytes
            return moved / (time.perf_counter() - began)

        yield rate


def gil_share(workload, ticks=1000):
    """Return the share of the epochs' CPU time in which a thread held the GIL, from at least so many ticks."""
    library = _library()
    counted = ctypes.c_long.in_dll(library, "ticks")
    held = ctypes.c_long.in_dll(library, "ticks_under_gil")
    counted.value = 0
    held.value = 0
    on_the_clock = Loop._on_the_clock

    @contextmanager
    def sampled(*arguments):
        with on_the_clock(*arguments):
            library.sample_gil(True)
            try:
                yield
            finally:
                library.sample_gil(False)

    with mock.patch.object(Loop, "_on_the_clock", sampled):
        while counted.value < ticks:
            dlio.run(workload)
    return held.value / counted.value
