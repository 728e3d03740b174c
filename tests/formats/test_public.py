"""Other projects' files, where they lie beside this checkout, against the libraries that wrote them."""

import h5py
import numpy as np
import pandas
import pytest
import tensorflow as tf

import dlio
from tests.support import assert_samples, load

REFUSED = {
    "py3-objarr.npy": "pickled",
    "blosc_bigendian.h5": "filter 32001",
    "test_byteshuffle_compressed_datasets_latest.hdf5": "open for writing",
}


def hdf5_arrays(path):
    def rows(values):
        values = np.atleast_1d(values)
        if not values.dtype.hasobject:
            return [values[i, ...] for i in range(len(values))]
        return [np.frombuffer(b"".join(np.array(row, object).flat), np.uint8) for row in values]

    found = {}
    with h5py.File(path) as file:
        file.visititems(
            lambda name, item: found.update({name: rows(item[...])}) if isinstance(item, h5py.Dataset) else None
        )
    return found


def numpy_rows(array):
    array = np.atleast_1d(array)
    return [array[i, ...] for i in range(len(array))]


def records(path):
    for kind in ("", "GZIP", "ZLIB"):
        try:
            found = list(tf.data.TFRecordDataset(str(path), kind).as_numpy_iterator())
        except tf.errors.DataLossError:
            continue
        return {None: [np.frombuffer(record, np.uint8) for record in found]}
    raise AssertionError(path)


ORACLES = {
    "hdf5": hdf5_arrays,
    "npy": lambda path: {None: numpy_rows(np.load(path))},
    "npz": lambda path: {name: numpy_rows(array) for name, array in np.load(path).items()},
    "csv": lambda path: {None: pandas.read_csv(path).select_dtypes("number").to_numpy(float)},
    "tfrecord": records,
}


@pytest.mark.filterwarnings("ignore:Reading `.npy`")
@pytest.mark.parametrize("name", ORACLES)
def test_public_files(samples_folder, name):
    paths = sorted((samples_folder / "public" / name).iterdir())
    assert paths
    for path in paths:
        if path.name in REFUSED:
            with pytest.raises(dlio.DlioError, match=REFUSED[path.name]):
                load(path)
            continue
        for key, expected in ORACLES[name](path).items():
            if not len(expected):
                with pytest.raises(dlio.DlioError, match="no samples"):
                    load(path, dataset={"key": key})
                continue
            assert_samples(load(path, dataset={"key": key}, reader={"batch_size": 16}), expected)


@pytest.mark.parametrize("name", ORACLES)
def test_datasets_that_dlio_2_wrote(samples_folder, name):
    assert [sample.size for sample in load(samples_folder / "dlio-made" / name).values()] == [256] * 12
