"""What a row is in Parquet and in Arrow, which share the rules."""

import io
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest
from PIL import Image

import dlio
from dlio.errors import UsageError
from tests.support import assert_read, assert_samples, load, run

GRIDS = np.arange(6 * 3 * 4, dtype=np.float32).reshape(6, 3, 4)
MEDIA = pa.struct([("bytes", pa.binary()), ("path", pa.string())])


@pytest.fixture(params=["parquet", "arrow", "arrow-lz4"])
def write(request):
    """Write a shard in groups of four rows."""
    name, _, compression = request.param.partition("-")

    def write_shard(shard=0, **columns):
        table = pa.table(columns)
        path = Path(f"data/{shard}.{name}")
        path.parent.mkdir(exist_ok=True)
        if name == "parquet":
            pq.write_table(table, path, row_group_size=4)
            return
        options = pa.ipc.IpcWriteOptions(compression=compression or None)
        with pa.ipc.new_stream(path, table.schema, options=options) as writer:
            writer.write_table(table, 4)

    return write_shard


def as_arrays(*values):
    return [np.frombuffer(value, np.uint8) for value in values]


def png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def test_a_media_struct_gives_its_bytes(write):
    rows = [{"bytes": b"first", "path": "a.wav"}, None, {"bytes": b"last", "path": None}]
    write(audio=pa.array(rows, MEDIA))
    assert_read("data", as_arrays(b"first", b"", b"last"))
    assert_samples(load(dataset={"key": "audio"}), as_arrays(b"first", b"", b"last"))
    assert_samples(load(dataset={"key": "audio.path"}), as_arrays(b"a.wav", b"", b""))


@pytest.mark.parametrize("first", [b"here", None])
def test_a_media_struct_with_only_a_path_is_refused(write, first):
    write(image=[{"bytes": first, "path": None}, {"bytes": None, "path": "/photos/b.jpg"}], label=[4, 5])
    with pytest.raises(UsageError, match="only a path, and no bytes, in row 1 of its column image"):
        load()
    assert_samples(load(dataset={"key": "label"}), [4, 5])


def test_images_are_decoded_from_the_one_binary_column(write):
    pictures = np.random.default_rng(0).integers(0, 256, (5, 6, 8, 3), np.uint8)
    encoded = list(map(png, pictures))
    write(caption=list("abcde"), image=[{"bytes": data, "path": "a.png"} for data in encoded], label=range(5))
    assert_samples(load(dataset={"decode_images": True}), pictures)
    write(image=encoded, mask=encoded[::-1], label=range(5))
    with pytest.raises(UsageError, match=r"several binary columns .* Set dataset\.key to one of: image, mask\."):
        load(dataset={"decode_images": True})
    assert_samples(load(dataset={"decode_images": True, "key": "mask"}), pictures[::-1])


@pytest.mark.parametrize(
    "kind",
    [pa.list_(pa.list_(pa.float32())), pa.large_list(pa.list_(pa.float32(), 4)), pa.list_(pa.list_(pa.float32()), 3)],
    ids=str,
)
def test_regular_lists_keep_their_shape(write, kind):
    write(grid=pa.array(GRIDS.tolist(), kind), label=np.arange(6, dtype=np.int8))
    assert_read("data", GRIDS, key="grid")
    records = np.array(list(load().values()))
    np.testing.assert_array_equal(records["grid"], GRIDS, strict=True)
    assert records["label"].tolist() == [*range(6)]


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 2, 3, 1)])
def test_a_tensor_keeps_its_shape_and_the_order_of_its_axes(write, axes):
    """The oracle is Arrow's specification: pyarrow's own conversions disagree with each other on a cycle of axes."""
    tensors = np.arange(6 * 2 * 3 * 4, dtype=np.int32).reshape(6, 2, 3, 4)
    kind = pa.fixed_shape_tensor(pa.int32(), (2, 3, 4), permutation=[axis - 1 for axis in axes[1:]])
    column = pa.ExtensionArray.from_storage(kind, pa.FixedSizeListArray.from_arrays(tensors.ravel(), 24))
    write(tensor=column)
    assert_read("data", tensors.transpose(axes))


def test_lists_keep_their_inner_axes_where_only_the_first_varies(write):
    boxes = [np.ones((count, 4), np.int64) for count in (2, 0, 5, 1, 1)]
    write(boxes=[one.tolist() for one in boxes])
    assert_read("data", boxes)


def test_lists_that_are_ragged_in_one_shard_are_flat_in_all(write):
    write(0, values=[[[1, 2], [3, 4]]])
    write(1, values=[[[5], [6, 7]]])
    assert_read("data", [[1, 2, 3, 4], [5, 6, 7]])


@pytest.mark.parametrize("null_shard", [0, 1])
@pytest.mark.parametrize(
    ("column", "values", "null"),
    [
        ([1.5, 2.5], [1.5, 2.5], np.nan),
        ([[1, 2], [3, 4]], [[1, 2], [3, 4]], np.empty(0, np.int64)),
        ([{"bytes": b"ab", "path": None}] * 2, as_arrays(b"ab", b"ab"), np.empty(0, np.uint8)),
    ],
    ids=["number", "list", "media"],
)
def test_a_null_column_takes_the_type_of_the_other_shards(write, null_shard, column, values, null):
    write(null_shard, id=np.uint8([7, 7]), value=pa.nulls(2))
    write(1 - null_shard, id=np.uint8([7, 7]), value=column)
    expected = [*values, null, null] if null_shard else [null, null, *values]
    assert_read("data", expected, key="value")
    assert [row.tobytes() for row in load().values()] == [b"\7" + np.asarray(value).tobytes() for value in expected]
    assert not any("not alike" in warning for warning in run()["warnings"])


def test_columns_are_in_the_order_of_the_first_shard(write):
    write(0, b=np.int16([1, 2]), a=np.float32([3, 4]))
    write(1, a=np.float32([7]), b=np.int16([5]))
    assert_read("data", np.array([(1, 3), (2, 4), (5, 7)], [("b", "i2"), ("a", "f4")]))
    assert not any("not alike" in warning for warning in run()["warnings"])


def test_a_column_of_only_nulls_is_refused(write):
    write(id=[1, 2], note=pa.nulls(2))
    with pytest.raises(UsageError, match="hold no values"):
        load(dataset={"key": "note"})


@pytest.mark.parametrize("name", ["parquet", "arrow", "feather"])
def test_hive_partitions_are_read_whole(name):
    table = pa.table({"value": range(24), "year": [2020, 2021, 2022] * 8, "city": ["a b", "c/d"] * 12})
    pyarrow.dataset.write_dataset(table, "data", format=name, partitioning=["year", "city"], partitioning_flavor="hive")
    assert sorted(sample.item() for sample in load().values()) == [*range(24)]
    with pytest.raises(dlio.DlioError, match="has no column year"):
        load(dataset={"key": "year"})
