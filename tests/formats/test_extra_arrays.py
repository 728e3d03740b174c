"""Generated files with several arrays, or in Fortran order, as their own libraries read them."""

from pathlib import Path

import h5py
import numpy as np
import pytest
import safetensors.numpy
import zarr

import dlio
from dlio.errors import UsageError
from tests.formats.native_reading import generate_and_remove
from tests.support import assert_read, generate, load, workload

READERS = {
    "npz": np.load,
    "hdf5": h5py.File,
    "safetensors": safetensors.numpy.load_file,
    "zarr": lambda path: zarr.open_group(path, mode="r"),
}


def extras_for(name):
    compression = {"npz": "zip", "hdf5": "gzip", "zarr": "zstd"}.get(name, "none")
    depth = {"record_dims": [6, 8], "record_element_type": "int16", "compression": compression, "chunk_dims": [2, 3, 8]}
    return [{"name": "depth"} | depth, {"name": "twin", "record_length_bytes": 300}]


@pytest.mark.parametrize("name", READERS)
def test_each_array_has_its_shape_and_bytes_of_its_own(name):
    first = "x" if name == "npz" else "records"
    for _ in range(2):  # The second time, the manifest matches.
        generate(name, 2, 5, 300, extra_arrays=extras_for(name))
    files = [READERS[name](path) for path in sorted(Path("data/train").iterdir())]
    arrays = {key: np.concatenate([file[key][:] for file in files]) for key in (first, "depth", "twin")}
    assert (arrays["depth"].shape, arrays["depth"].dtype) == ((10, 6, 8), np.int16)
    assert len({row.tobytes() for key in (first, "twin") for row in arrays[key]}) == 20
    for key, array in arrays.items():
        assert_read("data", array, key=key)
    assert len(load(dataset={"key": [first, "depth"]}, reader={"verify": "content"})) == 10
    with pytest.raises(UsageError, match=r"Leave dataset\.key unset"):
        load(dataset={"key": "twin"}, reader={"verify": "content"})


def test_the_folders_of_a_stores_arrays_are_removed_with_it():
    generate_and_remove(format="zarr", extra_arrays=extras_for("zarr"), key="records")
    assert not Path("data").exists()


@pytest.mark.parametrize("names", [["../up"], ["labels"], ["records_1"], ["a", "A"]], ids=str)
def test_a_name_must_be_new_and_no_path(names):
    with pytest.raises(UsageError, match=r"dataset\.extra_arrays"):
        workload(dataset={"extra_arrays": [{"name": name} for name in names]})


def test_a_compression_that_the_format_lacks():
    with pytest.raises(UsageError, match="no lzf compression"):
        dlio.generate(workload(dataset={"format": "npz", "extra_arrays": [{"name": "a", "compression": "lzf"}]}))


@pytest.mark.parametrize("name", ["npy", "npz"])
def test_fortran_order(name):
    paths = generate(name, 2, 5, None, record_dims=[4, 3], fortran_order=True)
    arrays = [np.load(path) if name == "npy" else np.load(path)["x"] for path in paths]
    assert all(np.isfortran(array) for array in arrays)
    assert_read("data", np.concatenate(arrays))
    with pytest.raises(UsageError, match="fortran_order"):
        load(reader={"verify": "content"})
