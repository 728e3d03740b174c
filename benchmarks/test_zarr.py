"""Zarr, beside the zarr package, which is given whole batches in order. Our time includes the listing."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import zarr

import dlio
from benchmarks.reading import check_linear_indexing, generate

SHAPE = (1024, 128, 128)
BATCH = 32
CASES = {
    "plain": {"chunks": (1, 128, 128), "compressors": None},
    "zstd": {"chunks": (1, 128, 128)},
    "sharded": {"chunks": (1, 128, 128), "shards": (256, 128, 128)},
    "v2-blosc-tiles": {"chunks": (16, 64, 64), "zarr_format": 2, "compressors": {"id": "blosc"}},
}


@pytest.mark.parametrize("case", CASES)
def test_read_zarr(beside, case):
    values = np.random.default_rng(0).integers(0, 1000, SHAPE, np.int16)
    array = zarr.create_array("data", data=values, **CASES[case])
    reader = {"batch_size": BATCH, "read_threads": 2, "cache": "keep"}
    workload = dlio.load_workload(None, {"dataset.data_folder": "data", "reader": reader})

    def ours():
        with dlio.Loader(workload) as loader:
            return sum(map(len, loader))

    def peer():
        with ThreadPoolExecutor(2) as pool:
            return sum(pool.map(lambda start: len(array[start : start + BATCH]), range(0, len(values), BATCH)))

    assert ours() == peer() == len(values)
    beside(ours, "zarr by batch in two threads", peer, len(values), "samples")


def test_zarr_indexing_grows_linearly(benchmark, note):
    for folder, count in {"small": 2_000, "large": 20_000}.items():
        generate(folder, format="zarr", num_files_train=1, num_samples_per_file=count, record_length_bytes=16)
    check_linear_indexing(benchmark, note, "small/train", "large/train")
