"""Six real jobs beside their imitations: the reads on fast storage, and the utilisation on slow storage.

The slow storage needs root, /dev/fuse and Debian's libfuse3-dev. The Parquet job needs Hugging Face's `datasets`.
"""

import importlib.util
import os
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support import answer, command

JOBS = Path(__file__).with_name("jobs")
NS_A_BYTE = 20
# For each job, a latency at which it waits for a quarter to a half of the time.
LATENCIES_MS = {
    "jpeg_files": 2,
    "hdf5_rows": 8,
    "tf_records": 60,
    "tar_shards": 32,
    "parquet_rows": 40,
    "checkpointing": 3,
}


@contextmanager
def slow_mount(folder, latency_ms):
    """Show a folder at ./slow, through a file system whose opens and reads take their time."""
    flags = subprocess.run(["pkg-config", "--cflags", "--libs", "fuse3"], capture_output=True, text=True)
    if flags.returncode or not os.access("/dev/fuse", os.W_OK) or os.geteuid():
        pytest.skip("needs root, /dev/fuse and libfuse3-dev")
    source = Path(__file__).with_name("slow_mount.c")
    subprocess.run(["cc", "-O2", "-D_GNU_SOURCE", source, "-o", "slow_mount", *flags.stdout.split()], check=True)
    point = Path("slow").absolute()
    point.mkdir()
    with subprocess.Popen(["./slow_mount", folder, point, str(1000 * latency_ms), str(NS_A_BYTE)]) as server:
        try:
            while not point.is_mount():
                assert server.poll() is None
                time.sleep(0.01)
            yield point
        finally:
            server.terminate()


def _job(name, *words):
    return [sys.executable, JOBS / f"{name}.py", *words]


def _own_au(name, folder):
    """Return the utilisation that the job measures itself, with no recorder."""
    printed = subprocess.run(_job(name, "train", folder), capture_output=True, text=True, check=True).stdout
    return statistics.harmonic_mean(float(line.split()[1]) for line in printed.splitlines() if line.startswith("AU"))


@pytest.mark.parametrize("name", LATENCIES_MS)
def test_a_job_and_its_imitation(name, benchmark, note, monkeypatch):
    if name == "parquet_rows" and not importlib.util.find_spec("datasets"):
        pytest.skip("needs datasets")
    monkeypatch.setenv("HF_HOME", os.path.abspath("huggingface"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    subprocess.run(_job(name, "make", "fast/real"), check=True)
    command("record", "--output", "job.trace", "--", *_job(name, "train", "fast/real"))
    words = ("imitate", "job.trace", "--write-workload", "job.yaml", "--check")
    check = benchmark.pedantic(answer, words)["check"]
    names = ("bytes_read", "opens", "median_request_bytes")
    ratios = {figure: check["imitation"][figure] / check["job"][figure] for figure in names}

    command("generate", "job.yaml", "dataset.data_folder=fast/imitation")
    with slow_mount("fast", LATENCIES_MS[name]) as slow:
        own_au = _own_au(name, slow / "real")
        keys = (f"dataset.data_folder={slow / 'imitation'}", "workflow.generate_data=false")
        imitated_au = answer("run", "job.yaml", *keys)["train"]["au_percent"]
    note(
        "bytes {bytes_read:.3f}, opens {opens:.3f}, median request {median_request_bytes:.2f}; ".format(**ratios)
        + f"AU {own_au:.1f}% and {imitated_au:.1f}% at {LATENCIES_MS[name]} ms",
        own_au=own_au,
        imitated_au=imitated_au,
        **ratios,
    )
    assert own_au < 80
    assert imitated_au == pytest.approx(own_au, abs=5)
