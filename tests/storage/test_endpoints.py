"""A list of endpoints. Each is a proxy in front of one server, and notes the requests that it gets."""

import json
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import pytest

import dlio
from dlio.errors import DlioError, UsageError
from dlio.storage import open_backend
from tests.s3 import Proxy
from tests.support import answer, this_process

_KEY = "storage.storage_options.endpoint_url"
_DATASET = {"format": "npy", "num_files_train": 12, "record_length_bytes": 5000}


@pytest.fixture
def proxies(s3_server):
    with ExitStack() as stack:
        yield [stack.enter_context(closing(Proxy(s3_server[0]))) for _ in range(3)]


def _keys(bucket, proxies, **more):
    return (
        bucket.keys()
        | {_KEY: [proxy.endpoint for proxy in proxies], "dataset": _DATASET | {"data_folder": f"{bucket.url}/data"}}
        | more
    )


def _run(keys):
    return dlio.run(dlio.load_workload(None, keys)).to_dict()


@pytest.mark.parametrize(
    "text", ["http://a:1,http://[::1]:2/", "[http://a:1, http://[::1]:2]", '["http://a:1","http://[::1]:2"]']
)
def test_a_command_line_lists_them_with_commas(text):
    workload = dlio.load_workload(None, {_KEY: text})
    assert workload.storage.storage_options.endpoint_url == ("http://a:1", "http://[::1]:2")


@pytest.mark.parametrize(
    "value", [[], "http://a,", ["http://a", 7], ["http://a", "http://me:hunter2@b"], ["http://a"] * 129]
)
def test_a_bad_list_is_refused_and_not_repeated(value):
    with pytest.raises(UsageError, match="endpoint_url") as refusal:
        dlio.load_workload(None, {_KEY: value})
    assert "hunter2" not in str(refusal.value)


def test_reads_and_uploads_are_spread_evenly(bucket, proxies):
    keys = _keys(bucket, proxies, workflow={"generate_data": True, "checkpoint": True}, train={"epochs": 2})
    keys |= {"model.model_size_bytes": "11MiB", "storage.storage_options.part_bytes": "5MiB"}
    keys |= {"checkpoint.checkpoint_folder": f"s3://{bucket.name}/saved", "checkpoint.num_checkpoints_read": 1}
    result = _run(keys)
    assert result["train"]["samples"] == 24
    assert result["checkpoint"]["bytes_read"] == 11 << 20
    assert [len(proxy.seen(r"PUT .*\.npy")) for proxy in proxies] == [4, 4, 4]
    assert all(len(proxy.seen(r"GET .*\.npy")) >= 8 for proxy in proxies)
    assert all(len(proxy.seen("partNumber")) % 3 == 0 for proxy in proxies)  # One server gets all parts of an object.
    urls = [proxy.endpoint for proxy in proxies]
    storage = result["workload"]["storage"]
    assert storage["storage_options"]["endpoint_url"] == storage["checkpoint_options"]["endpoint_url"] == urls
    assert answer("report", "output", via=this_process)["runs"][0][_KEY] == ",".join(urls)
    assert json.loads(Path("output/result.json").read_text())["io"]["opens"] == 0


def test_each_server_s_retries_count_and_one_that_fails_is_named(bucket, proxies):
    keys = _keys(bucket, proxies, **{"storage.storage_options.s3_max_attempts": 2})
    dlio.generate(dlio.load_workload(None, keys))
    proxies[2].fail(503, r"GET .*\.npy", times=1)
    result = _run(keys)
    assert result["io"]["retries"] + result["index"]["retries"] == 1
    proxies[1].fail(503, r"GET .*\.npy")
    with pytest.raises(DlioError, match=f"{proxies[1].endpoint} answered 503"):
        _run(keys)


def test_servers_of_different_stores_are_refused_before_anything_is_scattered(bucket, proxies):
    proxies[1].fail(404, "HEAD")
    with pytest.raises(UsageError, match="must belong to one store"):
        dlio.generate(dlio.load_workload(None, _keys(bucket, proxies)))
    assert not [line for proxy in proxies for line in proxy.seen(r"PUT .*\.npy")]


def test_requests_of_two_kinds_that_alternate_are_each_spread(bucket, proxies):
    storage = dlio.load_workload(None, _keys(bucket, proxies[:2])).storage
    with closing(open_backend(bucket.url, storage)) as backend:
        for name in "abcd":
            bucket.put(name, b"x")
            backend.client.read_into(f"{bucket.url}/{name}", 0, np.empty(1, np.uint8))
            backend.delete([f"{bucket.url}/{name}"])
    assert [(len(proxy.seen("GET")), len(proxy.seen("POST"))) for proxy in proxies[:2]] == [(2, 2), (2, 2)]
    assert not bucket.sizes()
