import os
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

import dlio
from dlio.cluster import Cluster
from dlio.phases.discovery import discover
from dlio.pipeline.frameworks.pipeline import FrameworkPipeline
from dlio.pipeline.shard_spec import ShardSpec
from dlio.planner import Hosts, plan
from tests.support import answer, flip, generate, load, run, summary_of, workload

REAL = {"use_framework_loader": True}
WAYS = [
    ("tfrecord", "stream"),
    *((name, way) for name in ("hdf5", "npz", "npy", "csv") for way in ("stream", "indexed")),
]


def delivered(epoch=0, **reader):
    """Return the bytes of each batch that the framework gives."""
    pipeline = FrameworkPipeline(discover(workload(reader=REAL | reader), Cluster()).dataset, Cluster())
    tensors = [
        getattr(batch.data, "flat_values", batch.data).numpy() for batch in iter(pipeline.epoch(epoch).take, None)
    ]
    return [b"".join(data) if data.dtype == object else data.tobytes() for data in tensors]


def ours(epoch=0, **reader):
    with dlio.Loader(workload(reader=reader), epoch) as loader:
        return [b"".join(sample.tobytes() for sample in batch) for batch in loader]


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize(("name", "access"), WAYS)
def test_the_batches_are_those_of_the_pool(name, access, compressed):
    codec = {"npz": "zip", "npy": "none"}.get(name, "gzip")
    packing = {"compression": codec, "record_length_bytes_stdev": 40} if compressed else {}
    generate(name, 4, 5, **packing)
    reader = {"access": access, "batch_size": 3, "read_threads": 2, "file_shuffle": "seed"}
    reader |= {"sample_shuffle": "seed"} if access == "indexed" else {}
    theirs = delivered(1, **reader)
    expected = ours(1, **reader)
    assert list(map(len, theirs)) == list(map(len, expected))
    if name == "csv":
        np.testing.assert_allclose(np.frombuffer(b"".join(theirs)), np.frombuffer(b"".join(expected)), 1e-12)
    else:
        assert theirs == expected


def test_tf_data_shuffles_by_the_seed_and_the_epoch():
    generate(samples=20)
    first, again, second = (delivered(epoch, sample_shuffle="seed", shuffle_size=8) for epoch in (0, 0, 1))
    assert again == first != second
    assert sorted(first) == sorted(second) == sorted(ours())


@pytest.mark.parametrize("key", ["floats", "integers", None])
def test_other_features_of_a_tfrecord(key):
    import tensorflow as tf

    Path("data").mkdir()
    with tf.io.TFRecordWriter("data/a.tfrecord", "ZLIB") as out:
        for count in (1, 3, 2):
            example = tf.train.Example()
            example.features.feature["floats"].float_list.value.extend([0.5] * count)
            example.features.feature["integers"].int64_list.value.extend(range(count))
            out.write(example.SerializeToString())
    train = run(dataset={"key": key}, reader=REAL | {"batch_size": 2})["train"]
    assert (train["samples"], train["sample_bytes"]) == (3, sum(x.nbytes for x in load(dataset={"key": key}).values()))


@pytest.mark.parametrize(("name", "access"), [("tfrecord", "stream"), ("hdf5", "indexed")])
def test_a_result_has_the_pools_counts_and_null_for_the_rest(name, access):
    generate(name, 3, 7)
    children = psutil.Process().children()
    reader = {"batch_size": 2, "drop_last": True, "cache": "evict", "preprocess_time": 0.001, "queue_bytes": 10**6}
    train = {"epochs": 2, "accelerators_per_rank": 2, "computation_time": 0.001}
    real = run(reader=reader | REAL, train=train)
    pool = run(reader=reader, train=train)
    for field in ("samples", "samples_dropped", "sample_bytes", "steps"):
        assert real["train"][field] == pool["train"][field] > 0
    io = real["io"]
    assert {io["bytes_read"], io["reads"], io["opens"], io["read_seconds"]["p50"], io["queue_peak_bytes"]} == {None}
    assert (real["per_rank"][0]["bytes_read"], set(io)) == (None, set(pool["io"]))
    assert real["verdict"]["bound"]
    assert "Nothing was read" not in real["verdict"]["text"]
    assert any(warning.startswith("reader.queue_bytes has no effect") for warning in real["warnings"])
    assert psutil.Process().children() == children


@pytest.mark.parametrize("name", ["tfrecord", "hdf5"])
def test_tf_data_reads_a_ranks_part_of_a_file(name, monkeypatch):
    generate(name, 3, 5)
    everything = ours()
    parts = []
    for rank in range(2):
        monkeypatch.setattr(ShardSpec, "of", lambda *_, rank=rank: ShardSpec(rank, 2, 1, None))
        parts.append(delivered(access="stream", file_access="shared"))
    assert parts == [everything[:8], everything[8:]]


def test_under_mpiexec():
    generate("hdf5", 3, 5)
    keys = ["reader.use_framework_loader=true", "reader.file_access=shared", "reader.batch_size=7"]
    result = answer("run", *keys, ranks=2)
    assert [rank["samples"] for rank in result["per_rank"]] == [8, 7]
    assert (result["train"]["sample_bytes"], result["train"]["empty_steps"]) == (15 * 300, 1)


def test_the_summary_and_the_plan():
    generate("npz")
    assert "by a DataLoader" in summary_of(run(reader=REAL))
    assert "own pool" in plan(workload(reader=REAL), 1, Hosts(1, 2**34)).warnings[-1]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("reader.odirect", True),
        ("reader.read_type", "memory"),
        ("reader.verify", "content"),
        ("reader.file_access", "collective"),
        ("reader.data_loader", "synthetic"),
        ("reader.access", "indexed"),
        ("storage.engine", "aiofiles"),
        ("storage.added_latency", 1),
        ("storage.bandwidth_limit", 1000),
        ("train.overlap", False),
    ],
)
def test_a_key_that_cannot_be_honoured_is_refused_before_any_work(key, value):
    keys = {"workflow.generate_data": True, "reader.use_framework_loader": True, key: value}
    with pytest.raises(dlio.DlioError, match=key):
        dlio.run(dlio.load_workload(None, keys))
    assert not Path("data").exists()


def test_a_missing_framework_gives_the_install_command(monkeypatch):
    generate("hdf5")
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(dlio.DlioError, match=r"pip install 'dlio\[torch\]'"):
        run(reader=REAL)


@pytest.mark.parametrize(("name", "access"), [("tfrecord", "stream"), ("npz", "stream"), ("npz", "indexed")])
def test_damage_is_one_message(name, access, capfd):
    flip(generate(name, 2, 5, 3000)[1], 7000)
    children = psutil.Process().children()
    with pytest.raises(dlio.DlioError, match=r"(?i)corrupt|CRC") as caught:
        run(reader=REAL | {"access": access})
    assert psutil.Process().children() == children
    assert not [file for file in psutil.Process().open_files() if "/data/train/" in file.path]
    assert "Traceback" not in str(caught.value) + capfd.readouterr().err


@pytest.mark.parametrize("text", ["a,b\n1,2\n3,4\n", "1,2\r\n3,\r\n", '\ufeff1,"x\ny",2\n3,z,4'])
def test_csv_as_pandas_reads_it(text):
    Path("data").mkdir()
    Path("data/a.csv").write_bytes(text.encode())
    np.testing.assert_array_equal(np.frombuffer(b"".join(delivered(access="indexed"))), np.frombuffer(b"".join(ours())))


def test_other_values_than_the_pools_are_refused(monkeypatch):
    import pandas

    generate("csv")
    read_csv = pandas.read_csv
    monkeypatch.setattr(pandas, "read_csv", lambda *given, **options: read_csv(*given, **options) + 1)
    with pytest.raises(dlio.DlioError, match="reads other values"):
        run(reader=REAL | {"access": "indexed"})


def test_a_file_that_the_library_reads_otherwise_is_refused():
    Path("data").mkdir()
    Path("data/a.csv").write_text("1,2\n333,444\n")
    dataset = discover(workload(reader=REAL | {"access": "indexed"}), Cluster()).dataset
    before = os.stat("data/a.csv")
    Path("data/a.csv").write_text("1,2\n3,4\n5,6\n")  # with the size and the time that it had, so only reading tells
    os.utime("data/a.csv", ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(dlio.DlioError, match="does not hold its 2 samples"):
        FrameworkPipeline(dataset, Cluster())


def test_files_that_the_libraries_would_misread_are_refused():
    np.save("a.npy", np.asfortranarray(np.ones((3, 4))))
    Path("a.csv").write_text("x;y\n1,5;2\n3,5;4\n")
    for place in ("a.npy", "a.csv"):
        with pytest.raises(dlio.DlioError, match="use_framework_loader"):
            run(place, reader=REAL | {"access": "indexed"})
