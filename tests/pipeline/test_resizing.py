import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dlio
from dlio._native.columns import AT, LENGTH, table
from dlio._native.copying import resize
from tests.support import FORMATS, assert_read, assert_samples, generate, load, run, workload


@given(st.lists(st.sampled_from([0, 1, 7, 4095, 4096, 5001, 20_000]), min_size=1, max_size=5), st.integers(1, 17_000))
def test_the_kernel_does_what_numpy_does(lengths, size):
    source = np.random.default_rng(size).integers(0, 256, sum(lengths) + 1, np.uint8)
    samples = table(len(lengths))
    places = np.arange(len(lengths))[::-1]
    out = np.ones(len(lengths) * size + 1, np.uint8)
    samples[:, AT] = np.cumsum(lengths) - lengths
    samples[:, LENGTH] = lengths
    expected = [np.resize(source[at : at + length], size) for at, length in samples[::-1, [AT, LENGTH]]]
    resize(source, samples, places, out, size)
    assert out.tobytes() == np.concatenate(expected).tobytes() + b"\1"


@pytest.mark.parametrize("size", [100, 9000])
@pytest.mark.parametrize("name", FORMATS)
def test_samples_are_cut_or_repeated(name, size):
    generate(name, files=3, size=5000, record_length_bytes_stdev=900)
    plain = load()
    assert_read("data", [np.resize(plain[n].view(np.uint8), size) for n in range(15)], record_length_bytes_resize=size)


def test_a_transformed_batch_is_one_array_of_that_shape_and_type():
    generate(record_length_bytes_stdev=50)
    plain = load()
    reader = {"transformed_record_dims": [3, 40], "transformed_record_element_type": "int32", "batch_size": 5}
    expected = [np.resize(plain[number], 480).view(np.int32).reshape(3, 40) for number in range(10)]
    assert_samples(load(reader=reader | {"sample_shuffle": "seed", "shuffle_size": 3}), expected)
    with dlio.Loader(workload(reader=reader)) as loader:
        batch = next(loader)
    assert batch.array().shape == (5, 3, 40)
    assert np.shares_memory(batch.array(), batch[4])


@pytest.mark.parametrize(
    ("name", "reader"),
    [
        ("tfrecord", {}),
        ("tfrecord", {"read_type": "memory"}),
        ("tfrecord", {"data_loader": "synthetic"}),
        ("tfrecord", {"use_framework_loader": True}),
        ("npz", {"use_framework_loader": True, "access": "stream"}),
        ("npz", {"use_framework_loader": True}),
    ],
)
def test_a_run_delivers_resized_samples_with_every_loader(name, reader):
    generate(name, record_length_bytes_stdev=50)
    result = run(dataset={"record_length_bytes_resize": 333}, reader=reader | {"batch_size": 3}, train={"epochs": 2})
    assert result["train"]["sample_bytes"] == 20 * 333


def test_small_samples_that_grow_stay_within_the_queues_bound():
    generate(samples=200, size=16)
    result = run(dataset={"record_length_bytes_resize": "256KiB"}, reader={"queue_bytes": "4MiB"})
    assert 256 << 10 < result["io"]["queue_peak_bytes"] <= 4 << 20


@pytest.mark.parametrize("name", ["tfrecord", "hdf5", "npz"])
def test_every_engine_resizes_many_jobs_of_direct_reads(name, engine, direct_reads):
    generate(name, files=3, samples=40, size=9001)
    expected = [np.resize(sample, 10_000) for _, sample in sorted(load().items())]
    reader = {"odirect": engine != "aiofiles", "read_threads": 3, "computation_threads": 3, "batch_size": 30}
    dataset = {"record_length_bytes_resize": 10_000}
    assert_samples(load(dataset=dataset, reader=reader, storage={"engine": engine}), expected)
