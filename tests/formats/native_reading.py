"""What the tests of Megatron, MDS and Zarr share."""

import time

import numpy as np
import pytest

import dlio
from tests.support import answer, assert_samples, load, run, this_process, workload


def noise(seed, shape, dtype=np.uint8):
    return np.random.default_rng(seed).integers(0, 100, shape).astype(dtype)


def refusal(place="data", kind=dlio.DlioError, **dataset):
    with pytest.raises(kind) as caught:
        load(place, dataset=dataset)
    return str(caught.value)


def in_order(loaded):
    return [loaded[number] for number in range(len(loaded))]


def let_times_settle():
    """The index of a file that has only just changed is not cached."""
    time.sleep(0.03)


def assert_read_directly(place, expected, **dataset):
    for engine in ("pread", "io_uring"):
        reader = {"odirect": True, "batch_size": 3, "sample_shuffle": "seed"}
        assert_samples(load(place, dataset=dataset, reader=reader, storage={"engine": engine}), expected)


def assert_imitated(place):
    answer("inspect", place, "--write-workload", "like.yaml", via=this_process)
    original = run(place)
    imitation = dlio.run(dlio.load_workload("like.yaml", {"dataset.data_folder": "like"})).to_dict()
    assert imitation["train"]["samples"] == original["train"]["samples"]
    for figure in ("bytes_read", "reads"):
        assert imitation["io"][figure] == pytest.approx(original["io"][figure], rel=0.05)


def generate_and_remove(**dataset):
    keys = {"num_files_train": 3, "num_samples_per_file": 4, "record_length_bytes": 64, "keep_files": False}
    return dlio.run(workload(workflow={"generate_data": True}, dataset=keys | dataset)).to_dict()


def damaged_copies(data, seed, count):
    """Yield `data` with a few bytes changed, and sometimes cut short."""
    random = np.random.default_rng(seed)
    for _ in range(count):
        copy = np.frombuffer(data, np.uint8).copy()
        places = random.integers(0, len(copy), random.integers(1, 4))
        copy[places] = random.choice([0, 1, 48, 57, 127, 128, 255], len(places))
        yield copy[: random.integers(len(copy)) if random.random() < 0.2 else None].tobytes()
