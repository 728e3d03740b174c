"""MosaicML's shards."""

import gzip
import io
import json
import pickle
import struct
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import zstandard
from PIL import Image

import dlio
from dlio.errors import UsageError
from tests.formats.native_reading import (
    assert_imitated,
    assert_read_directly,
    damaged_copies,
    generate_and_remove,
    in_order,
    noise,
    refusal,
)
from tests.oracles import mosaic
from tests.support import assert_read, assert_samples, flip, generate, load, run, tree, workload

library_warns = pytest.mark.filterwarnings("ignore")
PACKERS = {"": bytes, ".gz": gzip.compress, ".zstd": zstandard.compress}
FIXED = {"int": 8, "float32": 4, "ndarray:int16:2,3": 12}


def as_bytes(values):
    return [np.frombuffer(value, np.uint8) for value in values]


def with_shape(array, code=b""):
    return code + bytes([array.ndim << 2 | 1]) + np.array(array.shape, "<u2").tobytes() + array.tobytes()


def write(columns, name="shard.00000.mds", suffix=""):
    """`columns` gives each name an encoding and its encoded values. Return the shard's path and its records."""
    encodings = [encoding for encoding, _ in columns.values()]
    sizes = list(map(FIXED.get, encodings))
    records = [
        b"".join(struct.pack("<I", len(value)) for value, size in zip(row, sizes, strict=True) if not size)
        + b"".join(row)
        for row in zip(*(values for _, values in columns.values()), strict=True)
    ]
    config = {"column_encodings": encodings, "column_names": list(columns), "column_sizes": sizes, "format": "mds"}
    text = json.dumps(config).encode()
    bounds = np.cumsum([8 + 4 * len(records) + len(text), *map(len, records)], dtype="<u4")
    path = Path("data", name + suffix)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(PACKERS[suffix](struct.pack("<I", len(records)) + bounds.tobytes() + text + b"".join(records)))
    return path, records


def write_list(names, suffix=""):
    zipped = [suffix and {"basename": name + suffix} for name in names]
    shards = [
        {"format": "mds", "raw_data": {"basename": name}, "zip_data": other or None}
        for name, other in zip(names, zipped, strict=True)
    ]
    Path("data/index.json").write_text(json.dumps({"shards": shards, "version": 2}))


def labelled(seed=0, count=6):
    blobs = [noise(seed + i, 300 + 7 * i).tobytes() for i in range(count)]
    return {"class": ("int", [struct.pack("<q", i) for i in range(count)]), "picture": ("jpeg", blobs)}


@pytest.mark.parametrize("suffix", PACKERS)
def test_the_large_column_is_the_sample(suffix):
    shards = [labelled(), labelled(10, 1), labelled(20, 4)]
    for number, columns in enumerate(shards):
        write(columns, f"shard.{number:05}.mds", suffix)
    assert_read("data", as_bytes(blob for columns in shards for blob in columns["picture"][1]))


def test_a_key_picks_a_column_in_its_own_type():
    grids = [noise(i, (2, 3), "int16") for i in range(4)]
    vectors = [noise(i, 3 + 100 * i, "int32") for i in range(4)]
    ragged = [noise(i, shape, "float32") for i, shape in enumerate([(2, 3), (3, 2), (6,), (1, 2, 4)])]
    raw = {
        "str": [b"", "d\u00e9j\u00e0".encode(), b"c", b"dd"],
        "pkl": [pickle.dumps(i) for i in range(4)],
        "json": [b"{}", b"[1]", b"2", b"null"],
    }
    cases = {
        "int": ([np.int64(-i) for i in range(4)], np.int64.tobytes),
        "float32": ([np.float32(i / 2) for i in range(4)], np.float32.tobytes),
        "ndarray:int16:2,3": (grids, np.ndarray.tobytes),
        "ndarray:int16": (grids, with_shape),
        "ndarray:int32": (vectors, with_shape),
        "ndarray": (ragged, lambda array: with_shape(array, bytes([34]))),
        **{encoding: (as_bytes(values), np.ndarray.tobytes) for encoding, values in raw.items()},
    }
    write({name: (name, list(map(encode, values))) for name, (values, encode) in cases.items()})
    for name, (values, _) in cases.items():
        assert_samples(load(dataset={"key": name}, reader={"batch_size": 3}), values)
    assert "dataset.key" in refusal(kind=UsageError, key="absent")


def test_several_large_columns_give_whole_records_in_every_shard():
    _, first = write({"answer": ("str", [b"a" * 500] * 3), "prompt": ("str", [b"p" * 400] * 3)})
    assert_read("data", as_bytes(first))
    _, second = write({"answer": ("str", [b"a" * 5000] * 2), "prompt": ("str", [b"p"] * 2)}, "shard.00001.mds")
    assert_read("data", as_bytes(first + second))


def test_several_keys_cost_one_read_of_each_record():
    columns = labelled()
    _, records = write(columns)
    keys = {"key": ["picture", "class"]}
    with dlio.Loader(workload(dataset=keys, reader={"batch_size": 6})) as loader:
        (batch,) = loader
    assert [sample.tobytes() for sample in batch] == columns["picture"][1]
    assert batch.field("class").array().tolist() == list(range(6))
    assert run(dataset=keys)["io"]["bytes_read"] == sum(map(len, records))


def test_o_direct(direct_reads, io_uring):
    write(labelled())
    assert_read_directly("data", as_bytes(labelled()["picture"][1]))


def test_a_shard_that_the_list_names_must_be_there():
    names = ["0/shard.00000.mds", "0/shard.00001.mds", "1/shard.00000.mds"]
    for name in names[:2]:
        write(labelled(), name)
    write_list(names)
    assert "data/1/shard.00000.mds is missing" in refusal(kind=UsageError)
    assert len(load("data/0/*.mds")) == 12


def test_a_shard_that_is_there_plain_and_compressed_is_read_once():
    names = ["shard.00000.mds", "shard.00001.mds"]
    for seed, name in enumerate(names):
        write(labelled(seed), name, ".zstd")
    write(labelled(0), names[0])
    write_list(names, ".zstd")
    assert_read("data", as_bytes(labelled(0)["picture"][1] + labelled(1)["picture"][1]))


def test_damage_is_named_with_its_offset():
    columns = {"picture": ("bytes", [noise(i, 100_000).tobytes() for i in range(4)])}
    path, records = write(columns)
    sound = path.read_bytes()
    last = len(sound) - len(records[-1])
    flip(path, last)
    assert f"{path} is truncated or corrupt at offset {last}: the columns" in refusal()
    assert sorted(load(reader={"on_error": "skip", "batch_size": 2})) == [0, 1, 2]
    path.write_bytes(sound[:-1])
    assert f"{path} is truncated or corrupt at offset {len(sound) - 1}" in refusal()


def test_a_damaged_shard_gives_an_error_or_bytes_of_the_file():
    arrays = [with_shape(noise(i, (2, i + 1), "float32"), bytes([34])) for i in range(6)]
    path, _ = write({"a": ("ndarray", arrays), "b": ("str", [b"word"] * 6)})
    outcomes = set()
    for data in damaged_copies(path.read_bytes(), 0, 80):
        path.write_bytes(data)
        read = False
        with suppress(dlio.DlioError):
            assert all(sample.tobytes() in data for sample in load(dataset={"key": "a", "format": "mds"}).values())
            read = True
        outcomes.add(read)
    assert outcomes == {True, False}


GENERATED = [
    {},
    {"record_length_bytes_stdev": 90, "num_subfolders_train": 2},
    {"record_length_bytes_stdev": 90, "record_element_type": "int32"},
    {"record_dims": [3, 4], "record_element_type": "float16", "compression": "gzip"},
    {"compression": "zstd", "record_length_bytes": 300_000},
    {"record_length_bytes": 2_000_000, "record_length_bytes_stdev": 500_000},
]


@pytest.mark.parametrize("keys", GENERATED, ids=str)
def test_generated_shards_match_their_list(keys):
    generate("mds", 2, 5, **keys)
    samples = in_order(load(reader={"verify": "content"}))
    assert {sample.dtype.name for sample in samples} == {keys.get("record_element_type", "uint8")}
    records = []
    for shard in json.loads(Path("data/train/index.json").read_text())["shards"]:
        stored = shard["zip_data"] or shard["raw_data"]
        data = Path("data/train", stored["basename"]).read_bytes()
        assert len(data) == stored["bytes"]
        if shard["compression"] == "zstd":
            data = zstandard.ZstdDecompressor().stream_reader(io.BytesIO(data), read_across_frames=True).read()
        data = gzip.decompress(data) if shard["compression"] == "gz" else data
        bounds = np.frombuffer(data, "<u4", shard["samples"] + 1, 4)
        assert len(data) == shard["raw_data"]["bytes"] == bounds[-1]
        records += [data[start:end] for start, end in pairwise(bounds)]
    assert all(record.endswith(sample.tobytes()) for record, sample in zip(records, samples, strict=True))
    assert_samples(load("data/train"), samples)


def test_a_wrong_byte_is_named():
    path = generate("mds")[0]
    flip(path, path.stat().st_size - 1)
    with pytest.raises(dlio.DlioError, match=f"at offset {path.stat().st_size - 1}: the byte there, in its sample 4"):
        load(reader={"verify": "content"})


def test_the_list_goes_with_its_shards():
    assert generate_and_remove(format="mds", num_subfolders_train=2)["train"]["samples"] == 12
    assert not Path("data").exists(), tree("data")


@pytest.mark.parametrize("kind", ["bytes", "array"])
def test_the_imitation_reads_as_much(kind):
    columns = labelled(count=60)
    if kind == "array":
        columns["picture"] = "ndarray:int16", [with_shape(noise(i, (4, 9), "int16")) for i in range(60)]
    write(columns)
    assert_imitated("data")


@library_warns
@pytest.mark.parametrize("compression", [None, "zstd", "gz", "bz2"])
def test_what_mosaic_writes_is_read(compression):
    streaming = mosaic()
    columns = {"image": "png", "label": "int", "tokens": "ndarray:uint16", "grid": "ndarray", "text": "str"}
    rows = [
        {
            "image": Image.fromarray(noise(i, (20, 30, 3))),
            "label": i,
            "tokens": noise(i, 250 + i, "uint16"),
            "grid": noise(i, (2, i + 1), "float32"),
            "text": f"row {i}",
        }
        for i in range(12)
    ]
    with streaming.MDSWriter(out="data", columns=columns, compression=compression, size_limit=10_000) as writer:
        for row in rows:
            writer.write(row)
    for key in ("label", "tokens", "grid"):
        assert_read("data", [row[key] for row in rows], key=key)
    assert_read("data", as_bytes(row["text"].encode() for row in rows), key="text")
    assert_read("data", [np.asarray(row["image"]) for row in rows], key="image", decode_images=True)
    last = max(Path("data").glob("shard.*"))
    last.unlink()
    assert f"{last} is missing" in refusal()


@library_warns
@pytest.mark.parametrize("keys", GENERATED, ids=str)
def test_mosaic_reads_what_is_generated(keys):
    streaming = mosaic()
    generate("mds", 2, 5, **keys)
    samples = in_order(load())
    dataset = streaming.StreamingDataset(remote="data/train", local="cache", batch_size=1)
    values = [dataset[number]["data"] for number in range(len(dataset))]
    assert_samples({i: as_bytes([x])[0] if isinstance(x, bytes) else x for i, x in enumerate(values)}, samples)
