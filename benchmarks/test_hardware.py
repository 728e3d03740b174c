"""Beside fio, at the same request size and depth. Rounds alternate, since storage drifts from second to second."""

import json
import os
import shutil
import statistics
import subprocess
import tempfile
from pathlib import Path

import pytest

import dlio

pytestmark = pytest.mark.skipif(not shutil.which("fio"), reason="needs fio")

ROUNDS = 7
DEPTH = 4
# format, access, files, samples a file, bytes a sample, batch
DIRECT = {
    "tfrecord-stream": ("tfrecord", "stream", 8, 1024, 114_660, 64),
    "tfrecord-2.8MB": ("tfrecord", "indexed", 320, 1, 2_828_486, 1),
    "hdf5-4KiB": ("hdf5", "indexed", 1, 65_536, 4096, 64),
    "hdf5-5003B": ("hdf5", "indexed", 1, 65_536, 5003, 64),
    "npz-150KB": ("npz", "indexed", 8, 768, 150_001, 32),
    "npz-16MiB": ("npz", "indexed", 64, 1, 16 << 20, 4),
    "csv-stream": ("csv", "stream", 8, 8192, 4607, 64),
    "csv-indexed": ("csv", "indexed", 8, 8192, 4607, 64),
}


def fio(direction, *options):
    """Return the bytes a second that fio moves."""
    line = ["fio", "--name=peer", "--output-format=json", "--thread", "--group_reporting", *options]
    huge_pages = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}  # as dlio's buffers have; large direct reads gain much
    text = subprocess.run(line, capture_output=True, text=True, check=True, env=os.environ | huge_pages).stdout
    return json.loads(text[text.index("{") :])["jobs"][0][direction]["bw_bytes"]


@pytest.fixture
def by_turns(benchmark, note):
    """Call `ours` and `peer`, which each return bytes a second, and note the median of their ratios."""

    def compare(ours, peer, what):
        rates, peer_rates = [], []
        benchmark.pedantic(lambda: rates.append(ours()), teardown=lambda: peer_rates.append(peer()), rounds=ROUNDS)
        rate, ratio = statistics.median(rates), statistics.median(map(float.__truediv__, rates, peer_rates))
        note(f"{rate / 2**20:12,.0f} MiB/s {ratio:6.2f}x fio, {what}", rate=rate, ratio=ratio)

    return compare


def compare_reads(by_turns, case, engine, depth):
    name, access, files, samples, size, batch = case
    dataset = {"format": name, "num_files_train": files, "num_samples_per_file": samples, "record_length_bytes": size}
    reader = {"access": access, "batch_size": batch, "read_threads": depth, "odirect": True}
    reader["sample_shuffle"] = "seed" if access == "indexed" else "off"
    workload = dlio.load_workload(None, {"dataset": dataset, "reader": reader, "storage.engine": engine})
    dlio.generate(workload)
    try:
        io = dlio.run(workload).to_dict()["io"]
    except dlio.DlioError as error:
        pytest.skip(str(error))
    smallest = min(path.stat().st_size for path in Path("data/train").iterdir())
    request = min(round(io["bytes_read"] / io["reads"] / 512), smallest // 512) * 512
    milliseconds = max(500, round(1000 * io["bytes_read"] / io["bytes_per_second"]))
    jobs = depth if engine == "pread" else 1
    options = ["--opendir=data/train", "--readonly", "--direct=1", f"--bs={request}", f"--numjobs={jobs}"]
    options += [f"--ioengine={'psync' if engine == 'pread' else engine}", f"--iodepth={depth // jobs}"]
    options += [
        "--rw=randread",
        "--norandommap",
        "--file_service_type=random",
        "--time_based",
        f"--runtime={milliseconds}ms",
    ]
    by_turns(
        lambda: dlio.run(workload).to_dict()["io"]["bytes_per_second"],
        lambda: fio("read", *options),
        f"requests of {request:,} B at depth {depth}",
    )


@pytest.mark.parametrize("case", DIRECT)
def test_odirect(by_turns, case):
    compare_reads(by_turns, DIRECT[case], "pread", DEPTH)


def test_io_uring(by_turns):
    compare_reads(by_turns, ("hdf5", "indexed", 1, 262_144, 4096, 64), "io_uring", 64)


@pytest.mark.parametrize("name", ["tfrecord", "hdf5", "npz"])
def test_generate_on_tmpfs(by_turns, name):
    """dlio's time includes its checks and its manifest. Each has a thread for each core."""
    threads = len(os.sched_getaffinity(0))

    def ours():
        with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
            dataset = {"data_folder": folder, "format": name, "num_files_train": 4 * threads}
            dataset |= {"num_samples_per_file": 4096 // threads // 2, "record_length_bytes": 114_660}
            keys = {"dataset": dataset, "workflow": {"generate_data": True, "train": False}}
            made = dlio.run(dlio.load_workload(None, keys)).to_dict()["generate"]
        return made["bytes"] / made["seconds"]

    def peer():
        with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
            options = [f"--directory={folder}", f"--numjobs={threads}", f"--size={896 // threads}M", "--nrfiles=4"]
            return fio("write", *options, "--rw=write", "--bs=1M", "--refill_buffers", "--fallocate=none")

    by_turns(ours, peer, f"{threads} threads")
