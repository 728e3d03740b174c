"""gs:// and az://, against emulators on loopback."""

import json
import multiprocessing
import os
import signal
import subprocess
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qs, quote

import numpy as np
import pytest

import dlio
from dlio.storage import open_backend
from tests import support
from tests.phases.checkpoint.support import MIB, keys_for, plain, step, words
from tests.s3 import Proxy, free_port
from tests.storage import emulators
from tests.storage.emulators import ACCOUNT, ACCOUNT_KEY, sas_token

pytestmark = pytest.mark.slow

SMALL = {"format": "npy", "num_files_train": 4, "num_samples_per_file": 3, "record_length_bytes": 500}
TOKEN = "ya29.Token-For-The-Tests"
PART_REQUEST = "PUT .*(partNumber|comp=block(&|$))"
OPTIONS = "storage.storage_options"


@pytest.fixture(autouse=True)
def _nothing_but_loopback(monkeypatch, tmp_path):
    """No test may find the user's credentials. A request for an instance's, or to another host, meets a closed port."""
    for name in [name for name in os.environ if name.startswith(("GOOGLE_", "AZURE_", "SERVICE_ACCOUNT", "IDENTITY_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    closed = f"127.0.0.1:{free_port()}"
    for name in ("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"):
        monkeypatch.setenv(name, closed)
    for name in ("AZURE_MSI_ENDPOINT", "http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"):
        monkeypatch.setenv(name, f"http://{closed}")
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.setenv(name, "127.0.0.1")


@pytest.fixture(scope="module")
def azurite(tmp_path_factory):
    with emulators.azurite(tmp_path_factory.mktemp("azurite")) as url:
        yield url


@pytest.fixture(scope="module")
def google(tmp_path_factory):
    with emulators.google_emulator(tmp_path_factory.mktemp("google")) as front:
        yield front


@dataclass
class Cloud:
    """A new bucket behind a proxy. `keys` are the overrides that reach it."""

    url: str
    proxy: Proxy
    keys: dict

    def workload(self, keys=(), place="data", **dataset):
        usual = {"dataset": {"data_folder": f"{self.url}/{place}"} | dataset, f"{OPTIONS}.part_bytes": 5 * MIB}
        return dlio.load_workload(None, usual | self.keys | dict(keys))

    def run(self, keys=(), place="data", **dataset):
        return dlio.run(self.workload(keys, place, **dataset)).to_dict()

    def generate_and_run(self, keys=(), **dataset):
        return self.run({"workflow.generate_data": True, "reader.verify": "content"} | dict(keys), **SMALL | dataset)

    def store(self):
        return open_backend(self.url, self.workload().storage)

    def tree(self, prefix):
        store = self.store()
        folder = f"{self.url}/{prefix}"
        return {entry.path.removeprefix(folder): store.get(entry.path) for entry in store.entries(folder)}

    def checkpoints(self, *counts, **keys):
        return keys_for(*counts, checkpoint_folder=f"{self.url}/c", **keys)


@pytest.fixture(params=["azurite", "google"])
def cloud(request, monkeypatch):
    name = f"test-{os.urandom(6).hex()}"
    server = request.getfixturevalue(request.param)
    if request.param == "azurite":
        assert emulators.request(server, "PUT", f"/{ACCOUNT}/{name}?restype=container&{sas_token()}")[0] == 201
        monkeypatch.setenv("AZURE_STORAGE_ACCOUNT", ACCOUNT)
        monkeypatch.setenv("AZURE_STORAGE_KEY", ACCOUNT_KEY)
        proxy = Proxy(server)
        yield Cloud(f"az://{name}", proxy, {f"{OPTIONS}.endpoint_url": f"{proxy.endpoint}/{ACCOUNT}"})
    else:
        body = json.dumps({"name": name})
        emulators.request(server.emulator, "POST", "/storage/v1/b", body, {"Content-Type": "application/json"})
        monkeypatch.setenv("GOOGLE_BEARER_TOKEN", TOKEN)
        proxy = Proxy(server.url)
        yield Cloud(f"gs://{name}", proxy, {f"{OPTIONS}.endpoint_url": proxy.endpoint})
    proxy.close()


@pytest.mark.parametrize("name", ["npy", "npz", "tfrecord", "hdf5", "parquet", "indexed_binary", "webdataset", "csv"])
def test_a_dataset_is_generated_as_in_a_folder_read_and_reused(cloud, name):
    result = cloud.generate_and_run(format=name)
    assert (result["train"]["samples"], result["dataset"]["file_system"]) == (12, cloud.url[:2])
    dlio.generate(support.workload(dataset=SMALL | {"format": name}))
    assert cloud.tree("data/") == support.tree("data")
    assert cloud.generate_and_run(format=name)["generate"]["reused"]
    assert cloud.run(place="data/train")["train"]["samples"] == 12


def test_prefixes_objects_and_globs(cloud):
    cloud.generate_and_run(num_subfolders_train=2)
    cloud.store().put(f"{cloud.url}/data2/a b+é%41.npy", next(iter(cloud.tree("data/train/").values())))
    expected = {"data/train/1/*": 6, "data/train/0/img_0_of_4.npy": 3, "data/tr*/*/img_[12]*": 6, "da*/**/*.npy": 15}
    for place, samples in expected.items():
        assert cloud.run(place=place)["train"]["samples"] == samples, place
    for place, problem in {"dat": "does not exist", "data/*.h5": "matches nothing"}.items():
        with pytest.raises(dlio.DlioError, match=problem):
            cloud.run(place=place)
    for offset in (1000, 9000):
        with pytest.raises(dlio.DlioError, match="too soon"):
            cloud.store().client.read_into(f"{cloud.url}/data2/a b+é%41.npy", offset, np.empty(1000, np.uint8))


@pytest.mark.parametrize("name", ["tfrecord", "hdf5"])
def test_a_large_object_goes_up_in_parts(cloud, name):
    large = {"format": name, "num_files_train": 1, "record_length_bytes": 4 * MIB}
    assert cloud.generate_and_run(**large)["train"]["samples"] == 3
    dlio.generate(support.workload(dataset=SMALL | large))
    assert cloud.tree("data/") == support.tree("data")
    assert len(cloud.proxy.seen(PART_REQUEST)) >= 3


def test_a_run_removes_only_what_it_made(cloud):
    cloud.store().put(f"{cloud.url}/data/notes.txt", b"mine")
    assert cloud.generate_and_run(keep_files=False)["train"]["samples"] == 12
    assert cloud.tree("") == {"data/notes.txt": b"mine"}


def test_checkpoints_are_written_kept_and_restored(cloud):
    model = plain(11 * MIB)
    cloud.run(cloud.checkpoints(3, model=model, keep_last=2) | {f"{OPTIONS}.parts_in_flight": 1})
    assert (len(cloud.proxy.seen(PART_REQUEST)), cloud.proxy.most_at_once) == (9, 1)
    assert {name.partition("/")[0] for name in cloud.tree("c/")} == {step(2), step(3)}
    assert cloud.run(cloud.checkpoints(0, 2, model=model))["checkpoint"]["bytes_read"] == 22 * MIB


def test_a_write_lasts_until_the_server_has_answered(cloud):
    cloud.proxy.delay_seconds = 0.05
    section = cloud.run(cloud.checkpoints(1, model=plain(21 * MIB)))["checkpoint"]
    assert section["write_request_seconds"]["p50"] >= 0.05


def test_a_token_from_a_file_with_windows_line_ends_is_taken(cloud, monkeypatch):
    name = "GOOGLE_BEARER_TOKEN" if cloud.url.startswith("gs") else "AZURE_STORAGE_KEY"
    monkeypatch.setenv(name, os.environ[name] + "\r\n")
    assert cloud.generate_and_run()["train"]["samples"] == 12
    monkeypatch.setenv("GOOGLE_BEARER_TOKEN" if cloud.url.startswith("gs") else "AZURE_STORAGE_TOKEN", "two\nlines")
    with pytest.raises(dlio.DlioError, match="TOKEN holds a line break"):
        cloud.run()


def test_two_ranks_generate_train_and_checkpoint(cloud):
    keys = {f"dataset.{key}": value for key, value in SMALL.items()} | cloud.keys | plain(1000)
    keys |= {"storage.storage_root": cloud.url, "workflow.generate_data": True, "workflow.checkpoint": True}
    result = support.answer("run", *words(keys), "reader.verify=content", "checkpoint.num_checkpoints_read=1", ranks=2)
    assert result["train"]["samples"] == 12
    assert result["checkpoint"]["bytes_read"] >= 1000


def test_only_one_creates_an_object(cloud):
    client = cloud.store().client
    assert [client.create(f"{cloud.url}/x", data) for data in (b"first", b"second")] == [True, False]


@pytest.mark.parametrize("fault", [503, "reset", "cut"])
def test_a_fault_is_retried_and_counted(cloud, fault):
    cloud.generate_and_run()
    last = r"GET .*img(_|%5F)3.* bytes=\d{4}"
    cloud.proxy.fail(fault, last, times=2)
    assert cloud.run({"reader.verify": "content"})["io"]["retries"] == 2
    cloud.proxy.fail(fault, last)
    with pytest.raises(dlio.DlioError, match=rf"cannot read {cloud.url}/data/train/img_3.*attempt 3 of 3") as caught:
        cloud.run({f"{OPTIONS}.s3_max_attempts": 3})
    assert (cloud.proxy.faults, TOKEN in str(caught.value)) == (5, False)


def test_a_part_is_sent_again_and_a_failed_upload_leaves_nothing(cloud, google):
    keys = {f"{OPTIONS}.s3_max_attempts": 2, f"{OPTIONS}.parts_in_flight": 1}
    keys |= cloud.checkpoints(1, 1, model=plain(16 * MIB))
    cloud.proxy.fail(503, PART_REQUEST, times=2, after=1)
    with pytest.raises(dlio.DlioError, match=f"cannot write {cloud.url}/c/{step(1)}/.*503"):
        cloud.run(keys)
    assert (cloud.tree(""), google.uploads) == ({}, {})
    cloud.proxy.fail(503, PART_REQUEST, times=1)
    assert cloud.run(keys)["checkpoint"]["bytes_read"] == 16 * MIB


def test_a_silent_server_and_an_absent_bucket_are_named(cloud):
    with pytest.raises(dlio.DlioError, match="has no bucket named absent"):
        cloud.run({"dataset.data_folder": f"{cloud.url[:2]}://absent/data"})
    cloud.proxy.fail("hang")
    with pytest.raises(dlio.DlioError, match="stall_timeout"):
        cloud.run({"storage.stall_timeout": 0.5})


def test_the_keys_of_s3_have_no_effect(cloud):
    keys = {f"{OPTIONS}.{name}": "some-value" for name in ("region", "access_key_id", "secret_access_key")}
    warnings = str(cloud.generate_and_run(keys)["warnings"])
    assert all(word in warnings for word in (*keys, "no effect"))


def test_missing_and_malformed_credentials(cloud, monkeypatch):
    monkeypatch.delenv("AZURE_STORAGE_KEY", raising=False)
    monkeypatch.delenv("GOOGLE_BEARER_TOKEN", raising=False)
    with pytest.raises(dlio.DlioError, match=r"there are no credentials .*anonymous=true"):
        cloud.run()
    monkeypatch.setenv("AZURE_STORAGE_KEY", "not!Base64")
    monkeypatch.setenv("GOOGLE_SERVICE_ACCOUNT_KEY", '"not!Base64"')
    with pytest.raises(dlio.DlioError, match="malformed") as caught:
        cloud.run()
    assert ("not!Base64" in str(caught.value), cloud.proxy.requests) == (False, [])


@pytest.mark.parametrize(
    ("cloud", "source"), [("azurite", "token"), ("azurite", "connection"), ("google", "bearer")], indirect=["cloud"]
)
def test_credentials_come_from_the_environment_and_are_never_shown(cloud, source, monkeypatch):
    token = sas_token()
    signature = parse_qs(token)["sig"][0]
    server = cloud.keys[f"{OPTIONS}.endpoint_url"]
    connection = f"AccountName={ACCOUNT};AccountKey={ACCOUNT_KEY};BlobEndpoint={server};"
    monkeypatch.delenv("AZURE_STORAGE_KEY", raising=False)
    for name, value in {
        "token": {"AZURE_STORAGE_SAS_TOKEN": token, "AZURE_STORAGE_ENDPOINT": server},
        "connection": {"AZURE_STORAGE_CONNECTION_STRING": connection},
        "bearer": {"GOOGLE_BASE_URL": server},
    }[source].items():
        monkeypatch.setenv(name, value)
    line = ["run", f"dataset.data_folder={cloud.url}", "workflow.generate_data=true", "workflow.debug=true", "--json"]
    line += ["output.folder=out", f"{OPTIONS}.s3_max_attempts=1"]
    done = support.command(*line)
    assert server in done.stdout
    cloud.proxy.fail(503, "GET .*img")
    failed = support.command(*line, status=1)
    shown = f"{done.stdout}{done.stderr}{failed.stdout}{failed.stderr}{support.tree('out')}"
    assert "503 Injected" in shown
    assert not [secret for secret in (ACCOUNT_KEY, TOKEN, signature, quote(signature, safe="")) if secret in shown]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_process_is_told_what_to_do(cloud):
    store = cloud.store()
    assert store.size(f"{cloud.url}/x") is None

    def child():
        with pytest.raises(dlio.DlioError, match=r"was forked.*spawn"):
            store.size(f"{cloud.url}/x")

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(30)
    assert process.exitcode == 0


@pytest.mark.parametrize("cloud", ["azurite"], indirect=True)
@pytest.mark.parametrize("stuck", ["HEAD", "PUT .*img", r"GET .*img.* bytes=\d{4}", PART_REQUEST])
def test_ctrl_c_ends_a_run_whose_server_has_fallen_silent(cloud, stuck):
    keys = {f"dataset.{key}": value for key, value in SMALL.items()} | cloud.keys | plain(40 * MIB)
    keys |= {"storage.storage_root": cloud.url, "workflow.generate_data": True, "workflow.checkpoint": True}
    cloud.proxy.fail("hang", stuck)
    with subprocess.Popen([support.BIN / "dlio", "run", *words(keys)]) as process:
        try:
            while not cloud.proxy.faults:
                assert process.poll() is None
                time.sleep(0.01)
            cloud.proxy.fail("hang")
            process.send_signal(signal.SIGINT)
            assert process.wait(30) == 130
        finally:
            process.kill()


def test_anonymous_requests_carry_no_credentials(cloud):
    """Both fixtures put credentials into the environment."""
    headers = []

    class Refusing(BaseHTTPRequestHandler):
        def refuse(self):
            headers.append((self.command, self.headers.get("authorization", "").removeprefix("Bearer").strip()))
            self.send_error(403)

        do_HEAD = refuse
        do_PUT = refuse

    with HTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        cloud.keys = {f"{OPTIONS}.endpoint_url": f"http://127.0.0.1:{server.server_port}", f"{OPTIONS}.anonymous": True}
        store = cloud.store()
        for request in (store.size, lambda path: store.put(path, b"")):
            with pytest.raises(dlio.DlioError, match="403"):
                request(f"{cloud.url}/x")
        server.shutdown()
    assert headers == [("HEAD", ""), ("PUT", "")]
