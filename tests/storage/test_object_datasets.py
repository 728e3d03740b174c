"""Datasets in a bucket: the same bytes as in a folder, found and read in the same ways."""

import io
import json
import os
import socket
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import dlio
from dlio.workload.keys.dataset import FORMATS, NAMED_ARRAYS, WHOLE_FILES
from tests import support
from tests.support import assert_samples

SMALL = {"format": "npy", "num_files_train": 4, "num_samples_per_file": 3, "record_length_bytes": 500}
PART = 5 << 20


def samples(workload):
    with dlio.Loader(workload) as loader:
        return {number: sample for batch in loader for number, sample in zip(batch.ids.tolist(), batch, strict=True)}


def in_order(loaded):
    return [loaded[number] for number in range(len(loaded))]


def npy(*values):
    np.save(file := io.BytesIO(), np.array([[value] for value in values]))
    return file.getvalue()


def values(workload):
    return [int(sample[0]) for sample in in_order(samples(workload))]


VARIANTS = [{"format": name} for name in FORMATS] + [
    {"format": "tfrecord", "record_length_bytes_stdev": 9000, "record_length_bytes": 50_000},
    {"format": "tfrecord", "compression": "gzip"},
    {"format": "hdf5", "compression": "gzip"},
    {"format": "hdf5", "compression": "lzf"},
    {"format": "hdf5", "compression": "gzip", "chunk_dims": [2, 1000], "absent_chunks": 0.3},
    {"format": "zarr", "shard_samples": 2},
    {"format": "npz", "compression": "zip"},
    {"format": "csv", "compression": "zip"},
    *({"format": name, "extra_arrays": [{"name": "id", "record_length_bytes": 8}]} for name in NAMED_ARRAYS),
]


@pytest.mark.parametrize("variant", VARIANTS, ids=lambda variant: "-".join(map(str, variant.values())))
def test_every_format_is_written_and_read_as_in_a_folder(on_s3, bucket, variant):
    each = 1 if variant["format"] in WHOLE_FILES else 4
    keys = {"num_files_train": 3, "num_samples_per_file": each, "record_length_bytes": 3000} | variant
    dlio.generate(support.workload(dataset=keys))
    dlio.generate(on_s3(dataset=keys, direct=True))
    assert bucket.tree("data/") == support.tree("data")
    for place in ("data", "data/train"):  # with the manifest, and as anyone's dataset
        expected = in_order(support.load(place))
        assert len(expected) == 3 * each
        for access in ("stream", "indexed"):
            reader = {"access": access, "read_threads": 2, "batch_size": 3, "sample_shuffle": "seed"}
            assert_samples(samples(on_s3(place, reader=reader, direct=True)), expected)


@pytest.mark.parametrize(
    "variant",
    [{"format": name} for name in ("tfrecord", "npz", "hdf5")]
    + [{"format": "hdf5", "chunk_size": 1 << 16, "enable_chunking": True}],
    ids=str,
)
def test_a_large_file_goes_up_in_parts_in_bounded_memory(on_s3, bucket, variant):
    keys = {"num_files_train": 1, "num_samples_per_file": 64, "record_length_bytes": 1 << 20} | variant
    dlio.generate(support.workload(dataset=keys))
    tracemalloc.start()
    dlio.generate(on_s3(dataset=keys, direct=True, options={"part_bytes": PART, "parts_in_flight": 2}))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 9 * PART
    assert bucket.tree("data/") == support.tree("data")
    assert not bucket.uploads()


def test_a_writer_that_goes_back_too_far_is_spooled(on_s3, bucket, monkeypatch):
    from dlio.formats.npy import FORMAT

    keys = {"format": "npy", "num_files_train": 1, "record_length_bytes": 4 * PART}
    kind = type(FORMAT.writer(dlio.formats.recipe.Recipe.of(support.workload(dataset=keys).dataset, 0)))
    monkeypatch.setattr(kind, "finish", lambda _, sink, file, terms: sink.write_at(PART + 1, b"late"))
    dlio.generate(support.workload(dataset=keys))
    dlio.generate(on_s3(dataset=keys, direct=True, options={"part_bytes": PART}))
    assert bucket.tree("data/") == support.tree("data")
    assert not bucket.uploads()


def test_a_whole_dataset_is_reused_and_a_different_or_damaged_one_refused(on_s3, bucket, proxy):
    dlio.generate(on_s3(dataset=SMALL))
    made = bucket.tree()
    writes = len(proxy.seen("PUT|POST|DELETE"))
    kept = dlio.run(on_s3(dataset=SMALL | {"keep_files": False}, workflow={"generate_data": True})).to_dict()
    assert kept["generate"]["reused"]
    with pytest.raises(dlio.DlioError, match="holds a different dataset"):
        dlio.generate(on_s3(dataset=SMALL | {"num_files_train": 5}))
    assert (bucket.tree(), len(proxy.seen("PUT|POST|DELETE"))) == (made, writes)
    bucket.put("data/train/img_2_of_4.npy", b"short")
    with pytest.raises(dlio.DlioError, match=r"img_2_of_4.npy is truncated or corrupt"):
        samples(on_s3())
    bucket.client.delete_object(Bucket=bucket.name, Key="data/train/img_2_of_4.npy")
    with pytest.raises(dlio.DlioError, match=r"img_2_of_4.npy: there is no such object"):
        samples(on_s3())


@pytest.mark.parametrize("key", ["data/train/img_0_of_4.npy", "data/train/deep/notes.txt", "data/mine.npz"])
def test_someone_else_s_objects_are_never_touched(on_s3, bucket, key):
    bucket.put(key, b"mine")
    with pytest.raises(dlio.DlioError, match=f"{bucket.url}/{key} is in the way"):
        dlio.run(on_s3(dataset=SMALL | {"keep_files": False}, workflow={"generate_data": True}))
    assert bucket.tree() == {key: b"mine"}


def test_a_run_removes_only_what_it_made(on_s3, bucket):
    others = {"data/notes.txt": b"a", "data/other/train/x.npy": b"b", "data2/x.npy": b"c", "data/train/": b""}
    for key, data in others.items():
        bucket.put(key, data)
    dataset = SMALL | {"keep_files": False, "num_files_eval": 2, "num_subfolders_train": 2}
    result = dlio.run(on_s3(dataset=dataset, workflow={"generate_data": True, "evaluation": True})).to_dict()
    assert (result["train"]["samples"], result["evaluation"]["samples"]) == (12, 6)
    assert bucket.tree() == others


def test_a_failed_generation_is_refused_by_readers_and_redone(on_s3, bucket, proxy):
    proxy.fail(503, "PUT .*img_3", after=0)
    with pytest.raises(dlio.DlioError, match=r"cannot write .*img_3_of_4.npy"):
        dlio.generate(on_s3(dataset=SMALL))
    proxy.mend()
    for place in ("data", "data/train/*.npy"):
        with pytest.raises(dlio.DlioError, match="is incomplete"):
            samples(on_s3(place))
    dlio.generate(on_s3(dataset=SMALL | {"num_files_train": 2}))
    assert sorted(bucket.sizes()) == ["data/dlio-manifest.json", *(f"data/train/img_{i}_of_2.npy" for i in (0, 1))]


def test_a_marker_keeps_others_out_until_its_owner_is_dead_or_silent(on_s3, bucket, monkeypatch):
    dlio.generate(support.workload(dataset=SMALL))
    marker = json.loads(Path("data/dlio-manifest.json").read_text()) | {"file_bytes": 0, "in_parts": True}
    with subprocess.Popen([sys.executable, "-c", ""]) as dead:
        pass

    def generate(place, host, pid):
        bucket.put(f"{place}/dlio-in-progress.json", json.dumps(marker | {"owner": {"host": host, "pid": pid}}))
        dlio.generate(on_s3(place, dataset=SMALL))
        assert bucket.tree(f"{place}/") == support.tree("data")

    for owner in ((socket.gethostname(), os.getpid()), ("elsewhere", dead.pid)):
        with pytest.raises(dlio.DlioError, match="another run is generating"):
            generate("a", *owner)
    bucket.client.create_multipart_upload(Bucket=bucket.name, Key="a/train/img_1_of_4.npy")
    generate("a", socket.gethostname(), dead.pid)
    assert not bucket.uploads()
    monkeypatch.setattr("dlio.storage.objects.lock._STALE_SECONDS", -5)
    generate("b", "elsewhere", 1)


def test_a_listing_of_several_pages_loses_nothing_to_a_fault(on_s3, bucket, proxy):
    keys = {"format": "jpeg", "num_files_train": 1003, "record_length_bytes": 1000}
    dlio.generate(on_s3(dataset=keys, direct=True))
    proxy.fail("cut", "continuation-token", times=1)
    proxy.fail(503, "continuation-token", times=1)
    unindexed = {"num_samples_per_file": 1, "format": "jpeg"}
    result = dlio.run(on_s3("data/train", train={"total_training_steps": 2}, dataset=unindexed)).to_dict()
    assert (result["dataset"]["files"], result["index"]["retries"]) == (1003, 2)
    found = samples(on_s3("data/train/img_100?_*", direct=True))
    assert len(found) == 3
    proxy.fail(503, "continuation-token")
    with pytest.raises(dlio.DlioError, match=f"cannot list {bucket.url}/data/train/"):
        samples(on_s3("data/train"))


def test_prefixes_objects_and_globs_name_what_they_do_in_a_folder(on_s3, bucket):
    objects = {"a/x10.npy": 10, "a/x9.npy": 9, "a/b c/é+%41": 7, "a/.hid/x.npy": 1, "ab/x.npy": 2, "s/train/t.npy": 3}
    for key, value in (objects | {"s/valid/v.npy": 4, "o/[1].npy": 5}).items():
        bucket.put(key, npy(value))
    bucket.put("a/README.md", b"words")
    bucket.put("a/empty/", b"")
    expected = {"a": [7, 9, 10], "a/x9.npy": [9], "a*/x*.npy": [9, 10, 2], "a/b*": [7], "**/x.npy": [2], "s": [3]}
    expected |= {"a/x{9..10}.npy": [9, 10], "{ab,s/valid,a/x9.npy}": [9, 2, 4], "{a,ab}/x*.{npy,h5}": [9, 10, 2]}
    for place, wanted in (expected | {"o/[1].npy": [5]}).items():
        assert values(on_s3(place, direct=True)) == wanted, place
    problems = {"a/x": "does not exist", "a/*.h5": "matches nothing", "a/x{8..10}.npy": "a/x8.npy is missing"}
    for place, problem in problems.items():
        with pytest.raises(dlio.DlioError, match=problem):
            samples(on_s3(place))


def test_an_index_is_cached_until_an_etag_changes(on_s3, bucket, proxy):
    for name in "abc":
        bucket.put(f"data/{name}.npy", npy(1, 2))
    read = [dlio.run(on_s3()).to_dict()["index"]["bytes_read"] for _ in range(2)]
    np.save(file := io.BytesIO(), np.array([[5], [6], [7], [8]], np.int32))
    assert len(file.getvalue()) == len(npy(1, 2))
    bucket.put("data/b.npy", file.getvalue())
    read.append(dlio.run(on_s3()).to_dict()["index"]["bytes_read"])
    assert read == [3 * len(npy(1, 2)), 0, len(npy(1, 2))]
    assert values(on_s3()) == [1, 2, 5, 6, 7, 8, 1, 2]


@pytest.mark.parametrize(
    "keys",
    [{"format": "tfrecord"}, {"format": "hdf5", "enable_chunking": True, "chunk_size": 4096}],
    ids=["tfrecord", "hdf5"],
)
def test_indexing_reads_ahead(on_s3, bucket, proxy, keys):
    counts = {"num_files_train": 1, "num_samples_per_file": 300, "record_length_bytes": 40_000}
    dlio.generate(support.workload(dataset=counts | keys))
    bucket.copy("data/train", "data/")
    loader = dlio.Loader(on_s3())
    loader.close()
    assert len(loader) == 300
    assert len(proxy.seen("bytes=")) < 20


def test_requests_are_those_of_a_file_system_and_as_many_at_once(on_s3, bucket, proxy):
    dlio.generate(support.workload(dataset=SMALL | {"num_samples_per_file": 6, "record_length_bytes": 300_000}))
    bucket.copy("data", "data/")
    reader = {"read_threads": 3, "transfer_size": 200_000, "sample_shuffle": "seed", "verify": "content"}
    local = support.run(reader=reader)["io"]
    proxy.delay_seconds = 0.02
    result = dlio.run(on_s3(reader=reader)).to_dict()
    io = result["io"]
    spans = [line.rpartition("=")[2].split("-") for line in proxy.seen("bytes=")]
    assert (io["reads"], io["bytes_read"], io["retries"], io["opens"]) == (local["reads"], local["bytes_read"], 0, 0)
    assert sum(int(last) + 1 - int(first) for first, last in spans) == io["bytes_read"] + result["index"]["bytes_read"]
    assert max(int(last) + 1 - int(first) for first, last in spans) == 200_000
    assert proxy.most_at_once == 3
    assert (io["cached_percent"], io["device_bytes_read"], result["dataset"]["file_system"]) == (None, None, "s3")
    assert "cache" not in json.dumps([result["verdict"], result["warnings"]])


def test_a_store_can_be_slowed(on_s3):
    dlio.generate(on_s3(dataset=SMALL))
    slow = dlio.run(on_s3(storage={"added_latency": 0.02})).to_dict()
    assert slow["io"]["read_seconds"]["mean"] >= 0.02
    assert dlio.run(on_s3(storage={"bandwidth_limit": 30_000})).to_dict()["train"]["seconds"] >= 0.19
    limited = on_s3("other", dataset=SMALL, storage={"write_bandwidth_limit": 30_000}, workflow={"generate_data": True})
    assert dlio.run(limited).to_dict()["generate"]["seconds"] >= 0.2


@pytest.mark.parametrize(
    "keys",
    [{"reader": {"odirect": True}}, {"storage": {"engine": "aiofiles"}}, {"reader": {"use_framework_loader": True}}],
)
def test_what_needs_a_file_system_is_refused_before_any_request(on_s3, proxy, keys):
    with pytest.raises(dlio.DlioError, match="is in an object store"):
        dlio.run(on_s3(dataset=SMALL, workflow={"generate_data": True}, **keys))
    assert not proxy.requests


def test_ranks_generate_together_and_read_collectively(bucket):
    keys = [f"dataset.{key}={value}" for key, value in SMALL.items()] + bucket.words()
    keys += ["storage.storage_type=s3", f"storage.storage_root={bucket.name}", "workflow.generate_data=true"]
    result = support.answer("run", *keys, "reader.file_access=collective", "reader.verify=content", ranks=3)
    assert (result["train"]["samples"], len(result["collective"]["groups"])) == (12, 1)
    dlio.generate(support.workload("local", dataset=SMALL))
    assert bucket.tree("data/") == support.tree("local")


def test_forked_workers_read_after_their_parent_has(on_s3):
    from torch.utils.data import DataLoader

    dlio.generate(workload := on_s3(dataset=SMALL, direct=True))
    expected = sorted(sample.tobytes() for sample in samples(workload).values())
    loader = DataLoader(dlio.torch_dataset(workload), None, num_workers=2, multiprocessing_context="fork", timeout=60)
    assert sorted(sample.numpy().tobytes() for sample in loader) == expected


@pytest.mark.parametrize(("name", "key"), [("hdf5", "records"), ("parquet", None)])
def test_inspect_describes_a_prefix(on_s3, bucket, name, key):
    dlio.generate(on_s3(dataset=SMALL | {"format": name}))
    found = support.answer("inspect", f"{bucket.url}/data/", *bucket.words())
    assert (found["format"], found["samples"], found["key"]) == (name, 12, key)
