"""What `dlio record` costs a job whose samples come from the page cache, where it costs most.

Two copies of the job, one of them recorded, take turns at an epoch, so that a host's drifting speed affects both alike.
"""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import pytest

PAIRS = 61
FILES = {4: 2048, 100: 512}  # by KiB a sample
MOST_PERCENT = {4: 15, 100: 3}

_EPOCHS = """
for _ in sys.stdin:
    began = time.perf_counter()
    epoch()
    print(time.perf_counter() - began, flush=True)
os._exit(0)
"""
_FILES = """
import glob, hashlib, os, sys, time
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
paths = sorted(glob.glob(os.path.abspath("data/*")))
def read(path):
    with open(path, "rb") as file:
        return file.read()
"""
_LOADER = """
import torch
torch.set_num_threads(1)
class Files(torch.utils.data.Dataset):
    def __len__(self):
        return len(paths)
    def __getitem__(self, number):
        return decode(read(paths[number])), number
loader = torch.utils.data.DataLoader(Files(), batch_size=32, shuffle=True)
def epoch():
    for batch in loader:
        pass
"""
# None has workers or a step, so all that the recorder adds is waited for.
JOBS = {
    "bare": _FILES + "def epoch():\n    for path in paths: read(path)",
    "collating": _FILES + _LOADER + "decode = lambda data: torch.frombuffer(bytearray(data), dtype=torch.uint8)",
    # A checksum stands for decoding. Unlike a large tensor, it takes the same time in every process.
    "decoding": _FILES + _LOADER + "decode = lambda data: hashlib.md5(data).digest()",
}


def _start(code, *before):
    line = [*before, sys.executable, "-c", code + _EPOCHS]
    # Whether malloc gives a batch's memory back to the kernel differs between processes by chance, and costs more.
    environment = os.environ | dict.fromkeys(("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_"), str(32 << 20))
    return subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment)


def _epoch_seconds(job):
    print(file=job.stdin, flush=True)
    return float(job.stdout.readline())


def _ending_seconds(job):
    began = time.perf_counter()
    job.communicate()
    return time.perf_counter() - began


@pytest.mark.parametrize("kib", FILES)
@pytest.mark.parametrize("name", JOBS)
def test_recording(benchmark, note, name, kib):
    Path("data").mkdir()
    for number in range(FILES[kib]):
        Path(f"data/{number:05}.bin").write_bytes(os.urandom(kib << 10))
    plain = _start(JOBS[name])
    recorded = _start(JOBS[name], sys.executable, "-m", "dlio", "record", "--output", "job.trace", "--")

    def pair(order):
        seconds = {job: _epoch_seconds(job) for job in order}
        return seconds[plain], seconds[recorded]

    pair((plain, recorded))
    pairs = benchmark.pedantic(lambda: [pair((plain, recorded)[:: (-1) ** turn]) for turn in range(PAIRS)])
    packing = _ending_seconds(recorded) - _ending_seconds(plain)
    cost = 100 * statistics.median(ours / theirs for theirs, ours in pairs) - 100
    whole = sum(theirs for theirs, _ in pairs)
    samples = FILES[kib] * PAIRS
    note(
        f"{cost:12.1f}% longer, at {1e6 * whole / samples:.0f} us a sample; packing adds {100 * packing / whole:.1f}% "
        f"({packing:.2f} s), for {Path('job.trace').stat().st_size / samples:.0f} bytes a sample",
        cost_percent=cost,
        packing_seconds=packing,
    )
    assert name != "decoding" or cost < MOST_PERCENT[kib]
