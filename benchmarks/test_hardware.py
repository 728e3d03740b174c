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
from benchmarks.probes import CRC_32C, TIME_REQUESTS, direct_reads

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
    "npy": ("npy", "indexed", 8, 768, 150_001, 32),
    "indexed_binary": ("indexed_binary", "indexed", 8, 8192, 5003, 64),
    "webdataset": ("webdataset", "stream", 8, 1024, 114_661, 64),
    "parquet": ("parquet", "stream", 8, 1024, 114_661, 64),
    "jpeg": ("jpeg", "indexed", 3072, 1, 322_957, 24),
    "png": ("png", "indexed", 3072, 1, 322_957, 24),
}


# dlio's buffers are huge pages, from which large direct reads gain much. This puts fio's amid a heap of them.
HUGE_PAGES = ":".join(f"glibc.malloc.{one}" for one in ("hugetlb=1", "mmap_max=0", "arena_max=1", "top_pad=67108864"))


def fio(direction, *options, huge_pages=False):
    """Return the bytes a second that fio moves."""
    line = ["fio", "--name=peer", "--output-format=json", "--thread", "--group_reporting", *options]
    if huge_pages:
        line = ["env", f"GLIBC_TUNABLES={HUGE_PAGES}", *line, "--iomem_align=4194304"]
    text = subprocess.run(line, capture_output=True, text=True, check=True).stdout
    return json.loads(text[text.index("{") :])["jobs"][0][direction]["bw_bytes"]


@pytest.fixture
def by_turns(benchmark, note):
    """Call `ours` and `peers`, which each return bytes a second, and note the median of our ratios to each."""

    def compare(what, ours, **peers):
        rates = []
        ratios = {name: [] for name in peers}

        def follow():
            for name, peer in peers.items():
                ratios[name].append(rates[-1] / peer())

        benchmark.pedantic(lambda: rates.append(ours()), teardown=follow, rounds=ROUNDS)
        rate = statistics.median(rates)
        medians = {name: statistics.median(each) for name, each in ratios.items()}
        beside = ", ".join(f"{ratio:.2f}x {name.replace('_', ' ')}" for name, ratio in medians.items())
        note(f"{rate / 2**20:12,.0f} MiB/s   {beside}; {what}", rate=rate, ratios=medians)

    return compare


def direct_options(request, engine, depth, milliseconds):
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
    return options


def compare_reads(by_turns, case, engine, depth):
    name, access, files, samples, size, batch = case
    dataset = {"format": name, "num_files_train": files, "num_samples_per_file": samples, "record_length_bytes": size}
    reader = {"access": access, "batch_size": batch, "read_threads": depth, "odirect": True}
    reader["sample_shuffle"] = "seed" if access == "indexed" else "off"
    workload = dlio.load_workload(None, {"dataset": dataset, "reader": reader, "storage.engine": engine})
    dlio.generate(workload)
    try:
        result = dlio.run(workload).to_dict()
    except dlio.DlioError as error:
        pytest.skip(str(error))
    io = result["io"]
    cores = result["per_rank"][0]["cpu_seconds"] / result["train"]["seconds"]
    smallest = min(path.stat().st_size for path in Path("data/train").iterdir())
    request = min(round(io["bytes_read"] / io["reads"] / 512), smallest // 512) * 512
    milliseconds = max(500, round(1000 * io["bytes_read"] / io["bytes_per_second"]))
    options = direct_options(request, engine, depth, milliseconds)
    by_turns(
        f"requests of {request:,} B at depth {depth}; {cores:.2f} cores busy",
        lambda: dlio.run(workload).to_dict()["io"]["bytes_per_second"],
        fio=lambda: fio("read", *options),
        fio_on_huge_pages=lambda: fio("read", *options, huge_pages=True),
    )


@pytest.mark.parametrize("case", DIRECT)
def test_odirect(by_turns, case):
    compare_reads(by_turns, DIRECT[case], "pread", DEPTH)


@pytest.mark.parametrize("request_bytes", [5_632, 150_528, 1_835_520, 2_828_288])
def test_odirect_of_bare_c(by_turns, request_bytes):
    """What is left of fio's rate when threads fill a batch of 8 MiB and checksum it. fio reuses one buffer."""
    samples = 1024 if request_bytes > 100_000 else 256
    dataset = {"num_files_train": 8, "num_samples_per_file": samples, "record_length_bytes": 114_660}
    dlio.generate(dlio.load_workload(None, {"dataset": dataset}))
    paths = sorted(Path("data/train").iterdir())
    options = direct_options(request_bytes, "pread", DEPTH, 500)
    with direct_reads(paths, request_bytes, ring_bytes=8 << 20, threads=DEPTH, duties=CRC_32C | TIME_REQUESTS) as bare:
        by_turns("bare C", bare, fio_on_huge_pages=lambda: fio("read", *options, huge_pages=True))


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

    by_turns(f"{threads} threads", ours, fio=peer)
