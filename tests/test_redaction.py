import json
import os
import stat
from pathlib import Path

import pytest

import dlio
from dlio import redaction
from dlio.redaction import is_secret_name, redact, redact_text, remember
from tests.support import answer, command, tree

SECRET = "Zq8/not+real-41c7"


@pytest.fixture(autouse=True)
def _nothing_known(monkeypatch):
    monkeypatch.setattr(redaction, "_known", {})


@pytest.mark.parametrize(
    "name",
    [
        "AWS_SECRET_ACCESS_KEY",
        "AWS_ACCESS_KEY_ID",
        "AWS_SESSION_TOKEN",
        "HF_TOKEN",
        "HF_TOKEN2",
        "API_TOKENS",
        "HF_TOKENS",
        "TOKENS",
        "MINIO_KEY_B64",
        "SLACK_WEBHOOK_URI",
        "WANDB_API_KEY",
        "PGPASSWORD",
        "MYSQL_PWD",
        "SSHPASS",
        "AZURE_STORAGE_KEY",
        "GITHUB_PAT",
        "NPM_AUTH",
        "clientSecret",
        "apiKey",
        "--api-key",
        "runtime.env.my_key",
        "db_pass",
    ],
)
def test_the_usual_names_of_secrets(name):
    assert redact({"outer": {name: "value"}}) == {"outer": {name: "***"}}


@pytest.mark.parametrize(
    "name",
    [
        "dataset.key",
        "row_keys",
        "PWD",
        "OLDPWD",
        "TOKENIZERS_PARALLELISM",
        "MAX_TOKENS",
        "SSH_AUTH_SOCK",
        "AWS_WEB_IDENTITY_TOKEN_FILE",
        "I_MPI_PIN_DOMAIN",
        "NCCL_IB_PKEY",
        "CACHE_BYPASS",
        "forward_pass",
    ],
)
def test_settings_that_only_sound_like_secrets(name):
    assert not is_secret_name(name)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("via http://ann:a/b@c@proxy:3128/x", "via http://***@proxy:3128/x"),
        ("https://t0ken@git.example/a", "https://***@git.example/a"),
        ("http_proxy=ann:hush@proxy:3128", "http_proxy=ann:***@proxy:3128"),
        ("https://a.example/b?sv=1&sig=hush&se=2", "https://a.example/b?sv=1&sig=***&se=2"),
        ("AccountName=a;AccountKey=hush==;Suffix=b", "AccountName=a;AccountKey=***;Suffix=b"),
        (
            "tool --env=API_KEY=hush --token hush -genv MY_TOKEN hush x",
            "tool --env=API_KEY=*** --token *** -genv MY_TOKEN *** x",
        ),
        ('{"password": "two words", "user": "ann"}', '{"password": "***", "user": "ann"}'),
        ("Authorization: Bearer abcdefgh123", "Authorization: Bearer ***"),
    ],
)
def test_text_that_shows_where_its_secret_is(text, shown):
    assert redact_text(text) == shown
    assert redact_text(shown) == shown


@pytest.mark.parametrize(
    "text",
    [
        "docker://ubuntu:24.04@sha256:0123",
        "10.0.0.1@tcp:10.0.0.2@tcp:/lustre",
        "http://host:9000/a@b and ann@host:22",
        "set dataset.key=records, or any KEY=VALUE",
        "ftp://USER:PASSWORD@HOST:PORT/FILE",
        "storage.storage_options.session_token=null",
        "bad value for storage.storage_options.session_token: it should be text.",
    ],
)
def test_other_text_is_left_alone(text):
    assert redact_text(text) == text


def test_a_known_secret_is_masked_in_any_spelling(monkeypatch):
    monkeypatch.setenv("SOME_TOKEN", SECRET)
    remember({"PRIVATE_KEY": 'first "line" 1\nsecond line 2'})
    assert redact_text(f"a{SECRET}b Zq8%2Fnot%2Breal-41c7") == "a***b ***"
    assert redact(["second line 2", json.dumps('first "line" 1')]) == ["***", '"***"']


def test_a_password_that_is_an_ordinary_word_spoils_no_result(monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "minio")
    assert redact({"endpoint": "http://minio:9000"}) == {"endpoint": "http://minio:9000"}
    assert redact_text("signed in as minio in the dominion", foreign=True) == "signed in as *** in the dominion"


def test_a_run_writes_and_prints_no_secret_of_its_environment(monkeypatch):
    monkeypatch.setenv("MOUNT_TOKEN", SECRET)
    words = ["run", "dataset.data_folder=data/${oc.env:MOUNT_TOKEN}", "output.log_file=a.log"]
    assert "data/***" in command(*words, status=2).stderr
    done = command(*words, "workflow.generate_data=true", "workflow.profiling=true", "--json")
    result = json.loads(done.stdout)
    assert result["workload"]["dataset"]["data_folder"] == "data/***"
    assert "data/***/train" in str(json.loads(Path(result["profile"]["trace"]).read_text()))
    assert SECRET not in done.stderr
    assert not [name for name, data in tree().items() if SECRET.encode() in data]


def is_private(path):
    return stat.S_IMODE(os.stat(path).st_mode) == 0o600


def test_a_file_that_must_hold_a_secret_is_private():
    keys = ["storage.storage_options.access_key_id=ann", f"storage.storage_options.secret_access_key={SECRET}"]
    earlier = os.umask(0o022)
    try:
        assert "only you may read it" in command("init", "keys.yaml", "--yes", *keys).stderr
        command("init", "sweep.yaml", "--yes", "--vary", f"runtime.env.HF_TOKEN={SECRET},other")
        Path("plain.yaml").write_text("workload: keys.yaml")
        box = answer("box", "--config", "plain.yaml")
    finally:
        os.umask(earlier)
    holders = sorted(name for name, data in tree().items() if SECRET.encode() in data)
    assert holders == ["box/config/workloads/keys.yaml", "keys.yaml", "sweep.yaml"]
    assert all(map(is_private, holders))
    assert not is_private("box/config/config.yaml")
    assert any("holds a secret" in text for text in box["warnings"])
    assert dlio.load_workload("keys.yaml").storage.storage_options.secret_access_key.text == SECRET


def test_a_secret_that_is_typed_without_its_equals_sign_is_not_repeated():
    assert SECRET not in command("run", "storage.storage_options.secret_access_key", SECRET, status=2).stderr
