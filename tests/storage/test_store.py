"""One suite for a folder and a bucket, and then what only a bucket does."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import numpy as np
import pytest
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

import dlio
from dlio._native.meter import Meter
from dlio._native.paths import ListedPaths
from dlio.storage import open_backend
from dlio.storage.objects.upload import RewoundError, UploadHooks
from dlio.storage.s3.profiles import Keys
from dlio.storage.s3.signing import signed
from tests.s3 import KEY_ID, SECRET

PART = 5 << 20
DATA = np.random.default_rng(1).bytes(5 * PART + 123)


@pytest.fixture
def remote(bucket, proxy):
    keys = bucket.keys(proxy.endpoint, part_bytes=PART, s3_max_attempts=3, parts_in_flight=2)
    with closing(open_backend(bucket.url, dlio.load_workload(None, keys).storage)) as store:
        yield store


@pytest.fixture(params=["folder", "bucket"])
def anywhere(request, tmp_path):
    if request.param == "bucket":
        return request.getfixturevalue("remote"), request.getfixturevalue("bucket").url + "/some/place"
    return open_backend("place", dlio.load_workload().storage), str(tmp_path / "place")


@contextmanager
def writing(store, path):
    upload = store.client.upload(path, PART, UploadHooks(*[lambda *_: None] * 3))
    try:
        yield upload
        upload.complete()
    finally:
        upload.drop()


def write(store, path, data=DATA):
    with writing(store, path) as sink:
        for start in range(0, len(data), 3_000_001):
            sink.write(data[start : start + 3_000_001])


def aside(call, *arguments):
    """In a thread that is not the main one, obstore moves the bytes."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(call, *arguments).result()


def read(store, path, offset, length):
    if path.startswith("/"):
        with closing(store.file_opener(ListedPaths([path]), None)) as opener:
            return opener.open(0, offset + length, Meter()).read_at(offset, length).tobytes()
    out = np.empty(length, np.uint8)
    store.client.read_into(path, offset, out)
    return out.tobytes()


def test_small_things_are_put_found_read_and_removed(anywhere):
    store, place = anywhere
    odd = f"{place}/b/a b+c%20&é#?.x"
    assert (store.get(odd), store.size(odd), list(store.entries(place))) == (None, None, [])
    store.put(odd, b"first")
    store.put(f"{place}/empty", b"")
    store.put(f"{place}-beside/other", b"")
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


def test_a_stream_appears_only_when_it_is_whole(remote, bucket):
    store = remote
    place = bucket.url

    def interrupted():
        with writing(store, f"{place}/x") as sink:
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
    with writing(remote, f"{bucket.url}/x") as sink:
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


@pytest.mark.parametrize("step", ["partNumber=2", r"partNumber=1\b", r"POST .*\?uploadId"])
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
    assert remote.client.create(f"{bucket.url}/lock", b"first")
    assert not remote.client.create(f"{bucket.url}/lock", b"first")


def test_a_killed_writer_s_parts_are_dropped_and_no_one_else_s(remote, bucket):
    for key in ("x", "x", "x2"):
        bucket.client.create_multipart_upload(Bucket=bucket.name, Key=key)
    remote.abandon_uploads([f"{bucket.url}/x"])
    found = (bucket.client.list_multipart_uploads(Bucket=bucket.name, Prefix=key) for key in ("x", "x2"))
    assert {upload["Key"] for answer in found for upload in answer.get("Uploads", ())} == {"x2"}
    remote.abandon_uploads([f"{bucket.url}/x2"])  # MinIO would list it among the uploads of later tests' buckets


@pytest.mark.parametrize("token", [None, "a/token+="])
@pytest.mark.parametrize("path", ["/bucket/plain", "/bucket//a%20b%2Bc%25/../%C3%A9~"])
def test_a_get_is_signed_as_botocore_signs_it(path, token):
    ours = signed(path, {"host": "store.test:9000", "range": "bytes=0-9"}, Keys(KEY_ID, SECRET, token), "eu-north-1")
    authorization = ours.pop("authorization")
    request = AWSRequest("GET", f"http://store.test:9000{path}", ours)
    request.context["timestamp"] = ours["x-amz-date"]
    oracle = S3SigV4Auth(Credentials(KEY_ID, SECRET, token), "s3", "eu-north-1")
    signature = oracle.signature(oracle.string_to_sign(request, oracle.canonical_request(request)), request)
    names = oracle.signed_headers(oracle.headers_to_sign(request))
    assert (
        authorization
        == f"AWS4-HMAC-SHA256 Credential={oracle.scope(request)}, SignedHeaders={names}, Signature={signature}"
    )
    assert ours.get("x-amz-security-token") == token


@pytest.mark.parametrize("body", [b"<html><body>Welcome</body></html>", b"Welcome", b""])
def test_another_kind_of_server_is_not_taken_for_an_empty_bucket(remote, bucket, proxy, body):
    proxy.fail(body)
    with pytest.raises(dlio.DlioError, match=f"cannot list {bucket.url}/a/"):
        list(remote.entries(f"{bucket.url}/a"))
    with pytest.raises(dlio.DlioError, match=f"cannot remove {bucket.url}/a"):
        remote.delete([f"{bucket.url}/a"])
    with pytest.raises(dlio.DlioError, match=f"cannot write {bucket.url}/a"):
        write(remote, f"{bucket.url}/a")


def test_closing_breaks_a_request_that_waits(remote, bucket, proxy):
    proxy.fail("hang")
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(remote.size, f"{bucket.url}/x")
        while not proxy.faults:
            time.sleep(0.01)
        remote.close()
        with pytest.raises(dlio.DlioError, match="the run was stopped"):
            waiting.result(30)
