"""Arrow IPC, with pyarrow's own reader and writer as the oracles."""

import decimal
import struct
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import dlio
from dlio.errors import UsageError
from tests.mpi.test_collective import assert_same_batches, keys_of
from tests.support import answer, assert_read, assert_samples, flip, generate, load, run, this_process, workload

SHUFFLED = {"sample_shuffle": "seed", "batch_size": 7, "read_threads": 2}
BLOBS = [np.random.default_rng(size).bytes(size) for size in range(0, 6000, 60)]
LONG = "a string that does not fit in a view"


def write(columns, name="data/a.arrow", rows=40, writer=pa.ipc.new_stream, **options):
    table = pa.table(columns)
    Path(name).parent.mkdir(exist_ok=True)
    with writer(name, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as file:
        file.write_table(table, rows)
    return Path(name)


def as_bytes(place="data", **sections):
    return [sample.tobytes() for _, sample in sorted(load(place, **sections).items())]


@pytest.mark.parametrize("compression", ["none", "lz4", "zstd"])
@pytest.mark.parametrize("keys", [{"record_length_bytes_stdev": 40}, {"record_element_type": "float32"}])
def test_pyarrow_reads_what_is_generated(compression, keys):
    paths = generate("arrow", 2, 300, 200, compression=compression, **keys)
    table = [row for path in paths for row in pa.ipc.open_file(path).read_all()["data"].to_pylist()]
    rows = [row if isinstance(row, bytes) else np.float32(row).tobytes() for row in table]
    ours = as_bytes(reader={"verify": "content", "batch_size": 100, "sample_shuffle": "seed"})
    assert ours == as_bytes("data/train", reader={"batch_size": 100})
    dtype = keys.get("record_element_type", "uint8")  # Python's floats do not keep the bits of a NaN.
    np.testing.assert_array_equal(np.frombuffer(b"".join(ours), dtype), np.frombuffer(b"".join(rows), dtype))


def test_the_first_wrong_byte_is_named():
    (path,) = generate("arrow", 1, 30, 100)
    flip(path, path.read_bytes().index(load()[20].tobytes()) + 3)
    with pytest.raises(dlio.DlioError, match="byte 3 of its sample 20, in the column data,"):
        load(reader={"verify": "content", "batch_size": 8})


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"rows": 1},
        {"rows": 3, "compression": "lz4"},
        {"use_legacy_format": True, "metadata_version": pa.ipc.MetadataVersion.V4},
        {"writer": pa.ipc.new_file},
        {"writer": pa.ipc.new_file, "compression": "lz4"},
        {"compression": "zstd"},
    ],
)
def test_forms_and_compressions(options):
    for shard, part in enumerate((range(0), range(30), range(30, 100))):
        blobs = pa.array([BLOBS[row] for row in part], pa.binary())
        write({"id": np.uint8(part), "blob": blobs}, f"data/{shard}.arrow", **options)
    assert_read("data", [np.frombuffer(blob, np.uint8) for blob in BLOBS], key="blob")
    assert_read("data", [np.frombuffer(bytes([row]) + blob, np.uint8) for row, blob in enumerate(BLOBS)])


def with_hidden_values(kind):
    """Three rows, of which the second is null and still has values under it."""
    valid = pa.py_buffer(b"\5")
    offsets = pa.py_buffer(np.int32([0, 1, 2, 3]))
    if kind == pa.binary():
        return pa.Array.from_buffers(kind, 3, [valid, offsets, pa.py_buffer(b"\1\2\3")])
    buffers = [valid] if pa.types.is_fixed_size_list(kind) or pa.types.is_struct(kind) else [valid, offsets]
    return pa.Array.from_buffers(kind, 3, buffers, children=[pa.array([1, 2, 3], pa.int8())])


@pytest.mark.parametrize("compression", [None, "lz4"])
@pytest.mark.parametrize(
    ("array", "expected"),
    [
        (pa.array([1.5, None], pa.float32()), [struct.pack("f", 1.5), np.float32("nan").tobytes()]),
        (pa.array([True, None, False]), [b"\1", b"\0", b"\0"]),
        (pa.array(["é", None, "", "abc"], pa.large_string()), ["é".encode(), b"", b"", b"abc"]),
        (pa.array(["a", None, LONG], pa.string_view()), [b"a", b"", LONG.encode()]),
        (pa.array(["a", "bc", None, "a"]).dictionary_encode(), [b"a", b"bc", b"", b"a"]),
        (pa.array([7, 9, 7], pa.int8()).dictionary_encode(), [b"\7", b"\t", b"\7"]),
        (pa.array([["a"], ["b", "a"]], pa.list_(pa.dictionary(pa.int8(), pa.string()))), [b"a", b"ba"]),
        (pa.array([[1, None], None, [], [3]], pa.large_list(pa.int8())), [b"\1\0", b"", b"", b"\3"]),
        (pa.array([["a", "bc"], None, ["d"]]), [b"abc", b"", b"d"]),
        (pa.array([{"x": b"ab", "y": {"z": "c"}, "n": None}, None, {"x": b"d"}]), [b"abc", b"", b"d"]),
        (pa.array([[("a", 1), ("b", 2)], []], pa.map_(pa.string(), pa.int8())), [b"ab\1\2", b""]),
        (pa.array([5], pa.timestamp("ms")), [struct.pack("q", 5)]),
        (pa.array([decimal.Decimal("1.25")]), [struct.pack("qq", 125, 0)]),
        (with_hidden_values(pa.binary()), [b"\1", b"", b"\3"]),
        (with_hidden_values(pa.list_(pa.int8())), [b"\1", b"", b"\3"]),
        (with_hidden_values(pa.list_(pa.int8(), 1)), [b"\1", b"\0", b"\3"]),
        (with_hidden_values(pa.struct([("x", pa.int8())])), [b"\1", b"\0", b"\3"]),
    ],
    ids=lambda value: str(getattr(value, "type", "")),
)
def test_nulls_and_nested_types(array, expected, compression):
    write({"v": array, "id": np.arange(len(array), dtype=np.uint8)}, rows=2, compression=compression)
    assert as_bytes(dataset={"key": "v"}) == expected
    assert as_bytes() == [value + bytes([row]) for row, value in enumerate(expected)]


@pytest.mark.parametrize(
    "array",
    [
        pa.UnionArray.from_sparse(pa.array([0, 1], pa.int8()), [pa.array([1, 2]), pa.array(["a", "b"])]),
        pa.UnionArray.from_dense(pa.array([0, 0], pa.int8()), pa.array([0, 1], pa.int32()), [pa.array([1, 2])]),
        pa.RunEndEncodedArray.from_arrays([2], [5]),
        pa.array([[1], [2]], pa.list_view(pa.int8())),
        pa.DictionaryArray.from_arrays([0, 0], pa.array([{"a": 1, "b": 2}])),
    ],
    ids=lambda array: str(array.type),
)
def test_a_type_that_is_not_read_does_not_hinder_other_columns(array):
    write({"rare": array, "id": [4, 5]})
    assert_samples(load(dataset={"key": "id"}), [4, 5])
    with pytest.raises(UsageError, match=r"the column rare.* Set dataset\.key"):
        load()


@pytest.mark.parametrize("deltas", [False, True])
def test_dictionaries_that_change_within_a_stream(deltas):
    words = [f"word {number}" for number in range(12)]
    indices = [np.arange(700) % count for count in range(1, 13)]
    known = [words[:count] if deltas else words[:count][::-1] for count in range(1, 13)]
    column = pa.chunked_array(map(pa.DictionaryArray.from_arrays, indices, known))
    write({"other": column[::-1].cast(pa.string()).dictionary_encode(), "word": column}, rows=700,
          emit_dictionary_deltas=deltas)  # fmt: skip
    found = as_bytes(dataset={"key": "word"}, reader={"batch_size": 500, "sample_shuffle": "seed"})
    assert found == [word.encode() for word in column.to_pylist()]


def test_a_large_dictionary_is_not_read_for_each_batch():
    path = write({"word": pa.array([f"word {row}" for row in range(20_000)]).dictionary_encode()}, rows=600)
    assert run(reader={"batch_size": 1000})["io"]["bytes_read"] < path.stat().st_size


def test_feather_from_pandas():
    import pandas

    Path("data").mkdir()
    frame = pandas.DataFrame({"x": np.arange(9) / 2, "kind": pandas.Categorical([3, 4, 5] * 3)})
    frame.to_feather("data/a.feather", chunksize=4)
    assert_read("data", np.array(list(frame.itertuples(index=False)), [("x", "f8"), ("kind", "i8")]))


def test_shuffled_access_reads_each_row_and_nothing_else():
    path = write({"blob": BLOBS[1:], "other": BLOBS[:-1], "label": range(99)})
    one = run(dataset={"key": "blob"}, reader=SHUFFLED)["io"]
    assert (one["bytes_read"], one["reads"]) == (sum(map(len, BLOBS)), 99)
    every = run(reader=SHUFFLED)["io"]
    assert every["bytes_read"] == sum(map(len, BLOBS[1:] + BLOBS[:-1])) + 8 * 99
    indexing = answer("inspect", path, "dataset.key=blob", via=this_process)["index"]
    assert indexing["bytes_read"] < path.stat().st_size / 4


def test_only_the_buffers_of_a_compressed_column_are_read():
    write({"other": BLOBS, "blob": BLOBS, "more": BLOBS}, compression="zstd")
    io = run(dataset={"key": "blob"})["io"]
    assert io["reads"] == 3
    assert io["bytes_read"] == pytest.approx(sum(map(len, BLOBS)), rel=0.01)


def write_three_ways():
    """Return the keys and the rows of datasets that are read by one range, by several, and by groups."""
    write({"blob": BLOBS, "id": np.uint8(range(100)), "flag": [True] * 100})
    whole = [blob + bytes([row]) for row, blob in enumerate(BLOBS)]
    two = {"parquet": {"columns": ["blob", "id"]}}
    return [({"key": "blob"}, BLOBS), (two, whole), ({}, [row + b"\1" for row in whole])]


def test_every_engine(engine):
    for dataset, rows in write_three_ways():
        assert as_bytes(dataset=dataset, reader=SHUFFLED, storage={"engine": engine}) == rows


@pytest.mark.usefixtures("direct_reads")
def test_direct_reads():
    for dataset, rows in write_three_ways():
        assert as_bytes(dataset=dataset, reader=SHUFFLED | {"odirect": True}) == rows


def test_in_a_bucket(bucket):
    cases = write_three_ways()
    bucket.copy("data", "data/")
    for dataset, rows in cases:
        keys = {"dataset": dataset | {"data_folder": f"{bucket.url}/data"}, "reader": SHUFFLED} | bucket.keys()
        with dlio.Loader(dlio.load_workload(None, keys)) as loader:
            found = {number: row.tobytes() for batch in loader for number, row in zip(batch.ids, batch, strict=True)}
        assert found == dict(enumerate(rows))


def test_collective_reads(running_ranks):
    keys = keys_of("data", **SHUFFLED)
    variants = [{"reader.file_access": "collective"}, {"storage.engine": "mpiio"}]
    cases = [
        (keys | {f"dataset.{name}": value for name, value in dataset.items()}, variants)
        for dataset, _ in write_three_ways()
    ]
    assert_same_batches(2, cases, 300, via=running_ranks)


def test_several_keys():
    write({"blob": BLOBS, "label": range(100)})
    with dlio.Loader(workload(dataset={"key": ["blob", "label"]}, reader=SHUFFLED)) as loader:
        pairs = [pair for batch in loader for pair in zip(batch.field("label"), batch, strict=True)]
    assert sorted((label.item(), blob.tobytes()) for label, blob in pairs) == list(enumerate(BLOBS))


def test_streams_that_follow_each_other_are_read_to_the_end():
    first = write({"a": [1, 2]}).read_bytes()
    path = write({"a": [3]})
    path.write_bytes(first + path.read_bytes())
    assert_read("data", [1, 2, 3])
    path.write_bytes(first + write({"b": [3.0]}).read_bytes())
    with pytest.raises(dlio.DlioError, match=f"offset {len(first)}: a stream with another schema"):
        load()


def test_a_stream_without_its_end_marker_gets_a_warning():
    path = write({"a": [1, 2]})
    path.write_bytes(path.read_bytes()[:-8])
    assert any("end marker" in warning for warning in run()["warnings"])


@pytest.mark.parametrize("writer", [pa.ipc.new_stream, pa.ipc.new_file])
def test_a_truncated_file_is_named(writer):
    path = write({"blob": BLOBS}, writer=writer)
    path.write_bytes(path.read_bytes()[:-1000])
    with pytest.raises(dlio.DlioError, match=r"a\.arrow is truncated or corrupt at offset \d+"):
        load()


@pytest.mark.parametrize("flag", [{}, {"flag": [True] * 3}], ids=["located", "decoded"])
def test_offsets_beyond_their_values_are_damage(flag):
    path = write({"text": ["a", "bc", "def"]} | flag)
    path.write_bytes(path.read_bytes().replace(np.int32([0, 1, 3, 6]).tobytes(), np.int32([0, 1, 999, 6]).tobytes()))
    with pytest.raises(dlio.DlioError, match=r"a\.arrow is truncated or corrupt at offset \d+"):
        load()


def test_a_buffer_that_claims_a_vast_size_is_refused():
    path = write({"a": np.zeros(12_345, np.uint8)}, rows=None, compression="zstd")
    frame = b"\x28\xb5\x2f\xfd"
    path.write_bytes(path.read_bytes().replace(struct.pack("q", 12_345) + frame, struct.pack("q", 1 << 40) + frame))
    with pytest.raises(dlio.DlioError, match=r"a\.arrow has .* expands to"):
        load()


@pytest.mark.parametrize(
    ("more", "options"),
    [({}, {}), ({"d": pa.array(list("abab")).dictionary_encode()}, {"writer": pa.ipc.new_file, "compression": "lz4"})],
)
def test_no_damage_gets_past_as_anything_but_an_error(more, options):
    path = write({"a": range(4), "b": [["x" * row] for row in range(4)]} | more, rows=2, **options)
    sound = path.read_bytes()
    random = np.random.default_rng(0)
    errors = []
    for offset in random.integers(0, len(sound), 50):
        path.write_bytes(sound[:offset] + random.bytes(1) + sound[offset + 1 :])
        try:
            load(dataset={"format": "arrow", "index_cache": False})
        except dlio.DlioError as error:
            errors.append(str(error))
    assert len(errors) > 5
    assert all("data" in error for error in errors)


@pytest.mark.parametrize("error", [-1, 1])
@pytest.mark.parametrize("name", ["lz4", "zstd"])
def test_a_buffer_that_does_not_have_its_stated_size_is_refused(name, error):
    from dlio.formats.arrow.buffers import decompressed
    from dlio.formats.arrow.messages import CODECS

    codec = next(number for number in range(1, 3) if CODECS[number] == name)
    data = bytes(range(256)) * 9000
    stored = pa.compress(data, name, asbytes=True)
    assert decompressed(len(data).to_bytes(8, "little") + stored, codec, print).to_pybytes() == data
    with pytest.raises((ValueError, OSError)):
        decompressed((len(data) + error).to_bytes(8, "little") + stored, codec, print)
