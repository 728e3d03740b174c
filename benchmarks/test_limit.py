"""Beside the copy limit: bare threads that request the same bytes from the page cache, and never look at them."""

import os
import statistics
from pathlib import Path

import h5py
import numpy as np
import pytest

import dlio
from benchmarks.conftest import ROUNDS
from benchmarks.probes import CHECK_FILES, CRC_32, CRC_32C, HAND_OVER, TIME_REQUESTS, copy_limit, gil_share

# format, files, samples a file, bytes a sample, batch
CASES = {
    "tfrecord-112KiB": ("tfrecord", 8, 1_024, 114_660, 64),
    "tfrecord-20KB": ("tfrecord", 8, 4_000, 20_000, 128),
    "tfrecord-2.5KB": ("tfrecord", 8, 24_000, 2_500, 48),
    "tfrecord-2.8MB": ("tfrecord", 256, 1, 2_828_486, 1),
    "webdataset-112KiB": ("webdataset", 8, 1_000, 114_660, 64),
    "webdataset-30KB": ("webdataset", 8, 3_000, 30_000, 256),
    "hdf5-4KiB": ("hdf5", 1, 65_536, 4_096, 64),
    "hdf5-50KB": ("hdf5", 1, 16_384, 50_000, 16),
    "npz-16MiB": ("npz", 48, 1, 16 << 20, 4),
    "npz-1MB": ("npz", 800, 1, 1_000_000, 8),
    "jpeg-315KiB": ("jpeg", 3_000, 1, 322_957, 24),
    "jpeg-8KB": ("jpeg", 40_000, 1, 8_000, 256),
}
# Their decoding or their memory map has no copy limit.
OTHER_CASES = {
    "csv": ("csv", 8, 2_048, 4_608, 64),
    "mmap-2KiB": ("mmap_indexed_binary", 1, 400_000, 2_048, 1_024),
    "parquet-112KiB": ("parquet", 8, 1_000, 114_660, 64),
}
STREAMED = ("tfrecord", "webdataset", "csv", "parquet")
THREADS = [count for count in (1, 2, 4, 8, 16) if count <= len(os.sched_getaffinity(0))]


def reading(dataset, batch, *, shuffled, threads=2):
    reader = {"batch_size": batch, "read_threads": threads, "cache": "keep"}
    reader["sample_shuffle"] = "seed" if shuffled else "off"
    return dlio.load_workload(None, {"dataset": dataset, "reader": reader, "train.epochs": 5})


def generated(case, threads=2):
    name, files, samples, size, batch = case
    dataset = {"format": name, "num_files_train": files, "num_samples_per_file": samples, "record_length_bytes": size}
    workload = reading(dataset, batch, shuffled=name not in STREAMED, threads=threads)
    dlio.generate(workload)
    os.sync()  # or writing the files back would share the cores
    return workload


def compare(benchmark, note, case, threads):
    name, files, samples, _, batch = case
    workload = generated(case, threads)
    paths = sorted(map(str, Path("data/train").iterdir()))
    rates = []
    shares = []

    def ours():
        epochs = dlio.run(workload).to_dict()["train"]["epochs"]
        rates.append(statistics.median(epoch["samples_per_second"] for epoch in epochs))

    shuffled = name not in STREAMED
    with copy_limit(paths, samples_per_file=samples, batch_size=batch, shuffled=shuffled, threads=threads) as seconds:
        benchmark.pedantic(ours, teardown=lambda: shares.append(rates[-1] * seconds() / files / samples), rounds=ROUNDS)
    rate = statistics.median(rates)
    share = statistics.median(shares)
    note(f"{rate:12,.0f} samples/s {share:6.2f} of the limit", rate=rate, share=share)


@pytest.mark.parametrize("case", CASES)
def test_share_of_the_limit(benchmark, note, case):
    compare(benchmark, note, CASES[case], 2)


@pytest.mark.parametrize("threads", THREADS)
@pytest.mark.parametrize("case", ["tfrecord-112KiB", "hdf5-4KiB"])
def test_threads(benchmark, note, case, threads):
    compare(benchmark, note, CASES[case], threads)


@pytest.mark.parametrize(
    ("case", "checksum", "start"),
    [
        ("tfrecord-112KiB", CRC_32C, 0),
        ("tfrecord-2.5KB", CRC_32C, 0),
        ("tfrecord-2.8MB", CRC_32C, 0),
        ("npz-16MiB", CRC_32, 0),
        ("hdf5-4KiB", 0, 2048),  # h5py begins an array there, so each sample lies in two pages.
        ("jpeg-8KB", 0, 0),
    ],
)
def test_share_of_bare_c_with_the_duties(benchmark, note, case, checksum, start):
    """What is left of the limit before any sample is found or ordered, and with no queue."""
    name, _, samples, size, batch = CASES[case]
    generated(CASES[case])
    paths = sorted(map(str, Path("data/train").iterdir()))
    shape = {"samples_per_file": samples, "sample_bytes": size, "batch_size": batch, "shuffled": name not in STREAMED}
    duties = checksum | TIME_REQUESTS | CHECK_FILES | HAND_OVER
    shares = []
    with copy_limit(paths, **shape) as bare, copy_limit(paths, **shape, duties=duties, start=start) as dutiful:
        benchmark.pedantic(lambda: shares.append(bare() / dutiful()), rounds=ROUNDS)
    note(f"{statistics.median(shares):12.2f} of the limit", share=statistics.median(shares))


def note_gil(benchmark, note, workload):
    share = benchmark.pedantic(gil_share, (workload,), rounds=1)
    note(f"{share:12.1%} of the CPU time under the GIL", gil_share=share)


@pytest.mark.parametrize("case", CASES | OTHER_CASES)
def test_gil(benchmark, note, case):
    note_gil(benchmark, note, generated((CASES | OTHER_CASES)[case]))


def test_gil_hdf5_gzip(benchmark, note):
    values = np.random.default_rng(0).integers(0, 16, (4096, 40_960), np.uint8)
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("records", data=values, chunks=(1, 40_960), compression="gzip")
    note_gil(benchmark, note, reading({"data_folder": "a.h5"}, 32, shuffled=True))


def test_gil_jpeg_decoded(benchmark, note):
    dataset = {"format": "jpeg", "num_files_train": 256, "record_dims": [375, 500, 3], "decode_images": True}
    dlio.generate(workload := reading(dataset, 32, shuffled=True))
    note_gil(benchmark, note, workload)


def test_gil_parquet_of_200_columns(benchmark, note):
    dataset = {"data_folder": "data", "num_files_train": 2, "num_samples_per_file": 393_216}
    keys = {"dataset": dataset, "reader.read_threads": 2, "reader.cache": "keep", "train.computation_time": 0}
    dlio.generate(workload := dlio.load_workload("dlrm_b200", keys))
    note_gil(benchmark, note, workload)
