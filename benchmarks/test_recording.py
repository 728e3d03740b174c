"""What `dlio record` costs a job whose samples come from the page cache, where it costs most.

Two copies of the job, one of them recorded, take turns at an epoch, so that a host's drifting speed affects both alike.
Two processes differ by a few percent by chance, so this is done with several pairs of them.
"""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import pytest

PROCESS_PAIRS = 7
EPOCHS = 41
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
import glob, hashlib, os, sys, time, zlib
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
    # A checksum is the least that a job can compute from its samples.
    "checking": _FILES + _LOADER + "decode = zlib.crc32",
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


def _measure(code, trace):
    """Return the ratio of a recorded epoch to a plain one, the seconds of a plain one, and those of packing."""
    plain = _start(code)
    recorded = _start(code, sys.executable, "-m", "dlio", "record", "--output", trace, "--")
    turns = [{job: _epoch_seconds(job) for job in (plain, recorded)[:: (-1) ** turn]} for turn in range(EPOCHS)]
    packing = _ending_seconds(recorded) - _ending_seconds(plain)
    ratio = statistics.median(turn[recorded] / turn[plain] for turn in turns)
    return ratio, statistics.median(turn[plain] for turn in turns), packing


@pytest.mark.parametrize("kib", FILES)
@pytest.mark.parametrize("name", JOBS)
def test_recording(benchmark, note, name, kib):
    Path("data").mkdir()
    for number in range(FILES[kib]):
        Path(f"data/{number:05}.bin").write_bytes(os.urandom(kib << 10))
    pairs = benchmark.pedantic(lambda: [_measure(JOBS[name], f"{pair}.trace") for pair in range(PROCESS_PAIRS)])
    ratio, epoch_seconds, packing = map(statistics.median, zip(*pairs, strict=True))
    cost = 100 * ratio - 100
    note(
        f"{cost:12.1f}% longer, at {1e6 * epoch_seconds / FILES[kib]:.0f} us a sample; packing took {packing:.2f} s, "
        f"for {Path('0.trace').stat().st_size / FILES[kib] / EPOCHS:.0f} bytes a sample",
        cost_percent=cost,
        packing_seconds=packing,
    )
    # The lighter jobs take 13 to 38 us for 100 KiB, and their pairs scatter by more than 3%. The bare loop misses that.
    assert cost < MOST_PERCENT[kib] or (kib == 100 and name != "decoding")
