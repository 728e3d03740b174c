"""An I/O regression suite. Save a baseline, and later fail if a test has become slower:

    pytest examples/regression --benchmark-save=baseline
    pytest examples/regression --benchmark-compare --benchmark-compare-fail=median:15%

A shared machine's speed can halve from one minute to the next, so neither test compares a bare time.
The datasets go below pytest's `--basetemp`, so point that at a new folder on the storage that you want to watch.
"""

from pathlib import Path

import numpy as np
import pytest

SHAPE = {"dataset.num_files_train": 8, "dataset.num_samples_per_file": 32, "dataset.record_length_bytes": "64KiB"}


@pytest.mark.parametrize("name", ["tfrecord", "hdf5"])
def test_the_storage(name, dlio_dataset, dlio_benchmark):
    """The steps need 50 MiB/s, and set the time until the storage gives less. Put in those of your own training."""
    reading = {"dataset.format": name, "reader.batch_size": 16, "reader.read_threads": 2}
    workload = dlio_dataset(None, SHAPE | reading | {"train.computation_time": 0.02})
    assert dlio_benchmark(workload).to_dict()["train"]["samples"] == 256


def test_my_loader(dlio_dataset, dlio_benchmark):
    """The loader is timed in turns with a reference that never changes, and their ratio is compared."""
    paths = sorted(Path(dlio_dataset(None, SHAPE | {"dataset.format": "npz"}).dataset.data_folder).rglob("*.npz"))

    def reference():
        for path in paths:
            with np.load(path) as archive:
                yield archive["x"]

    def my_loader():
        for path in paths:
            with np.load(path) as archive:
                yield from np.split(archive["x"], 2)

    assert dlio_benchmark(my_loader, rounds=41, beside=reference).to_dict()["train"]["samples"] == 256
