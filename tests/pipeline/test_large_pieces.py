"""Chunks, row groups and samples that are much larger than a batch must not make the storage look slow."""

from pathlib import Path

import h5py
import numpy as np
import pytest

from dlio.cluster import Cluster
from dlio.phases.discovery import discover
from dlio.pipeline.sizing import SizingInputs, size_pipeline
from tests.support import generate, run, workload


def queued_samples(**reader):
    dataset = discover(workload(reader=reader), Cluster()).dataset
    sizing = size_pipeline(
        dataset.backend, dataset.settings, SizingInputs.of(dataset.index, 1), 1 << 34, in_rounds=False
    )
    return (sizing.queue_batches - sizing.window_batches) * dataset.settings.reader.batch_size


@pytest.mark.parametrize("reader", [{}, {"access": "stream"}, {"queue_bytes": "600KiB"}, {"read_threads": 3}])
@pytest.mark.parametrize("batch_size", [4, 6])
def test_compressed_chunks_are_read_once(reader, batch_size):
    with h5py.File("a.h5", "w") as file:
        rows = np.random.default_rng(0).integers(0, 256, (768, 4096), np.uint8)
        file.create_dataset("records", data=rows, chunks=(48, 4096), compression="gzip")
    io = run("a.h5", reader=reader | {"batch_size": batch_size})["io"]
    assert io["read_amplification"] == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("open_files", [1, 2])
def test_the_queue_outlasts_the_reading_of_row_groups(open_files):
    generate("parquet", files=2, samples=512, size=1000, parquet={"row_group_size": 256})
    assert queued_samples(access="stream", batch_size=4, interleave_files=open_files) >= 256 * open_files


def test_the_queue_outlasts_the_reading_of_the_largest_sample():
    Path("data").mkdir()
    for number in range(100):
        np.save(f"data/{number}.npy", np.ones((1, 100 if number else 10**6), np.uint8))
    assert queued_samples() >= 90
