"""Zarr, with the zarr package and xarray as the oracles."""

import json
import re
import shutil
from contextlib import suppress
from pathlib import Path

import numcodecs
import numpy as np
import pytest
import zarr
from zarr import codecs

import dlio
from dlio.cluster import Cluster
from dlio.dataset.manifest import MANIFEST, MARKER
from dlio.errors import UsageError
from dlio.phases.discovery import discover
from tests.formats.native_reading import (
    assert_imitated,
    assert_read_directly,
    damaged_copies,
    generate_and_remove,
    in_order,
    noise,
    refusal,
)
from tests.support import answer, assert_read, assert_samples, flip, generate, load, program, run, tree, workload

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

VALUES = noise(0, (7, 5, 6), "float32")
V2 = {"zarr_format": 2}
STORAGE = {
    "zstd": {},
    "plain": {"compressors": None},
    "gzip-crc32c": {"compressors": [codecs.GzipCodec(), codecs.Crc32cCodec()]},
    "blosc": {"compressors": codecs.BloscCodec(shuffle="bitshuffle")},
    "transposed": {"filters": [codecs.TransposeCodec(order=(1, 2, 0))], "compressors": None},
    "big-endian": {"serializer": codecs.BytesCodec(endian="big"), "compressors": None},
    "v2-keys": {"chunk_key_encoding": {"name": "v2", "separator": "."}},
    "v3-delta": {"filters": [{"name": "numcodecs.delta", "configuration": {"dtype": "<f4"}}]},
    "v2-blosc": V2 | {"compressors": numcodecs.Blosc()},
    "v2-fortran": V2 | {"order": "F", "compressors": numcodecs.LZ4()},
    "v2-nested": V2 | {"chunk_key_encoding": {"name": "v2", "separator": "/"}, "compressors": numcodecs.Zlib()},
    "v2-filters": V2 | {"filters": [numcodecs.Delta("<f4"), numcodecs.Shuffle(4)], "compressors": numcodecs.LZMA()},
}


def write(values=VALUES, place="data", **options):
    return zarr.create_array(place, data=values, **options)


def write_sharded(location="end", chunks=(2, 3, 6)):
    return write(chunks=chunks, shards={"shape": (4, 6, 6), "index_location": location})


def chunk_files(place="data"):
    return sorted(path for path in Path(place).rglob("*") if path.is_file() and path.name[-1].isdigit())


@pytest.mark.parametrize("chunks", [(1, 5, 6), (3, 2, 4)], ids=str)
@pytest.mark.parametrize("storage", STORAGE)
def test_a_slice_is_a_sample(storage, chunks):
    write(chunks=chunks, **STORAGE[storage])
    assert_samples(load(reader={"batch_size": 3, "sample_shuffle": "seed"}), VALUES)


@pytest.mark.parametrize("chunks", [(1, 5, 6), (1, 2, 4), (3, 5, 6), (9, 9, 9)], ids=str)
def test_each_chunk_is_one_request_in_any_order(chunks):
    write(chunks=chunks)
    assert_read("data", VALUES)
    io = run(reader={"sample_shuffle": "seed"})["io"]
    assert (io["reads"], io["bytes_read"]) == (len(chunk_files()), sum(p.stat().st_size for p in chunk_files()))


@pytest.mark.parametrize(("location", "chunks", "reads"), [("end", (2, 3, 6), 8), ("start", (1, 6, 6), 7)])
def test_a_shard_is_read_by_its_chunks(location, chunks, reads):
    write_sharded(location, chunks)
    assert_read("data", VALUES)
    assert run()["io"]["reads"] == reads


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("dtype", ["bool", "complex64", "M8[s]", "U3", "S2", [("a", "i2"), ("b", "f4")]], ids=str)
def test_types_and_their_fill_values(dtype, version):
    array = zarr.create_array("data", shape=(6,), dtype=np.dtype(dtype), chunks=(2,), zarr_format=version)
    array[:3] = np.arange(1, 4).astype(dtype)
    values = array[:]
    assert_samples(load(), [values[row, ...] for row in range(6)])


@pytest.mark.parametrize("options", [V2, {}, {"shards": (2, 6, 6)}], ids=str)
def test_absent_chunks_are_fill_values_and_are_warned_of(options):
    array = zarr.create_array("data", shape=(8, 5, 6), dtype=">f4", chunks=(1, 3, 6), fill_value=np.nan, **options)
    array[2, :2] = 1
    array[7] = 2
    assert_read("data", zarr.open_array("data")[:])
    result = run()
    assert result["io"]["reads"] == 3
    assert any("13 of the 16 chunks" in warning for warning in result["warnings"])


def test_an_array_that_is_all_but_absent_is_refused():
    array = zarr.create_array("data", shape=(10**6, 1000), dtype="f4", chunks=(10, 1000))
    assert "holds no chunk" in refusal(kind=UsageError)
    array[0] = 1
    assert "too empty to test storage with" in refusal()


def test_a_part_of_a_store_is_not_taken_for_a_sparse_one():
    write(chunks=(1, 5, 6), **V2)
    assert "dataset.num_files_train" in refusal(kind=UsageError, num_files_train=5)
    assert "data/4.0.0 is part of an array that is read" in refusal("data/{.zarray,[0-35-6].0.0}", format="zarr")


@pytest.mark.parametrize("axis", ["file", 1, -1])
def test_the_sample_axis(axis):
    write(chunks=(3, 2, 4))
    assert_read("data", [VALUES] if axis == "file" else np.moveaxis(VALUES, axis, 0), sample_axis=axis)


@pytest.mark.parametrize("version", [2, 3])
def test_xarray_s_coordinates_are_not_the_data(version):
    import xarray

    coordinates = {"time": np.arange(7.0), "height": (("y", "x"), noise(1, (5, 6), "f8")), "x": np.arange(6.0)}
    fields = {"wind": (("time", "y", "x"), VALUES)}
    xarray.Dataset(fields, coordinates).to_zarr("one", zarr_format=version)
    assert_read("one", VALUES)
    assert_samples(load("one", dataset={"key": "time"}), np.arange(7.0))
    fields["rain"] = ("time", "y", "x"), VALUES + 1
    xarray.Dataset(fields, coordinates).to_zarr("two", zarr_format=version)
    assert "dataset.key" in refusal("two", UsageError)
    assert_samples(load("two", dataset={"key": "rain"}), VALUES + 1)


def test_several_stores_with_several_keys():
    for part in range(2):
        group = zarr.create_group(f"data/part_{part}.zarr")
        group.create_array("scans", data=VALUES + part, chunks=(1, 5, 6))
        group.create_array("labels", data=np.arange(7) + 7 * part, chunks=(4,))
        group.create_array("names", shape=(7,), dtype=str)[:] = list("abcdefg")
    expected = np.concatenate([VALUES, VALUES + 1])
    assert_read("data", expected)
    assert "which dlio does not read" in refusal(kind=UsageError, key="names")
    reader = {"batch_size": 14, "sample_shuffle": "seed"}
    with dlio.Loader(workload(dataset={"key": ["scans", "labels"]}, reader=reader)) as loader:
        (batch,) = loader
    assert (batch.array() == expected[batch.ids]).all()
    assert batch.field("labels").array().tolist() == batch.ids.tolist()


def test_stores_of_one_array_are_joined_only_if_they_are_alike():
    write(place="data/cats.zarr")
    write(VALUES[:3] + 1, "data/dogs.zarr", **V2)
    assert_read("data", [*VALUES, *(VALUES[:3] + 1)])
    write(noise(0, (7, 40)), "data/masks.zarr")
    assert "dataset.key" in refusal(kind=UsageError)
    assert_samples(load(dataset={"key": "masks"}), noise(0, (7, 40)))


def test_groups_that_are_splits_are_not_mixed():
    group = zarr.create_group("data")
    group.create_array("train/x", data=VALUES)
    group.create_array("val/x", data=VALUES + 1)
    for key in (None, "x"):
        assert "train/x" in refusal(kind=UsageError, key=key)
    assert_samples(load(dataset={"key": "val/x"}), VALUES + 1)


def test_a_group_for_each_picture():
    pictures = [noise(i, (20 + i, 24, 3)) for i in range(3)]
    group = zarr.create_group("data")
    for number, picture in enumerate(pictures):
        group.create_array(f"scan_{number}/image", data=picture, chunks=(16, 16, 3))
        group.create_array(f"scan_{number}/label", data=np.array(number))
    for keys in ({}, {"sample_axis": "file"}, {"key": "image"}):
        assert_samples(load(dataset=keys), pictures)
    assert_samples(load(dataset={"key": "label"}), np.arange(3))


@pytest.mark.parametrize("chunks", [(1, 3, 6), (2, 3, 6)], ids=str)
def test_o_direct(chunks, direct_reads, io_uring):
    write_sharded(chunks=chunks)
    assert_read_directly("data", VALUES)


@pytest.mark.parametrize("depth", [1, 4])
def test_ranks_share_one_array(depth, running_ranks):
    write(noise(0, (35, 8)), chunks=(depth, 4), shards=(8, 8))
    for access in ("stream", "indexed"):
        for sharing in ((), ("reader.file_access=collective",)):
            words = f"reader.access={access}", *sharing, "dataset.data_folder=data"
            train = answer("run", *words, ranks=3, via=running_ranks)["train"]
            assert (train["samples"], train["steps"]) == (35, 12)


def test_ranks_generate_and_read_each_sample_once(running_ranks):
    keys = ["format=zarr", "num_files_train=5", "num_samples_per_file=7", "record_length_bytes=300"]
    answer("generate", *(f"dataset.{key}" for key in keys), "dataset.data_folder=data", ranks=3, via=running_ranks)
    generate("zarr", 5, 7, folder="alone")
    assert tree("data") == tree("alone")
    for shards in json.loads(program("every_access.py", ranks=3, via=running_ranks).stdout):
        assert sorted(number for shard in shards for number in shard) == list(range(35))


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("storage", ["zstd", "plain", "gzip-crc32c", "blosc"])
def test_a_cut_chunk_is_named(storage, depth):
    write(chunks=(depth, 5, 6), **STORAGE[storage])
    path = chunk_files()[1]
    path.write_bytes(path.read_bytes()[:-5])
    assert f"{path} is truncated or corrupt at offset 0" in refusal()
    if depth == 1:
        assert sorted(load(reader={"on_error": "skip", "batch_size": 4})) == [0, 2, 3, 4, 5, 6]


def test_a_shard_s_damaged_index_is_named():
    write_sharded()
    path = chunk_files()[0]
    flip(path, -10)
    assert f"{path} is truncated or corrupt at offset {path.stat().st_size - 68}" in refusal()


def skipping(**reader):
    """Return the samples that a run with `on_error=skip` delivers, and the reasons for those that it skips."""
    reader |= {"on_error": "skip", "batch_size": 2}
    train = run(reader=reader)["train"]
    kept = load(reader=reader)
    assert train["samples_skipped"] == len(VALUES) - len(kept)
    for number, sample in kept.items():
        np.testing.assert_array_equal(sample, VALUES[number], strict=True)
    return sorted(kept), str(train["first_skipped"])


@pytest.mark.parametrize("access", ["indexed", "stream"])
@pytest.mark.parametrize("kept_bytes", [0, -5])
@pytest.mark.parametrize("chunks", [(1, 6, 6), (1, 3, 6), (2, 3, 6)], ids=str)
def test_the_samples_of_a_cut_shard_are_skipped_and_counted(chunks, kept_bytes, access):
    write_sharded(chunks=chunks)
    path = chunk_files()[0]
    path.write_bytes(path.read_bytes()[:kept_bytes])
    assert f"{path} is truncated or corrupt at offset" in refusal()
    kept, reasons = skipping(access=access)
    assert kept == [4, 5, 6]
    assert re.search(f"{path} is truncated or corrupt at offset .* index", reasons)


@pytest.mark.parametrize(("depth", "kept"), [(1, [0, 1, 2, 4, 5, 6]), (2, [0, 1, 4, 5, 6])])
def test_a_cut_shard_with_its_index_first_loses_only_its_last_chunks(depth, kept):
    write_sharded("start", (depth, 6, 6))
    path = chunk_files()[0]
    path.write_bytes(path.read_bytes()[:-5])
    assert skipping()[0] == kept


@pytest.mark.parametrize("storage", ["zstd", "plain"])
@pytest.mark.parametrize(("depth", "kept"), [(1, [0, 2, 3, 4, 5, 6]), (2, [0, 1, 4, 5, 6])])
def test_the_samples_of_an_empty_chunk_are_skipped_and_counted(storage, depth, kept):
    write(chunks=(depth, 5, 6), **STORAGE[storage])
    path = chunk_files()[1]
    path.write_bytes(b"")
    message = f"{path} is truncated or corrupt at offset 0: it is empty"
    assert message in refusal()
    found, reasons = skipping()
    assert found == kept
    assert message in reasons


@pytest.mark.parametrize("depth", [1, 2])
def test_a_store_whose_shards_are_all_cut_fails(depth):
    write_sharded(chunks=(depth, 3, 6))
    for path in chunk_files():
        path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(dlio.DlioError, match="is truncated or corrupt"):
        run(reader={"on_error": "skip"})


def test_a_pickle_is_never_loaded():
    write(chunks=(7, 5, 6), **V2)
    path = Path("data/.zarray")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"compressor": {"id": "pickle"}}))
    assert "the codec pickle, which dlio does not read" in refusal(kind=UsageError)


@pytest.mark.parametrize("name", ["zarr.json", "c/0/0/0"])
def test_damage_anywhere_gives_an_error_or_samples(name):
    write(chunks=(2, 3, 6), shards=(4, 6, 6), compressors=codecs.BloscCodec())
    path = Path("data", name)
    outcomes = set()
    for data in damaged_copies(path.read_bytes(), 1, 50):
        path.write_bytes(data)
        read = False
        with suppress(dlio.DlioError):
            read = len(load(dataset={"format": "zarr"})) > 0
        outcomes.add(read)
    assert False in outcomes


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"record_length_bytes_stdev": 50, "num_subfolders_train": 2},
        {"record_dims": [5, 6], "record_element_type": "float32", "chunk_dims": [2, 3, 4], "compression": "zstd"},
        {"compression": "gzip", "chunk_size": 70},
    ],
    ids=str,
)
def test_zarr_reads_what_is_generated(keys):
    generate("zarr", 2, 5, **keys)
    stores = sorted(Path("data/train").rglob("*.zarr"), key=lambda path: path.name)
    expected = [sample for store in stores for sample in zarr.open_array(store)[:]]
    assert len({sample.tobytes() for sample in expected}) == 10
    assert_samples(load(dataset={"num_samples_per_file": 5}, reader={"verify": "content"}), expected)
    assert_samples(load("data/train"), expected)
    assert_samples(load(dataset={"num_files_train": 1}), expected[:5])
    assert run()["dataset"]["bytes"] == sum(map(len, tree("data/train").values()))


def test_a_generated_store_must_be_whole():
    generate("zarr")
    path = chunk_files()[6]
    flip(path, 9)
    with pytest.raises(dlio.DlioError, match=r"img_1_of_2\.zarr is corrupt: byte 9 of its sample 1"):
        load(reader={"verify": "content"})
    path.unlink()
    assert f"{path}: there is no such file" in refusal()
    with pytest.raises(dlio.DlioError, match="cannot find"):
        generate("zarr")


def test_only_what_was_generated_is_removed():
    assert generate_and_remove(format="zarr", num_subfolders_train=2)["train"]["samples"] == 12
    assert not Path("data").exists(), tree("data")


@pytest.mark.parametrize("name", ["zarr", "mds", "megatron"])
def test_a_killed_generation_is_redone_unless_another_file_is_in_the_way(name):
    folder = generate(name, samples=6)[0].parent
    shutil.move(Path("data", MANIFEST["train"]), Path("data", MARKER["train"]))
    (folder / "c.99.0").write_text("someone's")
    with pytest.raises(UsageError, match=r"c\.99\.0 is in the way"):
        generate(name)
    (folder / "c.99.0").unlink()
    generate(name, files=1)
    generate(name, files=1, folder="fresh")
    assert tree("data") == tree("fresh")
    assert sorted(path.name for path in Path("data").rglob("*")) == sorted(p.name for p in Path("fresh").rglob("*"))
    assert len(in_order(load())) == 5


@pytest.mark.parametrize(
    "options",
    [
        {"chunks": (3, 40, 50), "compressors": None},
        {"chunks": (1, 64, 64), "shards": (4, 64, 64)},
        {"chunks": (4, 32, 64)},
    ],
    ids=str,
)
def test_the_imitation_reads_as_much(options):
    write(noise(0, (16, 64, 64), "int16"), **options)
    assert_imitated("data")


@pytest.mark.parametrize(("arrays", "file_access"), [(1, "shared"), (2, "multi")])
def test_the_file_access_follows_from_the_arrays_and_not_their_chunks(arrays, file_access):
    for number in range(arrays):
        zarr.create_array(f"data/part-{number}.zarr", data=np.ones((12, 4)), chunks=(2, 4))
    found = discover(workload(reader={"access": "stream"}), Cluster(), ranks=2)
    assert found.workload.reader.file_access == file_access
    with pytest.raises(UsageError, match=f"3 ranks for {arrays} array"):
        discover(workload(reader={"file_access": "multi"}), Cluster(), ranks=3)
