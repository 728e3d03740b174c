"""One suite for a folder and a bucket, and then what only a bucket does."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

import dlio
from dlio.storage.backend import open_store
from dlio.storage.s3.upload import RewoundError
from tests.s3 import KEY_ID, SECRET

PART = 5 << 20
DATA = np.random.default_rng(1).bytes(5 * PART + 123)


@pytest.fixture
def remote(bucket, proxy):
    keys = bucket.keys(proxy.endpoint, part_bytes=PART, s3_max_attempts=3, parts_in_flight=2)
    with closing(open_store(bucket.url, dlio.load_workload(None, keys))) as store:
        yield store


@pytest.fixture(params=["folder", "bucket"])
def anywhere(request, tmp_path):
    if request.param == "bucket":
        return request.getfixturevalue("remote"), request.getfixturevalue("bucket").url + "/some/place"
    return open_store("place", dlio.load_workload()), str(tmp_path / "place")


def write(store, path, data=DATA):
    with store.writing(path, len(data)) as sink:
        for start in range(0, len(data), 3_000_001):
            sink.write(data[start : start + 3_000_001])


def aside(call, *arguments):
    """In a thread that is not the main one, obstore moves the bytes."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(call, *arguments).result()


def read(store, path, offset, length):
    out = np.empty(length, np.uint8)
    store.read_into(path, offset, out)
    return out.tobytes()


def test_small_things_are_put_found_read_and_removed(anywhere):
    store, place = anywhere
    odd = f"{place}/b/a b+c%20&é#?.x"
    assert (store.get(odd), store.size(odd), list(store.entries(place))) == (None, None, [])
    assert store.put(odd, b"first", replace=False)
    assert not store.put(odd, b"first", replace=False)
    assert store.put(f"{place}/empty", b"")
    assert store.put(f"{place}-beside/other", b"")
    assert (store.get(odd), store.size(odd), read(store, odd, 1, 3)) == (b"first", 5, b"irs")
    assert {entry.path: entry.size for entry in store.entries(place)} == {odd: 5, f"{place}/empty": 0}
    for offset in (3, 9):
        with pytest.raises(dlio.DlioError, match="too soon"):
            read(store, odd, offset, 4)
        with pytest.raises(dlio.DlioError, match="too soon"):
            aside(read, store, odd, offset, 4)
    assert aside(read, store, odd, 1, 3) == b"irs"
    store.delete([odd, f"{place}/absent"])
    assert [entry.path for entry in store.entries(place)] == [f"{place}/empty"]


def test_a_stream_appears_only_when_it_is_whole(anywhere):
    store, place = anywhere

    def interrupted():
        with store.writing(f"{place}/x", len(DATA)) as sink:
            sink.write(DATA)
            assert store.size(f"{place}/x") is None
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert not list(store.entries(place))
    write(store, f"{place}/x")
    assert read(store, f"{place}/x", 7, len(DATA) - 7) == DATA[7:]


@pytest.mark.parametrize("size", [0, 1, PART, PART + 1, 4 * PART])
def test_boto3_reads_what_is_written_in_parts(remote, bucket, proxy, size):
    aside(write, remote, f"{bucket.url}/x", DATA[:size])
    assert bucket.get("x") == DATA[:size]
    assert len(proxy.seen("partNumber")) == (-(-size // PART) if size > PART else 0)
    assert proxy.most_at_once <= 2


def test_a_writer_may_go_back_to_the_ends_and_leave_holes(remote, bucket):
    with remote.writing(f"{bucket.url}/x", 0) as sink:
        sink.write_at(100, DATA)
        sink.write_at(10, b"head")
        sink.write_at(len(DATA) + 96, b"tail")
        with pytest.raises(RewoundError):
            sink.write_at(PART, b"middle")
        sink.truncate(8 * PART)
    assert bucket.get("x") == (bytes(10) + b"head" + bytes(86) + DATA[:-4] + b"tail").ljust(8 * PART, b"\0")


@pytest.mark.parametrize("fault", [503, "reset", "lose"])
def test_each_step_of_an_upload_is_retried_and_counted(remote, bucket, proxy, fault):
    for step in (r"POST .*\?uploads", "partNumber=2", r"POST .*\?uploadId", "PUT .*/small"):
        proxy.fail(fault, step, times=2)
    write(remote, f"{bucket.url}/x")
    aside(write, remote, f"{bucket.url}/small", b"small")
    assert (remote.retries, bucket.tree(), bucket.uploads()) == (8, {"x": DATA, "small": b"small"}, [])


@pytest.mark.parametrize("step", ["partNumber=2", "partNumber=1&", r"POST .*\?uploadId"])
def test_an_upload_that_fails_leaves_nothing(remote, bucket, proxy, step):
    proxy.fail(503, step)
    with pytest.raises(dlio.DlioError, match=f"cannot write {bucket.url}/x: .*503.*attempt 3 of 3"):
        write(remote, f"{bucket.url}/x")
    assert (len(proxy.seen(step)), bucket.sizes(), bucket.uploads()) == (3, {}, [])


@pytest.mark.parametrize("fault", [503, 500, 429, "reset", "cut"])
def test_a_fault_is_never_taken_for_nothing(remote, bucket, proxy, fault):
    bucket.put("a/x", DATA[:PART])
    path = f"{bucket.url}/a/x"
    calls = [
        (lambda: remote.get(path), DATA[:PART]),
        (lambda: read(remote, path, 1, 99), DATA[1:100]),
        (lambda: aside(read, remote, path, 1, 99), DATA[1:100]),
        (lambda: aside(read, remote, path, 0, PART), DATA[:PART]),
        (lambda: [entry.path for entry in remote.entries(f"{bucket.url}/a")], [path]),
        *[(lambda: remote.size(path), PART)] * (fault != "cut"),
    ]
    for call, expected in calls:
        before = remote.retries
        proxy.fail(fault, times=2)
        assert call() == expected
        assert remote.retries == before + 2
        proxy.fail(fault, times=3)
        with pytest.raises(dlio.DlioError, match=f"cannot .* {bucket.url}/a/.*attempt 3 of 3") as raised:
            call()
        assert KEY_ID not in str(raised.value)
        assert SECRET not in str(raised.value)
        assert raised.value.__context__ is None


def test_a_create_whose_answer_is_lost_is_still_ours(remote, bucket, proxy):
    proxy.fail("lose", "PUT", times=1)
    assert remote.put(f"{bucket.url}/lock", os.urandom(8), replace=False)


def test_a_killed_writer_s_parts_are_dropped_and_no_one_else_s(remote, bucket):
    for key in ("x", "x", "x2"):
        bucket.client.create_multipart_upload(Bucket=bucket.name, Key=key)
    remote.abandon([f"{bucket.url}/x"])
    found = (bucket.client.list_multipart_uploads(Bucket=bucket.name, Prefix=key) for key in ("x", "x2"))
    assert {upload["Key"] for answer in found for upload in answer.get("Uploads", ())} == {"x2"}
    remote.abandon([f"{bucket.url}/x2"])  # MinIO would list it among the uploads of later tests' buckets
