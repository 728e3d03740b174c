"""An I/O regression suite. Save a baseline, and later fail if a test has become a fifth slower:

    pytest examples/regression --benchmark-save=baseline
    pytest examples/regression --benchmark-compare --benchmark-compare-fail=median:20%

The datasets go below pytest's `--basetemp`, so point that at a new folder on the storage that you want to watch.
"""

from pathlib import Path

import numpy as np
import pytest

SHAPE = {"dataset.num_files_train": 8, "dataset.num_samples_per_file": 32, "dataset.record_length_bytes": "64KiB"}


@pytest.mark.parametrize("name", ["tfrecord", "hdf5"])
def test_the_storage(name, dlio_dataset, dlio_benchmark):
    workload = dlio_dataset(None, SHAPE | {"dataset.format": name, "reader.batch_size": 16, "reader.read_threads": 2})
    assert dlio_benchmark(workload).to_dict()["train"]["samples"] == 256


def test_my_loader(dlio_dataset, dlio_benchmark):
    folder = Path(dlio_dataset(None, SHAPE | {"dataset.format": "npz"}).dataset.data_folder)

    def my_loader():
        for path in sorted(folder.rglob("*.npz")):
            with np.load(path) as archive:
                yield from np.split(archive["x"], 2)

    assert dlio_benchmark(my_loader, step_seconds=0.001).to_dict()["train"]["samples"] == 256
