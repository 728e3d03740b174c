"""Other projects' files, where they lie beside this checkout, against the libraries that wrote them."""

import h5py
import numpy as np
import pandas
import pytest
import tensorflow as tf
from PIL import Image

import dlio
from tests.support import assert_read, assert_samples, load, run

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


def dlios_records(path):
    examples = map(tf.train.Example.FromString, tf.data.TFRecordDataset(str(path)).as_numpy_iterator())
    return [np.frombuffer(one.features.feature["image"].bytes_list.value[0], np.uint8) for one in examples]


def dlios_binary(path):
    offsets, sizes = (np.fromfile(f"{path}.{kind}.idx", np.uint64).tolist() for kind in ("off", "sz"))
    return [np.fromfile(path, np.uint8, size, offset=offset) for offset, size in zip(offsets, sizes, strict=True)]


DLIO_ORACLES = {
    "tfrecord": dlios_records,
    "hdf5": lambda path: hdf5_arrays(path)["records_0"],
    "npz": lambda path: np.moveaxis(np.load(path)["x"], -1, 0),
    "npy": lambda path: np.moveaxis(np.load(path), -1, 0),
    "csv": lambda path: pandas.read_csv(path, header=None).to_numpy(float),
    "jpeg": lambda path: [np.fromfile(path, np.uint8)],
    "png": lambda path: [np.fromfile(path, np.uint8)],
    "indexed_binary": dlios_binary,
}


def test_every_dataset_that_dlio_2_wrote(samples_folder):
    folders = [folder for folder in (samples_folder / "dlio-made").iterdir() if folder.is_dir()]
    assert {folder.name for folder in folders} == set(DLIO_ORACLES)
    for folder in folders:
        name = folder.name
        paths = sorted(folder.glob(f"train/*/*.{folder.name}"), key=lambda path: path.name)
        expected = [sample for path in paths for sample in DLIO_ORACLES[name](path)]
        assert len(expected) == (4 if name in ("jpeg", "png") else 12)
        assert_read(folder, expected)
        assert run(folder)["train"]["sample_bytes"] == sum(sample.nbytes for sample in expected)
        if name in ("jpeg", "png"):
            assert_read(folder, [np.asarray(Image.open(path).convert("RGB")) for path in paths], decode_images=True)
        if name == "indexed_binary":
            assert_read(folder, expected, format="mmap_indexed_binary")
