"""The workload that `dlio inspect` writes must cost the storage what the original does."""

import gzip
import io
import json
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import dlio
from dlio.workload.keys.dataset import FORMATS, WHOLE_FILES
from tests.support import answer, generate, run, this_process


def assert_imitated():
    answer("inspect", "data", "--write-workload", "like.yaml", via=this_process)
    original = run()
    imitation = dlio.run(dlio.load_workload("like.yaml", {"reader.cache": "keep"})).to_dict()
    assert imitation["train"]["samples"] == pytest.approx(original["train"]["samples"], rel=0.05)
    for figure in ("bytes_read", "reads"):
        assert imitation["io"][figure] == pytest.approx(original["io"][figure], rel=0.05), figure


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
