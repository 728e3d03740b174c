import json
import os
import shutil
import sys
import urllib.request
from datetime import UTC, datetime
from pathlib import Path

import psutil
import pytest
from PIL import Image

import dlio
from dlio.web.jobs import Job, JobState
from dlio.web.watching import live_since
from tests.report.support import write
from tests.study.launch.conftest import ssh  # noqa: F401
from tests.web.support import ENDLESS, QUICK, Api, served


def has_rows(news):
    return any(piece["rows"] for piece in news["live"])


def state(job):
    return json.loads(Path(".dlio-jobs", job, ".state.json").read_text())


def post(url, **body):
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        return json.load(response)


def test_jobs_take_turns_without_a_server_and_a_stopped_one_keeps_its_result(api):
    endless = api.written("endless.yaml", ENDLESS)
    api.call(endless, action="options", values={"launch.ranks": "2"})
    quick = api.written("quick.yaml", QUICK)
    with served(".") as url:
        first, cancelled, last = (post(f"{url}api/{draft}/run")["id"] for draft in (endless, quick, quick))
    api.set(quick, {"train.total_training_steps": "5"})  # too late for the job that waits
    again = Api()
    row = again.wait(first, has_rows)["live"][0]["rows"][0]
    assert row["samples_per_second"] > 0 < row["compute_percent"] <= 100
    assert "being measured" in again.call(f"{quick}/preview")["held"]
    assert again.call("drafts", source="dataset", name=".")["is_conflict"]
    again.call(f"jobs/{cancelled}/stop", now=True)
    assert again.wait(cancelled)["job"]["phase"] == "cancelled"
    assert again.news(last)["job"]["phase"] == "waiting"
    again.call(f"jobs/{first}/stop", now=True)
    assert again.wait(last)["result"]["status"] == "ok"
    assert again.news(first)["job"]["phase"] == "stopped"
    assert state(last)["started"] >= state(first)["ended"]
    partial, whole = (json.loads(Path("output", job, "result.json").read_text()) for job in (first, last))
    assert (partial["status"], partial["ranks"]) == ("interrupted", 2)
    assert partial["train"]["samples"] > 0
    page = again.client.get(again.call("reports", paths=[f"output/{first}"])["address"])
    assert "This run was stopped early" in page.text
    assert whole["train"]["steps"] == 3


@pytest.mark.slow
def test_a_job_whose_process_is_killed_ends_its_run_and_frees_the_queue(api):
    first = api.run(api.written("endless.yaml", ENDLESS))
    second = api.run(api.written("wrong.yaml", "dataset: {data_folder: absent}\noutput: {folder: mine}\n"))
    api.wait(first, has_rows)
    psutil.Process(state(first)["pid"]).kill()
    failed = api.wait(second)
    assert failed["job"]["phase"] == "failed"
    assert failed["job"]["output"] == f"mine/{second}"
    assert "absent" in failed["log"]
    assert api.news(first)["job"]["phase"] == "lost"
    assert api.news(first)["result"]["status"] == "interrupted"


def test_the_queue_waits_for_the_run_of_a_supervisor_that_is_killed(api):
    first = api.run(api.written("endless.yaml", ENDLESS))
    second = api.run(api.written("quick.yaml", QUICK))
    api.wait(first, has_rows)
    (supervisor,) = psutil.Process(state(first)["pid"]).children()
    supervisor.kill()
    assert api.wait(second)["result"]["status"] == "ok"
    assert api.news(first)["result"]["status"] == "interrupted"
    assert Path("output", first, "result.json").stat().st_mtime < state(second)["started"]


def test_a_look_brings_only_what_is_new(api):
    Path("output/0001-quick").mkdir(parents=True)  # of a job that has been removed
    job = api.run(api.written("quick.yaml", QUICK))
    assert job == "0002-quick"
    news = api.wait(job)
    offsets = {piece["file"]: piece["offset"] for piece in news["live"]}
    assert offsets
    assert news["log"]
    later = api.call(f"jobs/{job}/news", log=news["log_offset"], live=offsets)
    assert (later["log"], later["live"]) == ("", [])


def test_a_late_look_at_a_long_run_shows_its_one_stall():
    rates = [0 if second == 1234 else 50 for second in range(1, 5000)]
    lines = [f"{datetime.fromtimestamp(at, UTC).isoformat()},1,{at},{rate}\n" for at, rate in enumerate(rates, 1)]
    write("live.csv", "time,seconds,elapsed_seconds,samples_per_second\n" + "".join(lines))
    job = Job(kind="run", title="", output=".", live="live.csv")
    (piece,) = live_since(Path.cwd().resolve(), job, JobState(started=1), {})
    assert len(piece["rows"]) < 1500
    assert [row["seconds"] for row in piece["rows"] if not row["samples_per_second"]] == [1233]


def test_a_folder_that_is_itself_the_dataset_stays_one(api):
    for number in range(3):
        Image.new("RGB", (9, 9)).save(f"{number}.jpg")
    draft = api.draft(".", "dataset")
    api.call(f"{draft}/save", name="mine.yaml")
    assert api.wait(api.run(draft))["job"]["phase"] == "done"
    assert dlio.run(dlio.load_workload("mine.yaml")).to_dict()["dataset"]["files"] == 3


def test_what_cannot_run_leaves_no_job(api):
    draft = api.written("w.yaml", "reader: {batch_size: 0}\n")
    assert "reader.batch_size" in api.refusal(f"{draft}/run", now=True)
    api.call(draft, action="options", values={"launch.ranks": "0"})
    assert "launch.ranks" in api.refusal(f"{draft}/run", now=True)
    assert "KEY=VALUE" in api.refusal("mixes", sources=["demo"] * 2, ranks=["1"] * 2, duration="1", keys="--help")
    assert "no file" in api.refusal("mixes", sources=["demo", "absent.yaml"], ranks=["1"] * 2, duration="1")
    assert not list(Path(".dlio-jobs").glob("[!.]*"))


def test_the_terminal_resumes_a_sweep_that_the_page_ran(api):
    Path("quick.yaml").write_text(QUICK)
    draft = api.written("s.yaml", "workload: quick.yaml\nvariables: {reader.batch_size: [2]}\n")
    news = api.wait(api.run(draft))
    assert has_rows(news)
    assert news["result"]["outcome"] == "1 run"
    assert api.call(draft)["command"] == "dlio sweep s.yaml --output=sweeps/s"
    Path("sweeps/my-sweep").mkdir()
    assert api.call(api.draft("sweep", "nothing"))["name"] == "my-sweep-2.yaml"
    assert dlio.sweep("s.yaml", output="sweeps/s")["counts"]["existing"] == 1


@pytest.mark.slow
def test_dli_computers_run_a_sweep_and_their_own_files(api, ssh, tmp_path, monkeypatch):  # noqa: F811
    client = write(
        tmp_path / "bin" / "ssh", f'#!/bin/sh\nexec {shutil.which("ssh")} {ssh.client.partition(" ")[2]} "$@"\n'
    )
    client.chmod(0o755)
    monkeypatch.setenv("PATH", f"{client.parent}:{os.environ['PATH']}")
    sweep = api.written("s.yaml", "parameters: {reader.data_loader: synthetic}\n")
    computers = api.draft("remote", "nothing")
    api.set(computers, {"IP": "one", "Benchmark/Config": "s.yaml"})
    api.call(f"{computers}/save", name="lab.xml")
    for draft in (sweep, computers):
        api.call(draft, action="options", values={"hosts": "lab.xml", "host-python": sys.executable})
        news = api.wait(api.run(draft))
        assert news["job"]["phase"] == "done", news["log"]
        assert news["result"]["outcome"] == "1 run"


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["capacity", "sweep", "mix"])
def test_whatever_is_stopped_keeps_what_it_has(api, kind):
    draft = api.written("w.yaml", "defaults: [demo]\ndataset.num_files_train: 2\ntrain.epochs: 1000\n")
    api.call(draft, action="options", values={"action": "capacity"})
    if kind == "mix":
        job = api.call("mixes", sources=["w.yaml", "kv_demo"], ranks=["1", "1"], duration="100")["id"]
    else:
        job = api.run(api.written("s.yaml", "workload: w.yaml\n") if kind == "sweep" else draft)
    api.wait(job, has_rows)
    api.call(f"jobs/{job}/stop", now=True)
    news = api.wait(job)
    assert news["job"]["phase"] == "stopped"
    assert api.call("reports", paths=[news["result"]["path"]]).keys() == {"address"}


@pytest.mark.slow
def test_a_capacity_search_is_watched_and_answered(api):
    text = "defaults: [demo]\ndataset: {num_files_train: 2, record_length_bytes: 4KiB}\nstorage.bandwidth_limit: 30MB\n"
    draft = api.written("w.yaml", text)
    assert api.call(draft, action="options", values={"action": "capacity"})["command"] == "dlio capacity w.yaml"
    news = api.wait(api.run(draft))
    assert len(news["live"]) > 1
    assert "accelerator" in news["result"]["outcome"]
    assert api.call("reports", paths=[news["result"]["path"]])["address"]
