"""The keys that arrange generated chunks, with h5py and zarr as the oracles."""

from pathlib import Path

import h5py
import numpy as np
import pytest
import zarr

from dlio.errors import UsageError
from tests.support import assert_read, generate, load, run


def values_of(name, folder="data"):
    (path,) = Path(folder, "train").iterdir()
    if name == "zarr":
        return zarr.open_array(path)[...]
    with h5py.File(path) as file:
        return file["records"][...]


def test_chunks_that_differ_by_file():
    paths = generate("hdf5", 4, 6, None, record_dims=[40], chunk_dims_by_file=[[2, 10], [20]])
    for path, chunk in zip(paths, [(2, 10), (2, 10), (1, 20), (1, 20)], strict=True):
        with h5py.File(path) as file:
            assert file["records"].chunks == chunk
    assert run(reader={"verify": "content"})["train"]["samples"] == 24
    with pytest.raises(UsageError, match="chunk_dims_by_file has 3 axes"):
        generate("hdf5", 1, 6, 40, "other", chunk_dims_by_file=[[2, 2, 2]])


@pytest.mark.parametrize(
    ("name", "keys"),
    [("zarr", {}), ("zarr", {"shard_samples": 3}), ("hdf5", {}), ("hdf5", {"compression": "gzip"})],
    ids=str,
)
@pytest.mark.parametrize(("share", "stored"), [(0.25, [0, 1, 2, 4, 5, 6]), (0.75, [0, 4])])
def test_absent_chunks(name, keys, share, stored):
    generate(name, 1, 8, 40, absent_chunks=share, **keys)
    values = values_of(name)
    assert np.flatnonzero(values.any(1)).tolist() == stored
    assert_read("data", values)
    with pytest.raises(UsageError, match="absent_chunks"):
        run(reader={"verify": "content"})


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("zarr", {"shard_samples": 12, "compression": "zstd"}),
        ("hdf5", {}),
        ("hdf5", {"compression": "lzf"}),
        ("hdf5", {"compression": "gzip"}),
    ],
    ids=str,
)
def test_runs_of_chunks_hold_the_same_samples_and_take_a_request_each(name, keys):
    shape = {"record_dims": [9, 500], "record_element_type": "int16", "chunk_dims": [1, 5, 300]}
    generate(name, 1, 20, None, chunk_run_length=2, **shape, **keys)
    generate("npy", 1, 20, None, "plain", **shape)
    values = values_of(name)
    assert np.array_equal(values, list(load("plain").values()))
    assert_read("data", values)
    assert run(reader={"access": "stream", "verify": "content"})["io"]["reads"] == 20 * 4 // 2


def test_a_shard_holds_whole_chunks():
    with pytest.raises(UsageError, match="shard_samples is 5, and a chunk has 2"):
        generate("zarr", 1, 8, 40, chunk_dims=[2, 40], shard_samples=5)
