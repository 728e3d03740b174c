"""We read what other libraries write."""

import io
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import tensorflow as tf

import dlio
from tests.support import assert_read, load, run

RANDOM = np.random.default_rng(0)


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
        {"chunks": (3, 4, 1), "compression": "gzip", "shuffle": True, "fletcher32": True},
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


@pytest.mark.parametrize("options", [{"scaleoffset": 0, "fillvalue": 9}, None])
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
        file["a"] = np.arange(4)
        file["g/b"] = np.ones((2, 3))
    np.savez("a.npz", a=np.arange(4), b=np.ones((2, 3)))
    for path, key in (("a.h5", "g/b"), ("a.npz", "b")):
        with pytest.raises(dlio.DlioError, match=f"several arrays.*{key} .*, a "):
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

    data = RANDOM.random((4, 3))
    pipe = Pipe()
    np.savez(pipe, x=data)
    Path("a.npz").write_bytes(pipe.getvalue())
    with zipfile.ZipFile("a.npz") as archive:
        assert archive.infolist()[0].flag_bits & 8
    assert_read("a.npz", data)


def test_hdf5_values_of_variable_length():
    blobs = [RANDOM.integers(0, 9, size).astype("<i2") for size in (3, 0, 0, 700, 1, 0)]
    words = ["one", "", "zwölf"]
    with h5py.File("a.h5", "w") as file:
        records = file.create_dataset("blobs", len(blobs), h5py.vlen_dtype("<i2"))
        for number, blob in enumerate(blobs):
            records[number] = blob
        file["words"] = words
        file["word"] = "alone"
        file.create_dataset("links", 2, h5py.ref_dtype)
    assert_read("a.h5", blobs, key="blobs")
    assert_read("a.h5", [np.frombuffer(word.encode(), np.uint8) for word in words], key="words")
    assert_read("a.h5", [np.frombuffer(b"alone", np.uint8)], key="word")
    with pytest.raises(dlio.DlioError, match="references"):
        load("a.h5", dataset={"key": "links"})


def test_hdf5_that_claims_far_more_than_it_holds_is_refused():
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("records", (2, 2**40), "u1", chunks=(1, 1024))
    with pytest.raises(dlio.DlioError, match="beyond the limit"):
        load("a.h5")


def test_a_missing_filter_is_named_before_any_choice_of_array():
    with h5py.File("a.h5", "w") as file:
        for name in "ab":
            file.create_dataset(name, (2, 3), "u1", compression=399, allow_unknown_filter=True)
    with pytest.raises(dlio.DlioError, match="needs HDF5 filter 399"):
        load("a.h5")


def test_hdf5_that_a_writer_left_open_is_refused():
    with h5py.File("open.h5", "w", libver="latest") as file:
        file["records"] = np.ones(3)
        file.flush()
        Path("a.h5").write_bytes(Path("open.h5").read_bytes())
    with pytest.raises(dlio.DlioError, match="open for writing"):
        load("a.h5")
