"""safetensors beside its own library, and how the indexing of array files grows."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file

import dlio


@pytest.mark.parametrize(("samples", "size", "batch"), [(16_384, 4_096, 64), (512, 131_072, 16)])
def test_read(beside, samples, size, batch):
    dataset = {"format": "safetensors", "num_files_train": 4, "num_samples_per_file": samples}
    reader = {"batch_size": batch, "read_threads": 2, "cache": "keep", "sample_shuffle": "seed"}
    workload = dlio.load_workload(None, {"dataset": dataset | {"record_length_bytes": size}, "reader": reader})
    dlio.generate(workload)

    def ours():
        with dlio.Loader(workload) as loader:
            return sum(map(len, loader))

    def read(path):
        with safe_open(path, "numpy") as file:
            rows = file.get_slice("records")
            batches = np.random.default_rng(0).permutation(samples).reshape(-1, batch).tolist()
            return sum(len(np.concatenate([rows[row : row + 1] for row in ids])) for ids in batches)

    def peer():
        with ThreadPoolExecutor(2) as pool:
            return sum(pool.map(read, Path("data/train").iterdir()))

    assert ours() == peer() == 4 * samples
    beside(ours, "get_slice by batch in two threads", peer, 4 * samples, "samples")


def write_safetensors(folder, times):
    for number in range(200 * times):
        save_file({"x": np.ones((4, 8)), "y": np.arange(4)}, folder / f"{number}.safetensors")


def write_hdf5_groups(folder, times):
    with h5py.File(folder / "a.h5", "w") as file:
        for number in range(500 * times):
            file[f"scan_{number}/image"] = np.ones((4 + number % 50, 8))


@pytest.mark.parametrize("write", [write_safetensors, write_hdf5_groups])
def test_indexing_grows_linearly(note, write):
    def seconds(times):
        folder = Path(f"data-{times}")
        folder.mkdir()
        write(folder, times)
        workload = dlio.load_workload(None, {"dataset.data_folder": str(folder), "dataset.index_cache": False})
        dlio.Loader(workload).close()
        start = time.process_time()
        dlio.Loader(workload).close()
        return time.process_time() - start

    small = seconds(1)
    large = seconds(10)
    note(f"{large / small:.1f} times the CPU time at ten times the size, which takes {large:.2f} s")
    assert large < 15 * small
