"""Other libraries read what we write, and get the samples that we get."""

import hashlib
import zipfile

import h5py
import numpy as np
import pytest

import dlio
from dlio._native import prng
from dlio._native.content import Content
from tests.support import COMPRESSIONS, FORMATS, assert_samples, generate, load, read_with_library, workload


@pytest.mark.parametrize(("name", "compression"), COMPRESSIONS)
@pytest.mark.parametrize(("files", "samples", "size"), [(3, 7, 1001), (2, 1, 1_300_003), (1, 150, 4)])
def test_other_libraries_read_our_samples(name, compression, files, samples, size):
    if name == "csv" and size > 10**6:  # pandas takes seconds for so many columns
        samples = 60
        size = 20_003
    paths = generate(name, files, samples, size, compression=compression, compression_level=1)
    expected = read_with_library(name, paths, compression)
    assert len(expected) == files * samples
    assert name == "csv" or {sample.nbytes for sample in expected} == {size}
    for access in ("stream", "indexed"):
        reader = {"access": access, "batch_size": 4, "read_threads": 2, "sample_shuffle": "seed"}
        assert_samples(load(reader=reader), expected)


@pytest.mark.parametrize("size", [1, 127, 128, 16_360, 16_384, 2_097_152])
def test_tensorflow_reads_records_where_lengths_gain_a_byte(size):
    expected = read_with_library("tfrecord", generate("tfrecord", 1, 2, size))
    assert [len(sample) for sample in expected] == [size, size]
    assert_samples(load(), expected)


@pytest.mark.parametrize("size", [4, 5, 8, 9, 17, 18, 1000])
def test_a_csv_row_takes_its_length_on_disk(size):
    (path,) = generate("csv", 1, 3, size)
    assert [len(line) for line in path.read_bytes().splitlines(keepends=True)] == [size] * 3


@pytest.mark.parametrize("name", FORMATS)
def test_sizes_vary_by_the_stdev(name):
    paths = generate(name, 150, 2, 2000, record_length_bytes_stdev=300)
    expected = read_with_library(name, paths)
    sizes = [path.stat().st_size / 2 for path in paths] if name == "csv" else [len(sample) for sample in expected]
    assert np.mean(sizes) == pytest.approx(2000, abs=75)
    assert np.std(sizes) == pytest.approx(300, abs=50)
    assert_samples(load(reader={"batch_size": 7}), expected)


def test_a_large_stdev_leaves_no_sample_empty_and_keeps_the_mean():
    generate("tfrecord", 1, 4000, 100, record_length_bytes_stdev=200)
    sizes = [len(sample) for sample in load().values()]
    assert min(sizes) >= 1
    assert np.mean(sizes) == pytest.approx(100, abs=5)


@pytest.mark.parametrize("name", FORMATS)
def test_samples_follow_record_dims(name):
    expected = read_with_library(name, generate(name, 2, 3, None, record_dims=[3, 4, 5], record_element_type="int16"))
    if name == "tfrecord":
        expected = [sample.view(np.int16).reshape(3, 4, 5) for sample in expected]
    assert {(sample.dtype.name, sample.shape) for sample in expected} == {
        ("float64", (60,)) if name == "csv" else ("int16", (3, 4, 5))
    }
    assert_samples(load(), expected)


@pytest.mark.parametrize("compression", ["none", "gzip", "lzf"])
@pytest.mark.parametrize(
    ("keys", "chunk"),
    [
        ({"record_length_bytes": 1000}, (1, 1000)),
        ({"record_length_bytes": 1000, "chunk_size": 300}, (1, 300)),
        ({"record_length_bytes": 1000, "chunk_size": 3500}, (3, 1000)),
        ({"record_length_bytes": 2_500_000, "chunk_size": 400_000}, (1, 400_000)),
        ({"record_dims": [7, 10], "chunk_size": 35}, (1, 3, 10)),
        ({"record_dims": [7, 10], "chunk_dims": [4, 4]}, (1, 4, 4)),
        ({"record_dims": [700, 1000], "chunk_dims": [2, 300, 999]}, (2, 300, 999)),
    ],
)
def test_chunks_have_the_shape_asked_for_and_the_same_samples(compression, keys, chunk):
    (path,) = generate("hdf5", 1, 5, None, enable_chunking=True, compression=compression, **keys)
    with h5py.File(path) as file:
        assert (file["records"].chunks, file["records"].compression or "none") == (chunk, compression)
    expected = read_with_library("hdf5", generate("hdf5", 1, 5, None, "plain", **keys | {"chunk_dims": []}))
    assert_samples(dict(enumerate(read_with_library("hdf5", [path]))), expected)
    assert_samples(load(reader={"batch_size": 2}), expected)


def test_binary_formats_hold_the_same_unique_samples_and_another_seed_gives_others():
    samples = [read_with_library(name, generate(name, folder=name)) for name in ("tfrecord", "hdf5", "npz")]
    assert len({np.array(one).tobytes() for one in samples}) == 1
    assert len({sample.tobytes() for sample in samples[0]}) == 10
    dlio.generate(workload(dataset={"record_length_bytes": 300}, train={"seed": 5}))
    assert load()[0].tobytes() != samples[0][0].tobytes()


@pytest.mark.parametrize(
    ("name", "digest"), [("tfrecord", "0728a068f57acf2c"), ("npz", "34c7e4ffab47f8ba"), ("csv", "11beb10c2b95ce5b")]
)
def test_the_bytes_of_manifest_version_1_never_change(name, digest):
    paths = generate(name, record_length_bytes_stdev=40)
    assert hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:16] == digest


def test_an_npz_member_over_4_gib():
    size = 2**26 + 5
    (path,) = generate("npz", 1, 65, size)
    try:
        with zipfile.ZipFile(path) as archive, archive.open("x.npy") as member:
            assert np.lib.format.read_magic(member) == (1, 0)
            assert np.lib.format.read_array_header_1_0(member)[0] == (65, size)
            for _ in range(65):
                last = member.read(size)  # zipfile checks the CRC-32 at the end
        assert np.load(path)["y"].tolist() == [0] * 65
        expected = np.empty(size, np.uint8)
        Content(prng.derive(123, "bytes")).fill(expected, 64, 0, size)
        assert last == expected.tobytes()
        with dlio.Loader(workload(path, reader={"read_threads": 2})) as loader:
            assert [batch[0].tobytes() == last for batch in loader if batch.ids[0] == 64] == [True]
    finally:
        path.unlink()
