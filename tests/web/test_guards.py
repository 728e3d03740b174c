import os
import socket
from pathlib import Path

import pytest
from werkzeug.test import Client

from dlio.web.server import create_app
from tests.report.support import changed, write
from tests.support import error_of, this_process
from tests.web.support import QUICK, TOKEN

SECRET = "Sesame-0pen-4711"


def status(api, path, **headers):
    return api.client.get(path, headers=headers).status_code


def test_no_address_answers_without_the_token(api):
    rules = create_app(Path.cwd(), TOKEN)._app.url_map.iter_rules()
    calls = [(rule.rule, method) for rule in rules for method in rule.methods]
    assert len(calls) > 40
    for prefix in ("", f"/{TOKEN[:-1]}", f"/{TOKEN}0", "/report", "/é"):
        assert {api.client.open(prefix + path, method=method).status_code for path, method in calls} == {401}
    assert status(api, f"/{TOKEN}/api/about") == 200
    assert status(api, f"/{TOKEN}") == 307


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        ({"Host": "localhost:9999", "Origin": "http://localhost:9999"}, 200),  # the near end of a tunnel
        ({"Host": "[::1]:80"}, 200),
        ({"Host": "other.example:8350"}, 403),
        ({"Host": "localhost.other.example"}, 403),
        ({"Host": "localhost:8350", "Origin": "http://localhost:8351"}, 403),
        ({"Origin": "http://other.example"}, 403),
        ({"Origin": "null"}, 403),  # as from a report
    ],
)
def test_host_and_origin_are_checked(api, headers, expected):
    assert status(api, f"/{TOKEN}/api/files", **headers) == expected


def test_a_report_has_an_address_that_opens_nothing_else(api, result):
    write("one/result.json", result)
    address = api.call("reports", paths=["one"])["address"]
    page = api.client.get(address)
    assert page.headers["Content-Security-Policy"].startswith("sandbox ")
    assert "allow-same-origin" not in page.headers["Content-Security-Policy"]
    assert "Set-Cookie" not in page.headers
    assert TOKEN not in address + page.text
    assert status(api, f"{address}/api/files") == status(api, f"{address[7:]}/api/files") == 401
    assert Client(create_app(Path.cwd(), TOKEN)).get(address).status_code == 401


def test_nothing_outside_the_folder_is_read_or_written(api, result):
    outside = write(Path("../outside/private.yaml"), "train: {seed: 4711}\n").resolve()
    write("../outside/run/result.json", result)
    Path("link.yaml").symlink_to(outside)
    Path("door").symlink_to(outside.parent)
    Path("dangling.yaml").symlink_to("../outside/new.yaml")
    Path("holder").mkdir()
    Path("holder/run").symlink_to(outside.with_name("run"))
    before = sorted(outside.parent.rglob("*"))
    draft = api.draft("demo", "preset")
    for name in ("../outside/private.yaml", str(outside), "link.yaml", "door/private.yaml", "dangling.yaml"):
        assert "lies outside" in api.refusal("drafts", source="file", name=name)
        assert "lies outside" in api.refusal(f"{draft}/save", name=name, replace=True)
        assert "lies outside" in api.refusal("mixes", sources=["demo", name], ranks=["1", "1"], duration="1")
    for name in ("../outside/run", "door/run/result.json", "holder"):
        assert "lies outside" in api.refusal("reports", paths=[name])
        reason = "holds no workload" if name == "holder" else "lies outside"
        assert reason in api.refusal("labels", paths=[name], labels={"a": "b"})
    write("middle.yaml", "defaults: [link]\n")
    for text in (
        "defaults: [../outside/private]",
        "defaults: [middle]",
        "workload: link.yaml",
        "variables: {workload: [door/private.yaml]}",
    ):
        draft = api.written("mine.yaml", text)
        api.call(draft)
        assert "lies outside" in api.call(f"{draft}/preview")["error"]
        assert "lies outside" in api.refusal(f"{draft}/run", now=True)
    assert [file["name"] for file in api.call("files")["files"]] == ["middle.yaml", "mine.yaml"]
    assert api.call("results")["results"] == api.call("jobs")["jobs"] == []
    assert "4711" not in api.heard.replace(str(Path.cwd()), "")
    assert sorted(outside.parent.rglob("*")) == before


def test_no_file_is_replaced_unasked(api):
    theirs = write(Path("theirs.yaml"), QUICK)
    draft = api.written("mine.yaml", QUICK)
    api.set(draft, {"train.epochs": "2"})
    assert api.call(f"{draft}/save", name="theirs.yaml")["is_conflict"]
    write("mine.yaml", f"{QUICK}# from another editor\n")
    assert "changed since" in api.refusal(f"{draft}/save", name="mine.yaml")
    for name in ("run.sh", ".hidden/a.yaml", "demo.yaml", "a\0.yaml", ""):
        assert api.refusal(f"{draft}/save", name=name, replace=True)
    assert theirs.read_text() == QUICK
    assert "another editor" in Path("mine.yaml").read_text()
    assert api.call(f"{draft}/save", name="theirs.yaml", replace=True)["is_saved"]
    assert "epochs: 2" in theirs.read_text()


@pytest.mark.parametrize(
    ("name", "text", "edit"),
    [
        ("w.yaml", f"storage:\n  storage_options:\n    secret_access_key: {SECRET}  # ours\n", "train.epochs"),
        (
            "w.yaml",
            f"storage.storage_options.session_token: >-\n  {SECRET}\n# was password: {SECRET}x\n",
            "train.epochs",
        ),
        ("w.yaml", f"train:\n  between_epochs: curl -s https://ann:{SECRET}@nas.example/drop\n", "train.epochs"),
        ("s.yaml", f"parameters:\n  runtime:\n    env: {{MY_KEY: '{SECRET}'}}\nworkload: demo\n", "repeats"),
        ("s.yaml", f"experiments:\n- launch.prefix: [tool, --token, {SECRET}]\nworkload: demo\n", "repeats"),
        ("s.json", f'{{"variables": {{"runtime.env.HF_TOKEN": ["{SECRET}", "other-{SECRET}"]}}}}', "repeats"),
        ("c.xml", f"<Computers><Computer><IP>a</IP><Password>{SECRET}</Password></Computer></Computers>", "Login"),
        (
            "c.xml",
            "<Computers><Computer><IP>a</IP><Password><![CDATA[sesame]]></Password></Computer></Computers>",
            "OS",
        ),
    ],
)
def test_a_secret_never_reaches_the_page_and_is_saved_again(api, name, text, edit):
    draft = api.written(name, text)
    api.call(draft)
    view = api.set(draft, {edit: "7"})
    fields = view["form"]["entries"][0] if "entries" in view["form"] else view["form"]["values"]
    api.set(draft, {key: value for key, value in fields.items() if key != "experiments"})
    assert not api.call(draft, action="text", text=f"{view['text']}\n")["refusal"]
    api.call(f"{draft}/save", name=f"copy-{name}")
    assert "sesame" not in api.heard.lower()
    saved = Path(f"copy-{name}")
    assert saved.read_text().lower().count("sesame") == text.lower().count("sesame")
    assert "***" not in saved.read_text()
    assert saved.stat().st_mode & 0o077 == Path(f".dlio-{draft}.json").stat().st_mode & 0o077 == 0


def test_secrets_stay_out_of_broken_files_plans_results_and_logs(api, result, monkeypatch):
    monkeypatch.setenv("TRIAL_TOKEN", f"{SECRET}-of-the-environment")
    assert api.call(api.written("broken.yaml", "storage: [\n  secret_access_key: sesame\n"))["error"]
    write("base.yaml", f"storage.storage_options: {{access_key_id: someone, secret_access_key: {SECRET}}}\n")
    text = f"{QUICK}defaults: [base]\ntrain.epochs: 2\ntrain.between_epochs: echo $TRIAL_TOKEN; false"
    draft = api.written("w.yaml", text)
    api.call(draft)
    assert api.call(f"{draft}/preview")["rows"]
    assert "***" in api.wait(api.run(draft))["log"]
    write("old/result.json", changed(result, {"error": f"cannot reach http://ann:{SECRET}@store", "status": "failed"}))
    assert len(api.call("results")["results"]) == 2
    assert "sesame" not in api.heard.lower()


def test_a_plan_contacts_only_a_store_that_the_user_has_agreed_to(api):
    with socket.create_server(("127.0.0.1", 0)) as store:
        store.setblocking(False)
        server = f"http://127.0.0.1:{store.getsockname()[1]}"
        options = f"{{endpoint_url: '{server}', anonymous: true, s3_max_attempts: 1}}"
        draft = api.written("w.yaml", f"dataset.data_folder: s3://bucket/a\nstorage.storage_options: {options}\n")
        assert f"s3://bucket/a, {server}" in api.call(f"{draft}/preview")["held"]
        with pytest.raises(BlockingIOError):
            store.accept()
        store.shutdown(socket.SHUT_RDWR)  # It keeps its port, and refuses.
        assert "error" in api.call(f"{draft}/preview", now=True)
        api.set(draft, {"dataset.data_folder": "s3://other/a"})
        assert "s3://other/a" in api.call(f"{draft}/preview")["held"]


def test_the_command_names_what_keeps_it_from_serving():
    assert "is no folder" in error_of("serve", "absent", status=2, via=this_process)
    assert "0 to 65535" in error_of("serve", "--port=70000", status=2, via=this_process)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "--port 0" in error_of("serve", f"--port={taken.getsockname()[1]}", status=1, via=this_process)
    assert not os.listdir()
