"""Endpoints, profiles and keys, as botocore reads them. Whatever leaves for another host ends at a mock."""

import json
import os
import subprocess
import sys
import threading
from contextlib import closing
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import dlio
from dlio.phases.locations import with_endpoints
from dlio.storage import open_backend
from tests import support
from tests.phases.checkpoint.support import keys_for, plain
from tests.s3 import KEY_ID, SECRET

SMALL = {"format": "npy", "num_files_train": 2, "num_samples_per_file": 3, "record_length_bytes": 500}
KEYS = f"aws_access_key_id = {KEY_ID}\naws_secret_access_key = {SECRET}\n"
ROLE = """<AssumeRoleResponse><AssumeRoleResult><Credentials><AccessKeyId>role-id</AccessKeyId>
<SecretAccessKey>role-secret</SecretAccessKey><SessionToken>role-token</SessionToken>
<Expiration>2999-01-01T00:00:00Z</Expiration></Credentials></AssumeRoleResult></AssumeRoleResponse>"""


class _Elsewhere(BaseHTTPRequestHandler):
    """Grants any role, and has nothing else."""

    def log_message(self, *_):
        pass

    def _answer(self):
        self.server.requests.append(f"{self.command} {self.path}")
        asked = self.rfile.read(int(self.headers.get("content-length", 0)))
        body = ROLE.encode() if b"Action=AssumeRole" in asked else b""
        self.send_response(200 if body else 404)
        self.send_header("content-length", len(body))
        self.end_headers()
        self.wfile.write(body)

    do_GET = _answer
    do_PUT = do_GET
    do_POST = do_GET
    do_HEAD = do_GET
    do_CONNECT = do_GET


@pytest.fixture(autouse=True)
def elsewhere(s3_server, monkeypatch):
    """The proxy for all other hosts, and the instance metadata service."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Elsewhere) as server:
        server.requests = []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        for name in ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY", "AWS_EC2_METADATA_SERVICE_ENDPOINT"):
            monkeypatch.setenv(name, server.url)
        monkeypatch.delenv("AWS_EC2_METADATA_DISABLED")
        monkeypatch.setenv("AWS_CONFIG_FILE", os.path.abspath("config"))
        yield server
        server.shutdown()


def access(**options):
    workload = dlio.load_workload(None, {f"storage.storage_options.{key}": value for key, value in options.items()})
    with closing(open_backend("s3://trials", workload.storage)) as store:
        store.client.connect()
        return store.client.access


def generate_and_run(bucket, **more):
    keys = {"dataset": SMALL | {"data_folder": bucket.url}, "workflow.generate_data": True, "train.epochs": 3}
    return dlio.run(dlio.load_workload(None, keys | more)).to_dict()


def test_a_profiles_services_section_names_the_server(bucket, elsewhere):
    services = f"[services mine]\ns3 =\n  endpoint_url = {bucket.endpoint}\n"
    Path("config").write_text(f"[default]\nservices = mine\ndefaults_mode = auto\n{KEYS}{services}")
    assert generate_and_run(bucket)["train"]["samples"] == 18
    assert not elsewhere.requests


@pytest.mark.parametrize(
    ("profile", "options", "url"),
    [
        ("endpoint_url = https://store.test", {}, "https://store.test/trials"),
        ("endpoint_url = https://store.test/s3/", {}, "https://store.test/s3/trials"),
        ("endpoint_url = https://store.test\ns3 =\n  addressing_style = virtual", {}, "https://trials.store.test"),
        ("s3 =\n  addressing_style = virtual", {"endpoint_url": "http://127.0.0.1:9"}, "http://127.0.0.1:9/trials"),
        ("", {"endpoint_url": "https://store.test", "s3_force_path_style": False}, "https://trials.store.test"),
        ("region = eu-north-1", {}, "https://trials.s3.eu-north-1.amazonaws.com"),
        ("region = eu-north-1", {"region": "cn-north-1"}, "https://trials.s3.cn-north-1.amazonaws.com.cn"),
        ("region = us-west-2\ns3 =\n  addressing_style = path", {}, "https://s3.us-west-2.amazonaws.com/trials"),
    ],
)
def test_a_buckets_address_follows_the_profile_and_the_workload(elsewhere, profile, options, url):
    Path("config").write_text(f"[default]\n{KEYS}{profile}\n")
    found = access(**options)
    assert (found.url, found.server) == (url, url.replace("trials.", "").removesuffix("/trials"))
    assert not elsewhere.requests


@pytest.mark.parametrize("mode", ["legacy", "auto"])
def test_an_instance_is_asked_for_its_role_only_where_the_server_is_amazons(elsewhere, mode):
    Path("config").write_text(f"[default]\ndefaults_mode = {mode}\n")
    with pytest.raises(dlio.DlioError, match="there are no credentials"):
        access(endpoint_url="https://store.test")
    assert not elsewhere.requests
    with pytest.raises(dlio.DlioError, match="there are no credentials"):
        access()
    assert "GET /latest/meta-data/iam/security-credentials/" in elsewhere.requests


def helper(minutes):
    """Write a profile whose program gives keys that last so long, and counts its calls."""
    expiry = (datetime.now(UTC) + timedelta(minutes=minutes)).isoformat()
    keys = {"Version": 1, "AccessKeyId": KEY_ID, "SecretAccessKey": SECRET, "Expiration": expiry}
    Path("keys.json").write_text(json.dumps(keys))
    Path("config").write_text("[default]\ncredential_process = sh -c 'echo >> calls; cat keys.json'\n")


def test_a_credential_process_is_run_once_for_all_epochs(bucket):
    helper(minutes=600)
    result = generate_and_run(bucket, **{"storage.storage_options.endpoint_url": bucket.endpoint})
    assert (result["train"]["samples"], Path("calls").read_text()) == (18, "\n")


def test_keys_are_renewed_before_they_expire():
    helper(minutes=1)
    found = access(endpoint_url="https://store.test")
    Path("keys.json").write_text(Path("keys.json").read_text().replace(KEY_ID, "renewed"))
    assert found.keys().id == "renewed"
    Path("keys.json").unlink()
    with pytest.raises(dlio.DlioError, match=r"cannot renew the keys .* credential_process"):
        found.keys()


def test_a_role_is_assumed_at_the_profiles_token_service(elsewhere):
    role = "role_arn = arn:aws:iam::123456789012:role/reader\nsource_profile = base\nservices = mine\n"
    services = f"[services mine]\nsts =\n  endpoint_url = {elsewhere.url}\ns3 =\n  endpoint_url = https://store.test\n"
    Path("config").write_text(f"[default]\n{role}[profile base]\n{KEYS}{services}")
    assert [access().keys().token for _ in range(2)] == ["role-token"] * 2
    assert elsewhere.requests == ["POST /"]


@pytest.mark.parametrize(
    ("profile", "words"),
    [
        (f"endpoint_url = http://me:{SECRET.replace('/', '')}@127.0.0.1:9", "no user, password"),
        (f"endpoint_url = {SECRET}", "should look like http"),
        ("services = absent", "absent"),
        (f"credential_process = sh -c 'echo {SECRET} >&2; exit 1'", "custom-process"),
        (f"credential_process = {sys.executable} -c 'print(\"{SECRET}\")'", "JSONDecodeError"),
        (f"aws_access_key_id = {KEY_ID}", "aws_secret_access_key"),
        (f"{KEYS}ca_bundle = absent.pem", "absent.pem gives no certificates"),
        (f"{KEYS}region = not one", "not one"),
        (f"{KEYS}s3 =\n  addressing_style = sideways", "sideways"),
        (SECRET, "Unable to parse config file"),
    ],
    ids=range(10),
)
def test_a_bad_profile_gets_one_message_without_its_secret(elsewhere, profile, words):
    Path("config").write_text(f"[default]\n{profile}\n")
    with pytest.raises(dlio.DlioError, match=words) as caught:
        access()
    assert "secret0123" not in str(caught.value)
    assert not elsewhere.requests


def test_only_the_stores_that_a_workload_uses_are_named():
    Path("config").write_text("[default]\nendpoint_url = https://store.test\n")
    places = {"dataset.data_folder": "s3://a/d", "checkpoint.checkpoint_folder": "s3://a/c"}
    other = {"storage.checkpoint_options.endpoint_url": "https://other.test", "workflow.checkpoint": True}
    for keys, expected in [
        ({}, (None, None)),
        (places, ("https://store.test", None)),
        (places | keys_for(1, model=plain(10)), (None, "https://store.test")),
        (places | other, ("https://store.test", "https://other.test")),
    ]:
        storage = with_endpoints(dlio.load_workload(None, keys)).storage
        assert (storage.storage_options.endpoint_url, storage.checkpoint_options.endpoint_url) == expected


def test_results_name_the_server_that_the_environment_chose(bucket, proxy, monkeypatch):
    Path("config").write_text(f"[default]\n{KEYS}")
    for folder, endpoint in (("a", bucket.endpoint), ("b", proxy.endpoint)):
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        generate_and_run(bucket, **{"output.folder": folder})
    differences = json.dumps(support.answer("compare", "a", "b")["differences"])
    assert bucket.endpoint in differences
    assert proxy.endpoint in differences


def test_botocore_is_imported_only_for_a_bucket():
    program = "import sys, dlio; dlio.run(dlio.load_workload(None, {'workflow.generate_data': True}))\n"
    program += "sys.exit('botocore' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
