"""The workload that `dlio inspect` writes must cost the storage what the original does."""

import gzip
import io
import json
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy

import dlio
from dlio.errors import UsageError
from dlio.workload.keys.dataset import FORMATS, WHOLE_FILES
from tests.support import answer, assert_read, generate, run, this_process


def assert_imitated(shuffles=("off",), batch_size=1, **dataset):
    words = (f"dataset.{key}={value}" for key, value in dataset.items())
    found = answer("inspect", "data", *words, "--write-workload", "like.yaml", via=this_process)
    assert not any("imitation" in warning for warning in found["warnings"])
    for shuffle in shuffles:
        reader = {"sample_shuffle": shuffle, "batch_size": batch_size, "cache": "keep"}
        original = run(dataset=dataset, reader=reader)
        imitation = dlio.run(dlio.load_workload("like.yaml", {"reader": reader})).to_dict()
        assert imitation["train"]["samples"] == pytest.approx(original["train"]["samples"], rel=0.05)
        for figure in ("bytes_read", "reads"):
            assert imitation["io"][figure] == pytest.approx(original["io"][figure], rel=0.05), (figure, shuffle)


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_with_samples_of_unequal_sizes(name):
    files, samples = (20, 1) if name in WHOLE_FILES else (4, 30)
    generate(name, files, samples, 4000, record_length_bytes_stdev=0 if name == "zarr" else 1500)
    Path("data/dlio-manifest.json").unlink()
    assert_imitated()


def write_tar(path, draw, rows):
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as archive:
        for row in range(rows):
            members = {"jpg": draw.bytes(draw.integers(900, 5000)), "json": b"{}", "depth": bytes(9000)}
            for extension, content in members.items():
                member = tarfile.TarInfo(f"{row}.{extension}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))


def write_tfrecord(path, draw, rows):
    import tensorflow as tf

    with tf.io.TFRecordWriter(str(path)) as writer:
        for _ in range(rows):
            example = tf.train.Example()
            example.features.feature["image"].bytes_list.value.append(draw.bytes(draw.integers(900, 5000)))
            example.features.feature["mask"].bytes_list.value.append(draw.bytes(9000))
            writer.write(example.SerializeToString())


def write_jsonl(path, draw, rows):
    texts = (" ".join(draw.choice(["one", "word", "after", "another"], draw.integers(50, 500))) for _ in range(rows))
    path.write_bytes(gzip.compress("".join(json.dumps({"text": text}) + "\n" for text in texts).encode()))


def write_arrow(path, draw, rows):
    table = pa.table({"image": [draw.bytes(draw.integers(900, 5000)) for _ in range(rows)], "label": range(rows)})
    with pa.ipc.new_stream(str(path), table.schema) as stream:
        stream.write_table(table)


def write_csv(path, draw, rows):
    np.savetxt(path, draw.integers(0, 9, (rows, 300)), "%d", ",")


def write_npz(path, draw, rows):
    np.savez_compressed(path, x=draw.integers(0, 4, (rows, 32, 32)).astype("f4"), y=np.zeros(rows))


def write_masks(path, draw, rows):
    np.savez_compressed(path, x=(draw.random((rows, 256, 256)) > 0.999).astype("u1"))


def write_hdf5(path, draw, rows):
    import h5py

    with h5py.File(path, "w") as file:
        values = draw.integers(0, 99, (rows, 64, 64), "i2")
        file.create_dataset("x", data=values, chunks=(1, 64, 64), compression="gzip")


@pytest.mark.parametrize(
    ("suffix", "write"),
    [
        ("tar", write_tar),
        ("tar.gz", write_tar),
        ("tfrecord", write_tfrecord),
        ("jsonl.gz", write_jsonl),
        ("csv", write_csv),
        ("csv.gz", write_csv),
        ("npz", write_npz),
        ("npz", write_masks),
        ("arrow", write_arrow),
        ("h5", write_hdf5),
    ],
)
def test_files_of_several_members_or_of_compressible_bytes(suffix, write):
    Path("data").mkdir()
    draw = np.random.default_rng(0)
    for number, rows in enumerate((40, 40, 25)):
        write(Path(f"data/{number}.{suffix}"), draw, rows)
    assert_imitated()


def save_hdf5(path, arrays, depth=None, **options):
    import h5py

    with h5py.File(f"{path}.h5", "w") as file:
        for name, array in arrays.items():
            file.create_dataset(name, data=array, chunks=depth and (depth, *array.shape[1:]), **options)


def save_zarr(path, arrays, **options):
    import zarr

    group = zarr.open_group(f"{path}.zarr", mode="w")
    for name, array in arrays.items():
        group.create_array(name, data=array, chunks=(16, *array.shape[1:]), **options)


def table_of(arrays):
    return pa.table({name: list(array.reshape(len(array), -1)) for name, array in arrays.items()})


def save_arrow(path, arrays):
    table = table_of(arrays)
    table = table.set_column(2, "label", pa.array(arrays["label"]).dictionary_encode())
    with pa.ipc.new_stream(f"{path}.arrow", table.schema) as stream:
        stream.write_table(table, 16)


SAVERS = {
    "npz": lambda path, arrays: np.savez(path, **arrays),
    "deflated": lambda path, arrays: np.savez_compressed(path, **arrays),
    "fortran": lambda path, arrays: np.savez(path, **{name: np.asfortranarray(one) for name, one in arrays.items()}),
    "safetensors": lambda path, arrays: safetensors.numpy.save_file(arrays, f"{path}.safetensors"),
    "hdf5": save_hdf5,
    "gzip": lambda path, arrays: save_hdf5(path, arrays, 1, compression="gzip"),
    "zarr": save_zarr,
    "raw zarr": lambda path, arrays: save_zarr(path, arrays, compressors=None),
    "parquet": lambda path, arrays: pq.write_table(table_of(arrays), f"{path}.parquet", row_group_size=16),
    "arrow": save_arrow,
}


def save_shards(name, counts):
    Path("data").mkdir()
    draw = np.random.default_rng(0)
    for number, rows in enumerate(counts):
        image = draw.integers(0, 16, (rows, 24, 24, 3), "u1")
        depth = draw.integers(0, 99, (rows, 24, 24)).astype("f4")
        SAVERS[name](f"data/part-{number}", {"image": image, "depth": depth, "label": draw.integers(0, 9, rows)})


@pytest.mark.parametrize("key", ["image", ["image", "depth", "label"]], ids=["one", "several"])
@pytest.mark.parametrize("name", SAVERS)
def test_keys_in_shards_of_unequal_sizes(name, key):
    save_shards(name, (64, 50, 19))
    shuffles = ("off",) if name == "deflated" else ("off", "seed")  # Each batch inflates those from their start.
    assert_imitated(shuffles, batch_size=8, key=key)


@pytest.mark.parametrize("name", ["npz", "deflated", "safetensors", "hdf5"])
def test_files_of_one_sample_and_other_arrays(name):
    save_shards(name, [1] * 10)
    assert_imitated(key="image")


def test_compressed_shards_take_a_request_for_each_block():
    Path("data").mkdir()
    draw = np.random.default_rng(0)
    for number, rows in enumerate((11, 11, 11, 2)):
        np.savez_compressed(f"data/part-{number}", x=draw.integers(0, 256, (rows, 100_000), "u1"))
    assert_imitated()


@pytest.mark.parametrize("depth", [1, 8])
@pytest.mark.parametrize(
    "options", [{"fletcher32": True}, {"shuffle": True}, {"scaleoffset": 0}, {"compression": "szip"}], ids=str
)
def test_hdf5_filters_that_are_not_generated(options, depth):
    Path("data").mkdir()
    draw = np.random.default_rng(0)
    for number, rows in enumerate((64, 64, 40)):
        save_hdf5(f"data/part-{number}", {"x": draw.integers(0, 99, (rows, 500), "i2")}, depth, **options)
    assert_imitated(("off", "seed"), batch_size=8)


@pytest.mark.parametrize("options", [{}, {"compression": "gzip"}, {"fletcher32": True}], ids=str)
@pytest.mark.parametrize(
    "files",
    [
        [(64, (4, 512)), (64, (16, 512))],
        [(96, (8, 128)), (64, (1, 512)), (32, (16, 256))],
        [(64, (2, 256))] * 6 + [(32, (8, 512))],
    ],
    ids=["depths", "tiles", "one other"],
)
def test_hdf5_files_that_differ_in_their_chunks(files, options):
    import h5py

    Path("data").mkdir()
    draw = np.random.default_rng(0)
    for number, (rows, chunk) in enumerate(files):
        with h5py.File(f"data/part-{number}.h5", "w") as file:
            file.create_dataset("x", data=draw.integers(0, 99, (rows, 512), "i2"), chunks=chunk, **options)
    assert_imitated(("off", "seed"), batch_size=16)


@pytest.mark.parametrize(
    ("chunks", "options", "key"),
    [
        ((1, 512), {"compressors": None}, "x"),
        ((8, 128), {}, "x"),
        ((8, 512), {"shards": (32, 512)}, "x"),
        ((8, 512), {}, ["x", "mask"]),
    ],
    ids=str,
)
def test_zarr_with_absent_chunks(chunks, options, key):
    import zarr

    values = np.random.default_rng(0).integers(1, 99, (128, 512), "i2")
    group = zarr.open_group("data/a.zarr", mode="w")
    for name, written in {"x": 56, "mask": 24}.items():
        group.create_array(name, shape=values.shape, dtype="i2", chunks=chunks, **options)[:written] = values[:written]
    assert_imitated(("off", "seed"), batch_size=8, key=key)


def test_generated_chunks_that_differ_by_file():
    import h5py

    paths = generate("hdf5", 4, 6, None, record_dims=[40], chunk_dims_by_file=[[2, 10], [20]])
    for path, chunk in zip(paths, [(2, 10), (2, 10), (1, 20), (1, 20)], strict=True):
        with h5py.File(path) as file:
            assert file["records"].chunks == chunk
    assert run(reader={"verify": "content"})["train"]["samples"] == 24
    with pytest.raises(UsageError, match="chunk_dims_by_file has 3 axes"):
        generate("hdf5", 1, 6, 40, "other", chunk_dims_by_file=[[2, 2, 2]])


def test_generated_absent_chunks():
    import zarr

    generate("zarr", 1, 8, 40, absent_chunks=0.25)
    values = zarr.open_array(next(Path("data/train").iterdir()))[...]
    assert values.any(1).tolist() == [True, True, True, False] * 2
    assert_read("data", values)
    with pytest.raises(UsageError, match="absent_chunks"):
        run(reader={"verify": "content"})


@pytest.mark.parametrize(("name", "warns"), [("gzip", True), ("hdf5", False), ("zarr", False), ("sharded", True)])
def test_stream_access_to_chunks_in_their_own_order_is_warned_of(name, warns):
    if name == "sharded":
        save_zarr("data/a", {"image": np.ones((64, 500), "u1")}, shards=(32, 500))
    else:
        save_shards(name, (32, 32))
    found = answer("inspect", "data", "dataset.key=image", "reader.access=stream", via=this_process)
    assert any("in another order" in warning for warning in found["warnings"]) == warns
