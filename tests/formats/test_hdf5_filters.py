"""HDF5's filters on chunks that the engine reads, with HDF5's own files as the oracle."""

from pathlib import Path

import h5py
import numpy as np
import pytest

import dlio
from tests.support import assert_read, assert_samples, command, load, run, this_process


def save(values, path="a.h5", **options):
    """Return what h5py reads of the file, and its chunks."""
    chunks = []
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=values, **options).id.chunk_iter(chunks.append)
    with h5py.File(path) as file:
        return file["x"][...], chunks


def overwrite(offset, data):
    with Path("a.h5").open("r+b") as file:
        file.seek(offset)
        file.write(data)


def test_fletcher32_of_any_length_and_of_extreme_sums():
    draw = np.random.default_rng(0)
    expected = []
    for number, length in enumerate((1, 2, 3, 31, 32, 33, 719, 8191, 8192, 8225, 300_001)):
        values = draw.integers(0, 256, (4, length), "u1")
        values[0] = 0
        values[1] = 255
        expected += list(save(values, f"{number:02}.h5", chunks=(1, length), fletcher32=True)[0])
    assert_samples(load(".", dataset={"sample_axis": 0}), expected)


@pytest.mark.parametrize("dtype", ["u1", "f4", "f8"])
@pytest.mark.parametrize("chunk", [(1, 35), (3, 8)])
def test_fletcher32_before_the_other_filters_as_in_netcdf(dtype, chunk):
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    properties.set_chunk(chunk)
    properties.set_fletcher32()
    properties.set_shuffle()
    properties.set_deflate(1)
    expected, _ = save(np.random.default_rng(0).integers(0, 99, (10, 35)).astype(dtype), dcpl=properties)
    assert_read("a.h5", expected)


def test_the_swapped_checksum_of_early_versions():
    _, chunks = save(np.arange(120, dtype="u1").reshape(4, 30), chunks=(1, 30), fletcher32=True)
    at = chunks[2].byte_offset + 30
    overwrite(at, np.fromfile("a.h5", "u2", 2, offset=at).byteswap().tobytes())
    with h5py.File("a.h5") as file:
        assert_read("a.h5", file["x"][...])


@pytest.mark.parametrize("options", [{}, {"compression": "lzf"}, {"scaleoffset": 0}], ids=str)
@pytest.mark.parametrize("back", [1, 9])
def test_a_chunk_that_fails_its_checksum_is_named(options, back):
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    properties.set_chunk((2, 50))
    if "scaleoffset" in options:  # h5py's own interface refuses this pair.
        properties.set_scaleoffset(h5py.h5z.SO_INT, 0)
        properties.set_fletcher32()
        options = {"dcpl": properties}
    else:
        options = options | {"chunks": (2, 50), "fletcher32": True}
    _, chunks = save(np.arange(400, dtype="i4").reshape(8, 50), **options)
    at = chunks[2].byte_offset + chunks[2].size - back
    overwrite(at, bytes([Path("a.h5").read_bytes()[at] ^ 4]))
    with pytest.raises(dlio.DlioError, match=rf"a\.h5.*offset {chunks[2].byte_offset}: .*checksum"):
        load("a.h5")


@pytest.mark.parametrize("options", [{"fletcher32": True}, {"scaleoffset": 0}, {"compression": "szip"}], ids=str)
@pytest.mark.parametrize("dtype", ["u1", ">i4"])
def test_only_the_chunks_are_read(options, dtype):
    values = np.random.default_rng(0).integers(0, 99 if "scaleoffset" in options else 256, (16, 100)).astype(dtype)
    values[4:8] //= 64  # szip skips the chunks that it cannot shrink.
    expected, chunks = save(values, chunks=(4, 64), **options)
    assert_read("a.h5", expected)
    result = run("a.h5", reader={"batch_size": 4, "sample_shuffle": "off"})
    assert (result["io"]["reads"], result["io"]["bytes_read"]) == (len(chunks), sum(chunk.size for chunk in chunks))
    assert any("h5py decodes it" in warning for warning in result["warnings"]) == ("fletcher32" not in options)


def test_shuffling_tall_chunks_is_warned_of_before_any_is_read():
    _, chunks = save(np.zeros((600, 8), "u1"), chunks=(300, 2), compression="gzip")
    overwrite(chunks[0].byte_offset, b"broken")
    ended = command("run", "dataset.data_folder=a.h5", "reader.sample_shuffle=seed", status=1, via=this_process)
    assert "up to 300 times. Set reader.access=stream" in ended.stderr


def test_h5py_keeps_a_chunk_for_its_next_sample():
    with h5py.File("a.h5", "w") as file:
        dataset = file.create_dataset("x", (128, 4000), "u1", chunks=(32, 4000), scaleoffset=0, fillvalue=9)
        dataset[...] = np.random.default_rng(0).integers(0, 100, (128, 4000))
    result = run("a.h5", reader={"batch_size": 64, "sample_shuffle": "off"})
    assert any("h5py reads it" in warning for warning in result["warnings"])
    assert result["io"]["bytes_read"] < 8 * Path("a.h5").stat().st_size


@pytest.mark.parametrize("options", [{"compression": "gzip"}, {}], ids=str)
@pytest.mark.parametrize("reader", [{"batch_size": 64}, {"batch_size": 7, "read_threads": 3}], ids=str)
@pytest.mark.parametrize("access", ["indexed", "stream"])
def test_tall_chunks_are_read_once_in_order(access, reader, options):
    Path("data").mkdir()
    stored_bytes = 0
    for number, rows in enumerate((1000, 700)):
        with h5py.File(f"data/part-{number}.h5", "w") as file:
            values = np.random.default_rng(number).integers(0, 99, (rows, 64), "u1")
            stored_bytes += file.create_dataset("x", data=values, chunks=(125, 16), **options).id.get_storage_size()
    found = run(reader=reader | {"access": access})["io"]
    if options or access == "stream":
        assert found["bytes_read"] == stored_bytes
        assert found["reads"] == (8 + 6) * (1 if access == "stream" else 4)
    else:
        assert found["bytes_read"] == 1700 * 64


@pytest.mark.parametrize("options", [{}, {"compression": "gzip"}, {"compression": "szip"}], ids=str)
@pytest.mark.parametrize("chunks", [(1, 16), (4, 10)], ids=str)
def test_unwritten_chunks_give_the_fill_value_and_cost_no_request(chunks, options):
    with h5py.File("a.h5", "w") as file:
        dataset = file.create_dataset("x", (23, 16), ">i4", chunks=chunks, fillvalue=-9, **options)
        dataset[5:7] = np.arange(32).reshape(2, 16)
        dataset[20:, :3] = 1
        values = dataset[...]
        stored_bytes = dataset.id.get_storage_size()
    assert_read("a.h5", values)
    result = run("a.h5")
    assert 0 < result["io"]["bytes_read"] <= stored_bytes
    assert [warning for warning in result["warnings"] if "never written" in warning]
    assert not [warning for warning in result["warnings"] if "h5py reads it" in warning]
