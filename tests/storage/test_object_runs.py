"""Whole runs against a bucket: faults, where the keys come from, and where they must never go."""

import gc
import gzip
import json
import shutil
import traceback
from pathlib import Path
from urllib.parse import quote

import pytest

import dlio
from dlio import cli
from dlio.storage.objects.files import ScannedObject
from tests import support
from tests.s3 import KEY_ID, SECRET, Bucket, certify, client_of, serving

SMALL = {"format": "npy", "num_files_train": 2, "num_samples_per_file": 3, "record_length_bytes": 500}
LAST_SAMPLE = r"GET .*img_1_of_2\.npy bytes=\d{4}"


@pytest.fixture
def dataset(bucket):
    dlio.generate(support.workload("local", dataset=SMALL))
    bucket.copy("local", "data/")
    return f"{bucket.url}/data"


@pytest.fixture(params=["socket", "obstore"])
def client(request, monkeypatch):
    """obstore reads only through an HTTP proxy, which the one that makes faults is not."""
    if request.param == "obstore":
        monkeypatch.setattr("dlio.storage.s3.client.S3Client._reads_by_socket", lambda *_: False)


@pytest.mark.parametrize("fault", [503, "cut", "reset"])
@pytest.mark.parametrize("size", [500, 1_500_000])  # the larger arrives in pieces
@pytest.mark.usefixtures("client")
def test_a_fault_is_retried_and_counted_and_then_names_the_object(on_s3, bucket, proxy, fault, size):
    dlio.generate(on_s3(dataset=SMALL | {"record_length_bytes": size}, direct=True))
    workload = on_s3(reader={"verify": "content"}, options={"s3_max_attempts": 3})
    last = rf"GET .*img_1_of_2\.npy bytes=\d+-{max(bucket.sizes('data/train/').values()) - 1}"
    proxy.fail(fault, last, times=2)
    result = dlio.run(workload).to_dict()
    assert (result["io"]["retries"], result["io"]["bytes_read"], result["train"]["samples"]) == (2, 6 * size, 6)
    assert "2 requests failed" in result["verdict"]["text"]
    proxy.fail(fault, last)
    with pytest.raises(dlio.DlioError, match=f"cannot read {bucket.url}/data/train/img_1_of_2.npy: .*attempt 3 of 3"):
        dlio.run(workload)
    assert proxy.faults == 2 + 3


@pytest.mark.parametrize("name", ["hdf5", "npz", "csv", "tfrecord", "indexed_binary", "parquet", "webdataset", "png"])
def test_a_fault_in_indexing_is_not_taken_for_an_empty_or_damaged_file(on_s3, bucket, proxy, name):
    dlio.generate(on_s3(dataset=SMALL | {"format": name}, direct=True))
    keys = {"format": name, "index_cache": False, "decode_images": name == "png"}
    workload = on_s3("data/train", dataset=keys, options={"s3_max_attempts": 2})
    proxy.fail("cut", "GET .*img_1_of_2.* bytes=")
    with pytest.raises(dlio.DlioError, match=f"^cannot read {bucket.url}/data/train/img_1_of_2.*attempt 2 of 2"):
        dlio.Loader(workload)
    if name == "hdf5":  # A traceback would keep h5py's handle until the exit, and HDF5 would crash then.
        noted = [failure for one in gc.get_objects() if type(one) is ScannedObject for failure in one.failures]
        assert not any(failure.__traceback__ or failure.__context__ for failure in noted)


@pytest.mark.usefixtures("client")
def test_a_server_that_stops_answering_ends_the_run(on_s3, dataset, proxy):
    proxy.fail("hang", LAST_SAMPLE)
    with pytest.raises(dlio.DlioError, match=r"(?s)(?=.*img_1_of_2.npy).*stall_timeout"):
        dlio.run(on_s3(storage={"stall_timeout": 0.5}))


@pytest.mark.skipif(not shutil.which("openssl"), reason="there is no openssl to make a certificate")
@pytest.mark.parametrize(("authority", "named_in"), [("FALSE", "variable"), ("TRUE", "profile")])
@pytest.mark.usefixtures("s3_server")
def test_tls_with_a_self_signed_certificate(tmp_path, monkeypatch, caplog, authority, named_in):
    """Objects are written whole and in parts, listed, read and removed."""
    certificate = certify(tmp_path, authority)
    Path("config").write_text(f"[default]\nca_bundle = {certificate}\n")
    variable = {"variable": "AWS_CA_BUNDLE", "profile": "AWS_CONFIG_FILE"}[named_in]
    monkeypatch.setenv(variable, str(certificate) if named_in == "variable" else "config")
    monkeypatch.delenv("REQUESTS_CA_BUNDLE", raising=False)
    caplog.set_level("INFO", "dlio")
    with serving(tmp_path, "https") as endpoint:
        secure = Bucket(endpoint, client_of(endpoint, str(certificate)))
        keys = {"dataset": SMALL | {"data_folder": f"{secure.url}/d", "keep_files": False}, "reader.verify": "content"}
        keys |= {"workflow.generate_data": True, "workflow.checkpoint": True, "model.model_size_bytes": 6 << 20}
        keys |= {"checkpoint.checkpoint_folder": f"{secure.url}/c", "checkpoint.num_checkpoints_read": 1}
        workload = dlio.load_workload(None, keys | secure.keys(part_bytes=5 << 20))
        result = dlio.run(workload).to_dict()
        assert (result["io"]["bytes_read"], result["checkpoint"]["bytes_read"]) == (3000, 6 << 20)
        assert (result["generate"]["retries"], result["io"]["retries"], secure.sizes("d/")) == (0, 0, {})
        assert caplog.text.count("obstore does not accept") == (authority == "TRUE")
        Path("config").unlink()
        monkeypatch.delenv("AWS_CA_BUNDLE", raising=False)
        with pytest.raises(dlio.DlioError, match=r"certificate is not trusted .*AWS_CA_BUNDLE"):
            dlio.run(workload)


@pytest.mark.usefixtures("client")
def test_a_refusal_is_not_retried(on_s3, dataset, proxy):
    proxy.fail(403, LAST_SAMPLE)
    with pytest.raises(dlio.DlioError, match=r"img_1_of_2.npy: .* Check the keys, which came from the workload"):
        dlio.run(on_s3())
    assert proxy.faults == 1


def test_an_object_cannot_be_mapped(on_s3):
    dlio.generate(on_s3(dataset=SMALL | {"format": "mmap_indexed_binary"}))
    for dont, warnings in ((False, 1), (True, 0)):
        result = dlio.run(on_s3(reader={"dont_use_mmap": dont, "verify": "content"})).to_dict()
        assert (result["train"]["samples"], str(result["warnings"]).count("cannot be mapped")) == (6, warnings)


@pytest.mark.parametrize("source", ["variables", "variables for S3", "profile", "workload"])
def test_the_endpoint_and_the_keys_come_from_the_usual_places(dataset, bucket, proxy, monkeypatch, source):
    """The right endpoint is the proxy. One that should be overruled is the server itself."""
    right = {"AWS_ACCESS_KEY_ID": KEY_ID, "AWS_SECRET_ACCESS_KEY": SECRET}
    Path("config").write_text(f"[profile trial]\nendpoint_url = {proxy.endpoint}\nregion = eu-north-1\n")
    Path("keys").write_text(f"[trial]\naws_access_key_id = {KEY_ID}\naws_secret_access_key = {SECRET}\n")
    variables = {
        "variables": right | {"AWS_ENDPOINT_URL": proxy.endpoint, "AWS_REGION": "eu-west-1"},
        "variables for S3": right | {"AWS_ENDPOINT_URL": bucket.endpoint, "AWS_ENDPOINT_URL_S3": proxy.endpoint},
        "profile": {"AWS_PROFILE": "trial", "AWS_CONFIG_FILE": "config", "AWS_SHARED_CREDENTIALS_FILE": "keys"},
        "workload": dict.fromkeys((*right, "AWS_SESSION_TOKEN"), "wrong") | {"AWS_ENDPOINT_URL_S3": bucket.endpoint},
    }[source]
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    keys = bucket.keys(proxy.endpoint) if source == "workload" else {}
    result = dlio.run(dlio.load_workload(None, {"dataset.data_folder": dataset} | keys)).to_dict()
    assert (result["train"]["samples"], len(proxy.seen(LAST_SAMPLE))) == (6, 1)


def without_secrets(text):
    for secret in (KEY_ID, SECRET, quote(SECRET, safe="")):
        assert secret not in text
    return text


def shown_and_written(*words, **options):
    done = support.command(*words, **options)
    files = support.tree("out").values()
    written = b"".join(gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data for data in files)
    return without_secrets(done.stdout + done.stderr + written.decode(errors="replace"))


def test_no_secret_is_shown_or_written(dataset, bucket, proxy):
    words = [f"dataset.data_folder={dataset}", *bucket.words(proxy.endpoint, s3_max_attempts=2)]
    words += [f"dataset.{key}={value}" for key, value in SMALL.items()]
    words += ["workflow.debug=true", "workflow.profiling=true", "output.folder=out", "profiling.logdir=out"]
    for line in (["plan"], ["plan", "--json"], ["run", "--json"]):
        assert proxy.endpoint in shown_and_written(*line, *words)
    Path("w.yaml").write_text("framework: pytorch")
    line = ["workload=w.yaml", *(f"++workload.{word}" for word in words)]
    assert "debug: " in shown_and_written(*line, program="dlio_benchmark")
    assert {"dlio.log", "summary.json", "result.json"} < set(support.tree("out"))
    proxy.fail(503, LAST_SAMPLE)  # whose answer repeats both keys
    assert "503 Injected" in shown_and_written(*line, program="dlio_benchmark", status=1)
    assert json.loads(Path("out/result.json").read_text())["status"] == "failed"
    workload = dlio.load_workload(None, bucket.keys())
    without_secrets(f"{workload!r} {workload} {workload.to_json()}")


@pytest.mark.parametrize(
    "text",
    [
        f"storage: {{storage_options: {{secret_acess_key: {SECRET}}}}}",
        f"storage: {{storage_options: {{secret_access_key: {SECRET}}}}}",
        f"storage: {{storage_options: {{secret_access_key: [{SECRET}], access_key_id: {KEY_ID}}}}}",
        f"storage: {{storage_options: {{secret_access_key: {SECRET}: x",
        f"storage: {{storage_options: [{SECRET}]}}",
        f"storage: {{storage_options: 'secret_access_key={SECRET}'}}",
        f"storage: [{{storage_options: {{secret_access_key: {SECRET}}}}}]",
        f"storage: {{storage_options: {{endpoint_url: 'http://{KEY_ID}:{SECRET}@127.0.0.1'}}}}",
        f"dataset: {{data_folder: 's3://{KEY_ID}:{SECRET}@bucket'}}",
        f"storage: {{storage_options: {{secret_access_key: !{SECRET} }}}}",
        f"storage: {{storage_options: {{secret_access_key: *{KEY_ID} }}}}",
    ],
    ids=range(11),
)
def test_a_mistake_in_a_workload_does_not_show_its_secret(text):
    Path("w.yaml").write_text(text)
    with pytest.raises(dlio.DlioError) as caught:
        dlio.load_workload("w.yaml")
    without_secrets("".join(traceback.format_exception(caught.value)))


@pytest.mark.parametrize(
    ("program", "words"),
    [
        ("dlio", "plan demo storage.storage_options.secret_access_key:{}"),
        ("dlio", "plan demo storage.storage_options.secret_key={}"),
        ("dlio", "plan demo --storage.storage_options.secret_access_key={}"),
        ("dlio", "plan demo --secret_access_key {}"),
        ("dlio_benchmark", "++storage.storage_options.secret_access_key={}"),
    ],
)
def test_a_mistake_on_the_command_line_does_not_show_its_secret(program, words):
    shown_and_written(*words.format(SECRET).split(), program=program, status=2)


def test_a_plans_command_keeps_the_server_and_unsets_the_keys_of_the_file(capfd, bucket):
    Path("w.yaml").write_text("storage: {storage_options: {access_key_id: old, secret_access_key: older}}")
    options = ", ".join(f"{name}: {value}" for name, value in bucket.options().items())
    words = ["w.yaml", "workflow.generate_data=true", f"dataset.data_folder={bucket.url}"]
    assert cli.main(["plan", *words, f"storage.storage_options={{{options}}}"]) == 0
    unset = bucket.words(access_key_id="null", secret_access_key="null")
    assert capfd.readouterr().out.splitlines()[-1].split() == ["dlio", "run", *words, *unset]


def test_dlios_own_file_for_s3_runs_when_scaled_down(samples_folder, bucket):
    keys = {"dataset.data_folder": bucket.url, "storage.storage_root": bucket.name, "dataset.num_files_train": 14}
    keys |= {"dataset.record_length_bytes": 10_000, "train.epochs": 2, "train.computation_time": 0}
    workload = dlio.load_workload(samples_folder / "dlio-workloads/unet3d_h100_s3.yaml", keys | bucket.keys())
    assert workload.storage.storage_options.endpoint_url == bucket.endpoint  # the file names another
    result = dlio.run(workload).to_dict()
    assert (result["train"]["samples"], result["train"]["sample_bytes"]) == (28, 28 * 2_097_152)
    assert len(bucket.sizes("train/")) == 14
