"""Parquet, with pyarrow's own reader and writer as the oracles."""

import datetime
import decimal
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dlio
from tests.support import assert_read, assert_samples, flip, generate, load, run, workload

NUMBERS = ("int8", "uint16", "int32", "uint64", "float16", "float32", "float64", "bool")
COLUMNS = [{"name": f"{kind}x{size}", "dtype": kind, "size": size} for kind in NUMBERS for size in (1, 5)]


def generated(columns, files=2, rows=50, group=16, **keys):
    return generate("parquet", files, rows, None, parquet={"columns": columns, "row_group_size": group}, **keys)


def only(*names):
    return {"parquet": {"columns": list(names)}}


def write(columns, name="data/a.parquet", **options):
    Path(name).parent.mkdir(exist_ok=True)
    pq.write_table(pa.table(columns), name, **options)
    return Path(name)


def in_order(place="data", **sections):
    return [sample for _, sample in sorted(load(place, **sections).items())]


def values(column):
    array = column.combine_chunks()
    flat = array.flatten() if pa.types.is_fixed_size_list(array.type) else array
    return flat.to_numpy(zero_copy_only=False)


def chunk_bytes(paths, wanted):
    groups = [file.row_group(i) for file in map(pq.read_metadata, paths) for i in range(file.num_row_groups)]
    return sum(group.column(number).total_compressed_size for group in groups for number in wanted)


@pytest.mark.parametrize("compression", ["none", "snappy", "gzip", "lz4", "zstd"])
def test_typed_columns(compression):
    table = pq.read_table(generated(COLUMNS, compression=compression))
    for place in ("data", "data/train"):
        rows = np.array(in_order(place, reader={"batch_size": 7, "read_threads": 2}))
        assert rows.dtype.names == tuple(table.column_names)
        for column in COLUMNS:
            ours = rows[column["name"]]
            theirs = values(table[column["name"]])
            assert ours.dtype == theirs.dtype == column["dtype"]
            assert ours.shape[1:] == (5,) * (column["size"] > 1)
            assert ours.tobytes() == theirs.tobytes()
    assert len(load(reader={"verify": "content", "batch_size": 9})) == 100


@pytest.mark.parametrize("column", COLUMNS, ids=lambda column: column["name"])
def test_one_column_is_a_plain_array(column):
    theirs = values(pq.read_table(generated(COLUMNS))[column["name"]])
    assert_read("data", theirs.reshape(100, *[5] * (column["size"] > 1)), key=column["name"])


def test_strings_and_binary():
    paths = generated([{"name": kind, "dtype": kind, "size": 9} for kind in ("string", "binary", "list")])
    table = pq.read_table(paths)
    table.validate(full=True)
    rows = np.array(in_order(reader={"verify": "content"}))
    assert [row.tobytes().decode() for row in rows["string"]] == table["string"].to_pylist()
    assert [row.tobytes() for row in rows["binary"]] == table["binary"].to_pylist()
    assert [sample.tobytes() for sample in in_order("data/train")] == [row.tobytes() for row in rows]


@pytest.mark.parametrize("keys", [{}, {"record_length_bytes_stdev": 50}, {"record_dims": [3, 4]}])
def test_without_columns(keys):
    paths = generate("parquet", 3, 10, 300, **keys)
    rows = [np.frombuffer(row, np.uint8) for path in paths for row in pq.read_table(path)["data"].to_pylist()]
    assert_read("data", [row.reshape(keys.get("record_dims", -1)) for row in rows])


@pytest.mark.parametrize("place", ["data", "data/train"])
@pytest.mark.parametrize(
    "reader",
    [
        {"access": "indexed", "batch_size": 7, "read_threads": 3},
        {"access": "indexed", "batch_size": 700, "sample_shuffle": "seed", "read_threads": 2},
        {"access": "stream", "batch_size": 1500, "sample_shuffle": "seed", "read_threads": 2, "file_shuffle": "seed"},
    ],
)
def test_only_the_selected_columns_are_read_and_each_once(place, reader):
    columns = [{"name": f"c{number}", "size": 8, "read": number in (1, 2, 7)} for number in range(10)]
    paths = generated(columns, 3, 5000, 1100)
    result = run(place, dataset={"parquet": {"columns": columns}}, reader=reader)
    assert result["io"]["bytes_read"] == chunk_bytes(paths, (1, 2, 7))
    assert result["io"]["reads"] == 3 * 5 * 2
    assert result["train"]["sample_bytes"] == 15_000 * 96


def test_groups_that_outgrow_their_room_are_read_again_with_a_warning():
    paths = generated([{"name": "a", "size": 100}], 1, 400, 10)
    result = run(reader={"access": "indexed", "sample_shuffle": "seed", "queue_bytes": 10_000})
    assert result["io"]["bytes_read"] > 5 * paths[0].stat().st_size
    assert any("row group" in warning for warning in result["warnings"])


def test_a_large_group_is_read_in_parts(monkeypatch):
    monkeypatch.setattr("dlio.pipeline.group_loading.LARGEST_JOB_BYTES", 1000)
    generated([{"name": name, "size": 30, "read": name != "b"} for name in "abc"])
    assert len(load(dataset=only("a", "c"), reader={"verify": "content", "read_threads": 3})) == 100


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"compression": "brotli", "data_page_version": "2.0", "write_page_checksum": True},
        {"compression": "none", "use_dictionary": False, "data_page_size": 100, "write_batch_size": 10},
        {"compression": "none", "use_dictionary": False, "data_page_version": "2.0", "write_page_index": True},
        {"compression": "none", "use_dictionary": False, "use_byte_stream_split": True},
        {"compression": "none"},
    ],
)
def test_encodings_pages_and_groups(options):
    rows = np.zeros(500, [("a", "i4"), ("b", "f8"), ("c", "f4", (3,))])
    rows["a"] = np.arange(500) % 7
    rows["b"] = np.arange(500) / 3
    rows["c"] = np.arange(1500).reshape(-1, 3)
    for number, part in enumerate(np.split(rows, [0, 130])):
        lists = pa.FixedSizeListArray.from_arrays(part["c"].flatten(), 3)
        columns = {"a": part["a"].copy(), "b": part["b"].copy(), "c": lists}
        write(columns, f"data/{number}.parquet", row_group_size=101, **options)
    assert_read("data", rows)


def packed(*parts):
    return b"".join(part if isinstance(part, bytes) else np.array(*part).tobytes() for part in parts)


@pytest.mark.parametrize("options", [{}, {"compression": "none", "use_dictionary": False}])
@pytest.mark.parametrize(
    ("array", "expected"),
    [
        (pa.array([1.5, None]), [([1.5], "f8"), ([np.nan], "f8")]),
        (pa.array([None, 7], pa.int16()), [([0], "i2"), ([7], "i2")]),
        (pa.array([True, None, False]), [b"\1", b"\0", b"\0"]),
        (pa.array(["é", None, "", "abc"], pa.large_string()), ["é".encode(), b"", b"", b"abc"]),
        (pa.array(["a", "bc", "a"]).dictionary_encode(), [b"a", b"bc", b"a"]),
        (pa.array([[1, None], None, [], [3]], pa.large_list(pa.int32())), [([1, 0], "i4"), b"", b"", ([3], "i4")]),
        (pa.array([[[1], [2, 3]], [[4]]], pa.list_(pa.list_(pa.int8()))), [b"\1\2\3", b"\4"]),
        (pa.array([[1, 2], None], pa.list_(pa.float32(), 2)), [([1, 2], "f4"), ([np.nan] * 2, "f4")]),
        (pa.array([["a", "bc"], ["d"]]), [b"abc", b"d"]),
        (pa.array([{"x": b"ab", "y": {"z": "c"}, "n": None}, None, {"x": b"d"}]), [b"abc", b"", b"d"]),
        (pa.array([[("a", 1), ("b", 2)], []], pa.map_(pa.string(), pa.int8())), [b"ab\1\2", b""]),
        (pa.array([datetime.datetime(1970, 1, 2)], pa.timestamp("ms")), [([86_400_000], "i8")]),
        (pa.array([decimal.Decimal("1.25")]), [([125, 0], "i8")]),
        (pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((2, 2, 3), "f4")), [([1] * 6, "f4")] * 2),
    ],
    ids=lambda value: str(getattr(value, "type", "")),
)
def test_nulls_and_nested_types(array, expected, options):
    write({"id": np.arange(len(array), dtype=np.uint8), "v": array}, row_group_size=3, **options)
    assert [sample.tobytes() for sample in in_order(dataset=only("v"))] == list(map(packed, expected))
    assert [sample.tobytes() for sample in in_order()] == [packed(bytes([i]), x) for i, x in enumerate(expected)]


def test_images_in_a_member_of_a_struct():
    images = [np.random.default_rng(size).bytes(size) for size in range(0, 4000, 100)]
    rows = [{"path": f"{number}.jpg", "bytes": data} for number, data in enumerate(images)]
    path = write({"label": range(40), "image": rows}, row_group_size=7)
    assert_read("data", [np.frombuffer(data, np.uint8) for data in images], key="image.bytes")
    assert run(dataset={"key": "image.bytes"})["io"]["bytes_read"] == chunk_bytes([path], [2])


def test_columns_that_the_files_lack_or_have_otherwise():
    write({"a": [1], "b": [2.0]})
    assert in_order(dataset=only("b")) == [2]
    with pytest.raises(dlio.DlioError, match=r"has no column c\. Give dataset\.parquet\.columns names from: a, b"):
        load(dataset=only("a", "c"))
    assert any("1 of int64" in text for text in run(dataset=only({"name": "a", "dtype": "int8"}))["warnings"])


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (["a", "a"], "only once"),
        ([{"name": "a", "read": False}], "a column that is read"),
        ([{"name": "a", "at": [0, 2]}], "under its count of columns, 2"),
        ([{"name": "a", "dtype": "float128"}], "bad entry 1 of dataset.parquet.columns: dtype"),
    ],
)
def test_bad_columns(columns, message):
    with pytest.raises(dlio.DlioError, match=re.escape(message)):
        workload(dataset=only(*columns))


def test_page_checksums():
    path = write({"a": np.arange(1000)}, compression="none", use_dictionary=False, write_page_checksum=True)
    flip(path, 4000)
    with pytest.raises(dlio.DlioError, match=r"a\.parquet is truncated or corrupt at offset 4: .*CRC"):
        load()
    assert len(load(reader={"verify": "none"})) == 1000


def test_no_damage_gets_past_as_anything_but_an_error():
    path = write({"a": np.arange(9), "b": [["x" * i] for i in range(9)]}, row_group_size=5, store_schema=False)
    sound = path.read_bytes()
    errors = []
    for offset in range(0, len(sound), 11):
        path.write_bytes(sound)
        flip(path, offset)
        try:
            load(dataset={"format": "parquet", "index_cache": False})
        except dlio.DlioError as error:
            errors.append(str(error))
    assert len(errors) > 10
    assert all("data" in error for error in errors)
    path.write_bytes(sound[:-3])
    with pytest.raises(dlio.DlioError, match="does not end as a Parquet file does"):
        load()


def test_the_first_wrong_byte_is_named_by_its_column():
    (path,) = generated([{"name": name, "size": 4} for name in "abc"], 1)
    flip(path, path.read_bytes().index(load()[20]["c"].tobytes()) + 3)
    with pytest.raises(dlio.DlioError, match="byte 19 of its sample 20, in the column c,"):
        load(dataset=only("b", "c"), reader={"verify": "content", "batch_size": 8})


@pytest.mark.parametrize(
    ("preset", "rows", "stored", "read"),
    [(f"dlrm_{kind}", 16_384, 761, 160) for kind in ("b200", "mi355")]
    + [(f"flux_{kind}", 2, 2_164_832, 2_164_832) for kind in ("b200", "mi355")],
)
def test_the_presets_scale_down(preset, rows, stored, read):
    keys = {"num_files_train": 1, "num_samples_per_file": rows, "data_folder": "data"}
    others = {"workflow.generate_data": True, "train.computation_time": 0, "reader.batch_size": rows}
    result = dlio.run(dlio.load_workload(preset, {"dataset": keys, "reader.verify": "content"} | others)).to_dict()
    assert result["workload"]["dataset"]["record_length_bytes"] == stored
    assert result["train"]["sample_bytes"] == rows * read
    assert result["io"]["bytes_read"] == pytest.approx(rows * read, rel=0.09)


def test_columns_at_given_places():
    (path,) = generated([{"name": "x", "at": [3, 0], "dtype": "int32"}, "a", {"name": "y", "at": [1]}], 1)
    assert pq.read_schema(path).names == ["x_0", "y_1", "a", "x_3"]
    assert_samples(load(dataset=only("x_3")), values(pq.read_table(path)["x_3"]))
