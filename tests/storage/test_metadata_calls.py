"""The counts of opens and of other metadata calls, beside strace's."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support import BIN, answer, generate, this_process

pytestmark = pytest.mark.skipif(not shutil.which("strace"), reason="strace is not installed")


@pytest.mark.parametrize(
    ("name", "samples", "engine"),
    [
        ("npy", 1, "pread"),
        pytest.param("tfrecord", 20, "pread", marks=pytest.mark.slow),
        pytest.param("npy", 1, "aiofiles", marks=pytest.mark.slow),
        pytest.param("tfrecord", 20, "aiofiles", marks=pytest.mark.slow),
        pytest.param("mmap_indexed_binary", 20, "pread", marks=pytest.mark.slow),
    ],
)
def test_they_are_the_calls_that_the_kernel_sees(name, samples, engine):
    generate(name, files=6, samples=samples)
    keys = ["dataset.data_folder=data", "reader.cache=keep", f"storage.engine={engine}", "reader.read_threads=1"]
    keys += ["train.epochs=2", "train.between_epochs=: >second-epoch"]
    tracing = ["strace", "--seccomp-bpf", "-f", "-y", "-o", "calls", "-e", "trace=openat,close,%%stat"]
    subprocess.run([*tracing, BIN / "dlio", "run", *keys], check=True, capture_output=True)
    trace = Path("calls").read_text()
    # The main thread, and those that open files without blocking, measure the page cache off the clock.
    off_the_clock = {trace.split()[0], *re.findall(r"(?m)^(\d+) .*O_NONBLOCK", trace)}
    lines = trace.partition('"second-epoch"')[2].splitlines()
    calls = [
        match[2]
        for line in lines
        if (match := re.match(r"(\d+) +(\w+)\(.*data/train/img_", line)) and match[1] not in off_the_clock
    ]
    figures = answer("report", "output", via=this_process)["runs"][0]
    assert figures["io.opens"] == 2 * calls.count("openat") >= 12
    assert figures["io.metadata_calls"] == 2 * (len(calls) - calls.count("openat"))
    for count in ("io.opens", "io.metadata_calls"):
        assert figures[f"{count}_per_second"] == pytest.approx(figures[count] / figures["train.seconds"])
