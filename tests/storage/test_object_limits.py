"""Stores that allow little, datasets that are not listed, and objects that change under a reader."""

import io
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

import dlio
from dlio.storage import open_backend
from dlio.storage.objects.versions import ExpectedVersions
from tests import support
from tests.phases.checkpoint.support import keys_for, plain

SMALL = {"format": "npy", "num_files_train": 6, "num_samples_per_file": 2, "record_length_bytes": 500}
UNEQUAL = SMALL | {"format": "tfrecord", "record_length_bytes_stdev": 100}
ALL_BUT_GETTING = r"^(PUT|POST|DELETE)|\?"


@pytest.fixture(params=["socket", "obstore", "standard library"])
def client(request, monkeypatch):
    if request.param != "socket":
        monkeypatch.setattr("dlio.storage.s3.client.S3Client._reads_by_socket", lambda *_: False)
    if request.param == "standard library":
        monkeypatch.setattr("dlio.storage.objects.forks.obstore_is_lost", True)


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def count(loader):
    with loader:
        return sum(len(batch.ids) for batch in loader)


@pytest.mark.parametrize("dataset", [SMALL, UNEQUAL], ids=["equal", "unequal"])
def test_a_generated_dataset_needs_only_the_right_to_get_its_objects(on_s3, proxy, dataset):
    dlio.generate(on_s3(dataset=dataset, direct=True))
    proxy.fail("deny", ALL_BUT_GETTING)
    proxy.fail("deny", r"\.dlio-|in-progress|\.idx")  # which are absent
    dlio.generate(on_s3(dataset=dataset))
    assert len(proxy.seen("HEAD .*img_")) == 2
    proxy.requests.clear()
    first = dlio.run(on_s3(reader={"verify": "content"})).to_dict()
    assert (first["train"]["samples"], count(dlio.Loader(on_s3()))) == (12, 12)
    assert not proxy.seen(rf"{ALL_BUT_GETTING}|HEAD .*img_\d_of_6\.\w+$")
    assert dlio.run(on_s3()).to_dict()["index"]["bytes_read"] == first["index"]["bytes_read"] * (dataset == SMALL)


def test_generation_lists_nothing_that_it_wrote(on_s3, proxy):
    dlio.generate(on_s3(dataset=UNEQUAL))
    first_object = proxy.requests.index(proxy.seen("PUT .*img_")[0])
    assert not [line for line in proxy.requests[first_object:] if "list-type" in line]


def test_the_cached_index_is_not_used_for_a_dataset_that_was_generated_again(on_s3, bucket):
    for seed in (1, 2):
        for key in bucket.sizes():
            bucket.client.delete_object(Bucket=bucket.name, Key=key)
        workload = on_s3(dataset=UNEQUAL, train={"seed": seed}, reader={"verify": "content"}, direct=True)
        dlio.generate(workload)
        assert dlio.run(workload).to_dict()["index"]["bytes_read"] > 0


@pytest.mark.parametrize("name", ["npy", "tfrecord", "hdf5", "indexed_binary"])
def test_one_object_needs_only_the_right_to_get_it(on_s3, bucket, proxy, name):
    [path] = [path for path in support.generate(name, files=1) if path.suffix != ".idx"]
    bucket.copy("data/train", "shared/")
    present = "|".join(f"{key}( |$)" for key in bucket.sizes())
    proxy.fail("deny", rf"^(?!(GET|HEAD) /{bucket.name}/({present}))")
    assert dlio.run(on_s3(f"shared/{path.name}")).to_dict()["train"]["samples"] == 5
    with pytest.raises(dlio.DlioError, match=r"cannot list .*AccessDenied.*Check the keys"):
        dlio.run(on_s3("shared"))


def test_a_store_without_conditional_writes_takes_datasets_and_checkpoints(on_s3, bucket, proxy, monkeypatch):
    monkeypatch.setattr("dlio.storage.objects.client._SETTLING_SECONDS", 0)
    proxy.fail(501, "if-none-match")
    assert dlio.run(on_s3(dataset=SMALL, workflow={"generate_data": True})).to_dict()["train"]["samples"] == 12
    keys = keys_for(2, 1, plain(1000), keep_last=1, checkpoint_folder=f"{bucket.url}/c") | bucket.keys(proxy.endpoint)
    assert dlio.run(dlio.load_workload(None, keys)).to_dict()["checkpoint"]["bytes_read"] == 1000
    assert proxy.faults == 1


def test_one_of_several_rivals_creates_an_object_without_conditional_writes(on_s3, bucket, proxy):
    proxy.fail(501, "if-none-match")
    rivals = [b"a", b"b", b"c"]
    with closing(open_backend(bucket.url, on_s3().storage)) as store, ThreadPoolExecutor(3) as pool:
        won = list(pool.map(lambda data: store.client.create(f"{bucket.url}/x", data), rivals))
        assert not store.client.create(f"{bucket.url}/x", b"late")
    assert won == [data == bucket.get("x") for data in rivals]


@pytest.mark.parametrize("new", [np.zeros((4, 8), np.float64), np.zeros((4, 64), np.float32)], ids=["same", "larger"])
@pytest.mark.usefixtures("client")
def test_an_object_that_is_replaced_after_indexing_is_an_error(on_s3, bucket, new):
    for name in "ab":
        bucket.put(f"data/{name}.npy", npy(np.ones((4, 16), np.float32)))
    loader = dlio.Loader(on_s3(direct=True))
    bucket.put("data/b.npy", npy(new))
    with pytest.raises(dlio.DlioError, match=r"data/b\.npy was replaced after it was indexed"):
        count(loader)


@pytest.mark.usefixtures("client")
def test_a_generated_object_that_has_grown_is_an_error(on_s3, bucket):
    dlio.generate(workload := on_s3(dataset=SMALL, direct=True))
    bucket.put("data/train/img_3_of_6.npy", bytes(5000))
    with pytest.raises(dlio.DlioError, match=r"img_3_of_6\.npy .* has 5000 bytes, and was generated with"):
        count(dlio.Loader(workload))


@pytest.mark.parametrize(("file", "seconds"), [(0, 0), (3, 1.1)])
def test_a_generated_object_that_is_replaced_by_one_of_its_size_is_an_error(on_s3, bucket, file, seconds):
    """Indexing sees the ETag of the first object alone. Of the others only the date can tell, in whole seconds."""
    dlio.generate(workload := on_s3(dataset=SMALL, direct=True))
    loader = dlio.Loader(workload)
    key = f"data/train/img_{file}_of_6.npy"
    time.sleep(seconds)
    bucket.put(key, bytes(len(bucket.get(key))))
    with pytest.raises(dlio.DlioError, match=f"{key} was replaced after it was indexed"):
        count(loader)


def test_an_etag_is_the_same_however_it_is_quoted_and_may_be_missing():
    versions = ExpectedVersions(np.array([5]))
    for etag in ('"abc"', "abc", 'W/"abc"', ""):
        versions.check(0, "x", 5, etag, "")
    with pytest.raises(dlio.DlioError, match="x was replaced"):
        versions.check(0, "x", None, '"abd"', "")
