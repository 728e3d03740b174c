"""We read what other libraries write."""

import gzip
import io
import logging
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pandas
import pytest
import tensorflow as tf

import dlio
from tests.support import assert_samples, load, run

RANDOM = np.random.default_rng(0)
READERS = [
    {"access": "stream", "batch_size": 3, "read_threads": 2},
    {"access": "indexed", "batch_size": 5},
    {"access": "indexed", "batch_size": 4, "read_threads": 3, "sample_shuffle": "seed"},
]


def assert_read(place, expected, **dataset):
    for reader in READERS:
        assert_samples(load(place, dataset=dataset, reader=reader), expected)


def write_records(path, records, compression=""):
    with tf.io.TFRecordWriter(str(path), compression) as out:
        for record in records:
            out.write(record)


def example(**features):
    record = tf.train.Example()
    for name, value in features.items():
        if isinstance(value, bytes):
            record.features.feature[name].bytes_list.value.append(value)
        elif value.dtype.kind == "f":
            record.features.feature[name].float_list.value.extend(value)
        else:
            record.features.feature[name].int64_list.value.extend(value)
    return record.SerializeToString()


@pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB"])
def test_uneven_tfrecord_shards_in_natural_order(compression):
    sizes = [[5, 0, 100_000, 70_000, *[3] * 30, 1_200_000, 9], [], [40], [200] * 11]
    shards = [[RANDOM.bytes(size) for size in shard] for shard in sizes]
    for number, shard in zip((1, 2, 9, 10), shards, strict=True):
        records = [example(label=np.array([7]), image=data, zzz=b"other") for data in shard]
        write_records(f"part-{number}.tfrecord", records, compression)
    assert_read(".", [np.frombuffer(data, np.uint8) for shard in shards for data in shard])


def test_tfrecord_features_of_each_kind_and_whole_records():
    floats = [RANDOM.random(n, np.float32) for n in (3, 0, 200)]
    integers = [np.array(values, np.int64) for values in ([1, -1, 2**62], [], range(300))]
    records = [example(f=f, i=i) for f, i in zip(floats, integers, strict=True)]
    write_records("a.tfrecord", records)
    assert_read("a.tfrecord", floats, key="f")
    assert_read("a.tfrecord", integers, key="i")
    assert_read("a.tfrecord", [np.frombuffer(record, np.uint8) for record in records])
    with pytest.raises(dlio.DlioError, match=r"no feature named g.*one of: f, i"):
        load("a.tfrecord", dataset={"key": "g"})
    write_records("raw", [b"\xff\xff", b"", b"plain text"])
    assert_read("raw", [np.frombuffer(data, np.uint8) for data in (b"\xff\xff", b"", b"plain text")], format="tfrecord")


def test_a_record_that_lacks_the_feature_is_an_error():
    write_records("a.tfrecord", [example(image=b"1"), example(other=b"2")])
    with pytest.raises(dlio.DlioError, match=r"a\.tfrecord.*lacks the feature"):
        load("a.tfrecord")


@pytest.mark.parametrize("dtype", ["u1", "<f4", ">i8", [("a", "<i2"), ("b", "<f8", (2,))]])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"chunks": (1, 5, 6)},
        {"chunks": (4, 2, 4)},
        {"chunks": (4, 2, 4), "compression": "gzip"},
        {"chunks": (3, 5, 6), "compression": "lzf"},
        {"chunks": (2, 3, 6), "compression": "gzip", "shuffle": True},
        {"chunks": (2, 3, 6), "compression": "lzf", "shuffle": True},
    ],
    ids=str,
)
def test_hdf5_layouts_on_the_native_path(dtype, options):
    expected = []
    for number, count in enumerate((10, 4, 9)):
        data = RANDOM.integers(0, 3, (count, 5, 6 * np.dtype(dtype).itemsize), np.uint8).view(dtype)
        with h5py.File(f"{number}.h5", "w", libver="latest" if number else "earliest") as file:
            file.create_dataset("records", data=data, **options)
        expected += list(data)
    assert_read(".", expected)
    assert not [warning for warning in run("*.h5")["warnings"] if "h5py" in warning]


def test_hdf5_files_of_mixed_layouts_one_sample_and_a_user_block():
    data = np.arange(42, dtype=np.float32).reshape(7, 6)
    with h5py.File("0.h5", "w", userblock_size=1024) as file:
        file["group/only"] = data[:3]
    assert_read("0.h5", data[:3])
    with h5py.File("1.h5", "w") as file:
        file.create_dataset("records", data=data[3:4], compression="gzip", chunks=(1, 4))
    with h5py.File("2.h5", "w") as file:
        file["x"] = data[:0]
    with h5py.File("3.h5", "w") as file:
        file.create_dataset("image", data=data[4:], chunks=(2, 6))
    assert_read(".", data)


@pytest.mark.parametrize(
    "options", [{"fletcher32": True}, {"scaleoffset": 0}, {"chunks": (2, 3), "fillvalue": 9}, None]
)
def test_other_hdf5_layouts_go_through_h5py_with_a_warning(options):
    with h5py.File("a.h5", "w") as file:
        records = file.create_dataset("records", (7, 3), ">i4", **options or {})
        if options:
            records[:3] = np.arange(9).reshape(3, 3)
        expected = records[...]
    assert_read("a.h5", expected)
    result = run("a.h5")
    assert any("h5py reads it" in warning for warning in result["warnings"])
    assert result["io"]["bytes_read"] > 0


def test_the_key_chooses_among_arrays():
    with h5py.File("a.h5", "w") as file:
        file["a"], file["g/b"] = np.arange(4), np.ones((2, 3))
    np.savez("a.npz", a=np.arange(4), b=np.ones((2, 3)))
    for path, key in (("a.h5", "g/b"), ("a.npz", "b")):
        with pytest.raises(dlio.DlioError, match=f"several arrays.*a, {key}"):
            load(path)
        assert_read(path, np.ones((2, 3)), key=key)
        assert_read(path, np.arange(4), key="a")


@pytest.mark.parametrize("savers", ["ss", "cc", "sc"])
@pytest.mark.parametrize("counts", [(6, 11), (1, 1), (0, 3)])
def test_npz_stored_deflated_and_mixed(savers, counts):
    arrays = [RANDOM.random((count, 3, 4 + count)).astype(np.float32) for count in counts]
    for number, (saver, array) in enumerate(zip(savers, arrays, strict=True)):
        (np.savez if saver == "s" else np.savez_compressed)(f"{number}.npz", y=np.zeros(len(array)), x=array)
    assert_read(".", [sample for array in arrays for sample in array])


def test_an_npz_that_was_streamed_has_its_checksum_only_in_the_directory():
    class Pipe(io.BytesIO):
        def seek(self, *_):
            raise OSError

    data, pipe = RANDOM.random((4, 3)), Pipe()
    np.savez(pipe, x=data)
    Path("a.npz").write_bytes(pipe.getvalue())
    with zipfile.ZipFile("a.npz") as archive:
        assert archive.infolist()[0].flag_bits & 8
    assert_read("a.npz", data)


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"x": np.array([{}, 1], object)}, "pickled"),
        ({"x": np.asfortranarray(np.ones((3, 4)))}, "Fortran"),
        ({"x": np.ones((4, 4, 3)), "y": np.zeros(3)}, "last axis"),
    ],
)
def test_npz_that_would_be_misread_is_refused(arrays, cause):
    np.savez("a.npz", **arrays)
    with pytest.raises(dlio.DlioError, match=cause):
        load("a.npz")


@pytest.mark.parametrize("suffix", ["", ".gz", ".bz2", ".zip", ".xz"])
@pytest.mark.parametrize("header", [False, True, list("abcde")])
def test_csv_from_pandas(suffix, header):
    data = RANDOM.normal(size=(23, 5)) * 10.0 ** RANDOM.integers(-9, 9, (23, 5))
    data[4, 2] = np.nan
    for number, part in enumerate((data[:9], data[9:])):
        pandas.DataFrame(part).to_csv(f"{number}.csv{suffix}", header=header, index=False)
    assert_read(".", data)


@pytest.mark.parametrize(
    "text",
    [
        b"1,2.5\n3,4",
        b"\xef\xbb\xbf1,2.5\r\n\r\n3,4\r\n\r\n",
        b'"a, b","c\nd"\n"1","2.5"\n3,4\n',
        b'x,name,y\n1,"one, ""1""\nuno",2.5\n3,5" disk,4\n',
        b"x,sparse,y\n1,,2.5\n3,bob,4\n",
        b"2020-01-01,1,2.5\n2020-01-02,3,4\n",
    ],
)
def test_csv_as_it_is_commonly_saved(text):
    Path("a.csv").write_bytes(text)
    assert_read("a.csv", np.array([[1, 2.5], [3, 4]]))


def test_text_columns_are_named_in_a_warning():
    Path("a.csv").write_text("x,name\n1,a\n2,b\n")
    assert "CSV columns of text are left out: name." in run("a.csv")["warnings"]


def test_an_ambiguous_csv_header_gets_a_warning_and_a_key(caplog):
    Path("a.csv").write_text("0,1,2\n7,7,7\n")
    with caplog.at_level(logging.WARNING, "dlio"):
        assert_read("a.csv", np.full((1, 3), 7.0))
    assert "dataset.csv_header=false" in caplog.text
    assert_read("a.csv", np.array([[0.0, 1, 2], [7, 7, 7]]), csv_header=False)


@pytest.mark.parametrize("text", [b"1,5;2,5\n3,5;4,5\n", b"1\t2\n3\t4\n", "1,2\n".encode("utf-16"), b"1,2\r3,4\r"])
def test_other_csv_dialects_are_refused(text):
    Path("a.csv").write_bytes(text)
    with pytest.raises(dlio.DlioError, match="not comma-separated"):
        load("a.csv")


def test_gzip_files_of_several_members():
    Path("a.csv.gz").write_bytes(gzip.compress(b"1,2\n3,") + gzip.compress(b"") + gzip.compress(b"4\n") + bytes(9))
    assert_read("a.csv.gz", np.array([[1.0, 2], [3, 4]]))


@pytest.mark.parametrize("name", ["tfrecord", "hdf5", "csv"])
def test_datasets_that_dlio_2_wrote(samples_folder, name):
    assert [sample.size for sample in load(samples_folder / "dlio-made" / name).values()] == [256] * 12
