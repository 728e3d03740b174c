"""The emulation beside plain programs that use tf.data and a DataLoader, as strace sees them. `-s` shows figures."""

import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support import generate

pytestmark = pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")

# Opening a file that does not exist marks the start of the epoch in the trace, after any indexing.
POOL = """
import dlio
loader = dlio.Loader(dlio.load_workload(None, {keys!r} | {{"reader.cache": "keep"}}))
mark()
print(sum(map(len, loader)))
"""
TF_DATA = """
import tensorflow as tf
mark()
records = tf.data.TFRecordDataset(paths, buffer_size=256 << 10, num_parallel_reads=4)
print(sum(len(batch) for batch in records.shuffle(64).batch(16).prefetch(2)))
"""
DATA_LOADER = """
import numpy, torch

class Files(torch.utils.data.Dataset):
    def __len__(self):
        return len(paths)

    def __getitem__(self, number):
        with numpy.load(paths[number]) as archive:
            return archive["x"]

mark()
print(sum(map(len, torch.utils.data.DataLoader(Files(), 4, shuffle=True, num_workers=2))))
"""
OPENING = """
import contextlib, glob
paths = sorted(glob.glob("data/train/*"))

def mark():
    with contextlib.suppress(OSError):
        open("the-epoch-begins")
"""


class Traffic(NamedTuple):
    bytes_by_file: Counter
    opens: int
    reads: int
    open_at_once: int

    def __str__(self):
        counts = f"{self.opens} opens, {self.reads} reads, {self.open_at_once} open at once"
        return f"{len(self.bytes_by_file)} files, {self.bytes_by_file.total()} bytes, {counts}"


def traced(program, samples):
    shutil.rmtree("calls", ignore_errors=True)
    Path("calls").mkdir()
    tracing = ["strace", "-ff", "--seccomp-bpf", "-ttt", "-y", "-s0", "-o", "calls/of"]
    line = [*tracing, "-e", "trace=openat,close,read,pread64,readv,preadv,preadv2", sys.executable, "-c"]
    assert int(subprocess.run([*line, OPENING + program], capture_output=True, check=True).stdout) == samples
    calls = sorted(call for path in Path("calls").iterdir() for call in path.read_text().splitlines())
    begin = next(number for number, call in enumerate(calls) if "the-epoch-begins" in call)
    sizes = Counter()
    opens = 0
    reads = 0
    now_open = 0
    most_open = 0
    for call in calls[begin:]:
        if not (found := re.match(r"\S+ (\w+)\(.*<\S*/data/train/([^>]+)>", call)):
            continue
        if found[1] == "openat":
            opens += 1
            now_open += 1
            most_open = max(most_open, now_open)
        elif found[1] == "close":
            now_open -= 1
        else:
            sizes[found[2]] += int(call.rpartition(" = ")[2])
            reads += 1
    return Traffic(sizes, opens, reads, most_open)


def side_by_side(keys, program, samples):
    ours = traced(POOL.format(keys=keys), samples)
    real = traced(program, samples)
    print(f"\ndlio: {ours}\nreal: {real}")
    assert dict(ours.bytes_by_file) == pytest.approx(dict(real.bytes_by_file), rel=0.02)
    assert ours.opens == pytest.approx(real.opens, rel=0.1)
    return ours, real


def test_stream_beside_tf_data():
    generate("tfrecord", 16, 128, 110_000)
    keys = {
        "batch_size": 16,
        "read_threads": 4,
        "transfer_size": "256KiB",
        "sample_shuffle": "seed",
        "shuffle_size": 64,
    }
    ours, real = side_by_side({"reader": keys}, TF_DATA, 2048)
    assert len(ours.bytes_by_file) == 16
    assert ours.reads == pytest.approx(real.reads, rel=0.1)
    assert real.open_at_once / 2 <= ours.open_at_once <= 2 * real.open_at_once
    shutil.rmtree("data")


def test_indexed_beside_a_data_loader():
    generate("npz", 32, 1, 1 << 20)
    ours, _ = side_by_side({"reader": {"batch_size": 4, "read_threads": 2, "sample_shuffle": "seed"}}, DATA_LOADER, 32)
    assert len(ours.bytes_by_file) == 32
