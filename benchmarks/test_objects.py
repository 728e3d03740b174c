"""MinIO on loopback, with and without TLS, beside bare obstore making the same requests, as many at once."""

import asyncio
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import obstore
import pytest
from obstore.store import S3Store

import dlio
from tests.s3 import KEY_ID, SECRET, Bucket, certify, client_of, s3_server, serving  # noqa: F401

ROUNDS = 5
# format, objects for every four requests at once, samples an object, bytes a sample
CASES = {
    "ranges-8MiB": ("npy", 6, 12, 8 << 20),
    "objects-315KiB": ("jpeg", 640, 1, 322_957),
    "objects-16KiB": ("jpeg", 1_024, 1, 16 << 10),
}


@pytest.fixture(scope="module")
def tls_server(s3_server, tmp_path_factory):  # noqa: F811
    """The URL of a server that speaks TLS, a boto3 client of it, and the file of its certificate."""
    folder = tmp_path_factory.mktemp("tls")
    certificate = certify(folder)
    with serving(folder, "https") as endpoint:
        yield endpoint, client_of(endpoint, str(certificate)), certificate


def in_threads(store, requests, at_once):
    def work(share):
        return sum(len(obstore.get_range(store, key, start=start, length=size)) for key, start, size in share)

    with ThreadPoolExecutor(at_once) as pool:
        return sum(pool.map(work, [iter(requests)] * at_once))


def in_tasks(store, requests, at_once):
    async def work(share):
        return sum([len(await store.get_range_async(key, start=start, length=size)) for key, start, size in share])

    async def everything():
        return sum(await asyncio.gather(*map(work, [iter(requests)] * at_once)))

    return asyncio.run(everything())


def timed(work, *arguments):
    start = time.perf_counter()
    return work(*arguments) / (time.perf_counter() - start)


@pytest.mark.parametrize("at_once", [4, 16])
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("scheme", ["http", "https"])
def test_read(benchmark, note, request, monkeypatch, scheme, case, at_once):
    options = {"allow_http": True}
    if scheme == "https":
        *server, certificate = request.getfixturevalue("tls_server")
        monkeypatch.setenv("AWS_CA_BUNDLE", str(certificate))
        options["root_certificate"] = certificate.read_bytes()
    else:
        server = request.getfixturevalue("s3_server")
    bucket = Bucket(*server)
    name, objects, samples, size = CASES[case]
    objects *= at_once // 4
    dataset = {"data_folder": bucket.url, "format": name, "num_files_train": objects}
    dataset |= {"num_samples_per_file": samples, "record_length_bytes": size}
    reader = {"read_threads": at_once, "batch_size": 4, "access": "indexed"}
    dlio.generate(workload := dlio.load_workload(None, {"dataset": dataset, "reader": reader} | bucket.keys()))
    sizes = bucket.sizes("train/")
    requests = [(key, end - size * left, size) for key, end in sizes.items() for left in range(samples, 0, -1)]
    keys = {"access_key_id": KEY_ID, "secret_access_key": SECRET, "region": "us-east-1"}
    # A run makes its connections on the clock, so each of the peer's rounds does too.
    new_store = partial(S3Store, bucket.name, endpoint=bucket.endpoint, client_options=options, **keys)
    rounds = []

    def alternate():
        result = dlio.run(workload).to_dict()
        assert (result["io"]["reads"], result["io"]["bytes_read"]) == (len(requests), len(requests) * size)
        ours = result["io"]["bytes_read"] / result["train"]["seconds"]
        rounds.append((ours, *(timed(peer, new_store(), requests, at_once) for peer in (in_threads, in_tasks))))

    benchmark.pedantic(alternate, rounds=ROUNDS)
    rate = statistics.median(ours for ours, *_ in rounds)
    ratio, peer = min(
        (statistics.median(rates[0] / rates[number] for rates in rounds), peer)
        for number, peer in ((1, "threads"), (2, "tasks"))
    )
    note(f"{rate / 2**20:12,.0f} MiB/s {ratio:6.2f}x obstore in {peer}", rate=rate, ratio=ratio)
