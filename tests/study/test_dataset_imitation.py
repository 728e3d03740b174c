"""The workload that `dlio inspect` writes must cost the storage what the original does."""

import gzip
import io
import json
import tarfile
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy

import dlio
from dlio.cluster import Cluster
from dlio.phases.discovery import discover
from dlio.study.dataset_imitation.epoch_cost import epoch_costs
from dlio.workload.keys.dataset import FORMATS, WHOLE_FILES
from tests.support import answer, generate, run, this_process, workload


def assert_imitated(shuffles=("off",), batch_size=1, access=None, **dataset):
    words = [f"dataset.{key}={value}" for key, value in dataset.items()]
    words += [f"reader.access={access}"] if access else []
    found = answer("inspect", "data", *words, "--write-workload", "like.yaml", via=this_process)
    assert not any("imitation" in warning for warning in found["warnings"])
    for shuffle in shuffles:
        reader = {"sample_shuffle": shuffle, "batch_size": batch_size, "cache": "keep"}
        original = run(dataset=dataset, reader=reader | {"access": access})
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


def test_tar_samples_of_one_small_member():
    Path("data").mkdir()
    with tarfile.open("data/a.tar", "w", format=tarfile.USTAR_FORMAT) as archive:
        for row in range(300):
            member = tarfile.TarInfo(f"{row}.txt")
            member.size = 200
            archive.addfile(member, io.BytesIO(bytes(200)))
    assert_imitated()
    with tarfile.open(next(Path("imitation/train").iterdir())) as archive:
        assert {name[-4:] for name in archive.getnames()} == {".bin"}


def pictures(count, height=32):
    return np.random.default_rng(count).integers(0, 99, (count, height, 32), "i2")


def write_mixed(file, number):
    file.create_dataset("x", data=pictures((100, 100, 70)[number]), compression="gzip" if number == 2 else None)


def write_unwritten(file, number):
    file.create_dataset("x", (64, 32, 32), "i2", chunks=(8, 16, 32), compression="gzip")[:24] = pictures(24)


def write_ragged(file, number):
    dataset = file.create_dataset("x", (60,), h5py.vlen_dtype("u1"))
    for row, length in enumerate(np.random.default_rng(number).integers(900, 9000, 60)):
        dataset[row] = np.ones(length, "u1")


def write_appended(file, number):
    """The chunks of two arrays take turns in the file."""
    images = file.create_dataset("x", (60, 32, 32), "i2", chunks=(1, 32, 32), compression="gzip")
    masks = file.create_dataset("mask", (60, 64, 32), "i2", chunks=(1, 64, 32))
    for row in range(0, 60, 3):
        images[row : row + 3] = pictures(3)
        masks[row : row + 3] = pictures(3, 64)
        file.flush()


def write_series(file, number):
    for row in range(30):
        file[f"scan_{row:03}/x"] = pictures(1, 10 + 2 * row)[0]
        file[f"scan_{row:03}/mask"] = pictures(1, 6 * row + 1)[0]


def save_hdf5_files(write):
    Path("data").mkdir()
    for number in range(3):
        with h5py.File(f"data/part-{number}.h5", "w") as file:
            write(file, number)


@pytest.mark.parametrize(
    ("write", "access"),
    [
        (write_mixed, None),
        (write_unwritten, None),
        (write_ragged, None),
        (write_ragged, "stream"),
        (write_appended, "stream"),
        (write_series, "stream"),
    ],
)
@pytest.mark.parametrize("is_tried_whole", [True, False])
def test_hdf5_of_irregular_layouts(write, access, is_tried_whole, monkeypatch):
    if not is_tried_whole:  # As a large dataset, whose imitation's cost is worked out.
        monkeypatch.setattr("dlio.study.dataset_imitation.trials._TRIED_WHOLE_BYTES", 0)
    save_hdf5_files(write)
    assert_imitated(("off", "seed"), access=access, key="x")


def test_streaming_zarr_whose_shards_have_an_order_of_their_own():
    import zarr

    zarr.create_array("data/a.zarr", data=pictures(96, 64), chunks=(1, 32, 16), shards=(16, 64, 32))
    assert_imitated(access="stream")
    assert zarr.open_array(next(Path("imitation/train").iterdir())).shards[0] == 16


def test_a_miss_is_told_with_its_figure():
    Path("data").mkdir()
    Path("data/a.jsonl").write_text("1\n" * 900)  # A generated line has at least 12 bytes.
    found = answer("inspect", "data", "--write-workload", "like.yaml", via=this_process)
    share = dlio.run(dlio.load_workload("like.yaml")).to_dict()["io"]["bytes_read"] / run()["io"]["bytes_read"]
    assert share > 1.05
    assert any(f"The imitation reads {share:.1%} of the bytes" in warning for warning in found["warnings"])


@pytest.mark.parametrize("reader", [{"access": "stream", "read_threads": 2}, {"transfer_size": 1000}], ids=str)
@pytest.mark.parametrize("write", [write_mixed, write_ragged, write_series])
def test_an_epoch_is_counted_as_it_is_read(write, reader):
    save_hdf5_files(write)
    sections = {"dataset": {"key": "x"}, "reader": reader}
    found = run(**sections)["io"]
    assert epoch_costs(discover(workload(**sections), Cluster()).dataset) == [(found["bytes_read"], found["reads"])]


def test_the_imitation_is_of_a_whole_epoch_and_keeps_the_reader_keys():
    save_hdf5_files(write_appended)
    keys = ("dataset.key=x", "reader.drop_last=true", "reader.batch_size=1000", "train.total_training_steps=3")
    found = answer("inspect", "data", *keys, "--write-workload", "like.yaml", via=this_process)
    assert not any("imitation" in warning for warning in found["warnings"])
    assert dlio.load_workload("like.yaml").reader.batch_size == 1000
