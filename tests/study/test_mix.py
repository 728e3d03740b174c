"""`dlio mix`, whose tenants are real processes."""

import json
import signal
import subprocess
import time
from pathlib import Path

import pandas
import psutil
import pytest

from tests.support import BIN, answer, command, error_of, generate, this_process

_WORKLOADS = {
    "read": "dataset: {data_folder: data}\ntrain: {computation_time: 0.005}\n",
    "save": (
        "workflow: {train: false, checkpoint: true}\nmodel: {model_size_bytes: 1MiB}\n"
        "checkpoint: {num_checkpoints_write: 1}\nstorage: {write_bandwidth_limit: 2MiB}\n"
    ),
    "load": (
        "workflow: {model_load: true}\n"
        "model: {num_layers: 1, transformer: {hidden_size: 256, vocab_size: 100, ffn_hidden_size: 256}}\n"
    ),
}


@pytest.fixture(autouse=True)
def _workloads():
    generate(samples=50)
    for name, text in _WORKLOADS.items():
        Path(f"{name}.yaml").write_text(text)


def _processes_here():
    everyone = psutil.process_iter(["cwd", "status"])
    here = [one for one in everyone if one.info["cwd"] == str(Path.cwd()) and one != psutil.Process()]
    return [one for one in here if one.info["status"] != psutil.STATUS_ZOMBIE]


def test_tenants_run_alone_and_together_and_a_report_reads_that():
    keys = ("output.live=live.csv", "read:output.labels.team=vision", "2:checkpoint.fsync=false")
    mix = answer("mix", "read.yaml", "save.yaml", "--duration", "0.2", *keys, via=this_process)
    assert mix == json.loads(Path("output/mix.json").read_text())
    assert (mix["schema"], mix["status"]) == (1, "ok")
    read, save = mix["tenants"]
    for tenant, rate, p99 in (
        (read, lambda result: result["train"]["samples_per_second"], lambda result: result["io"]["read_seconds"]),
        (
            save,
            lambda result: result["checkpoint"]["write_bytes_per_second"],
            lambda result: result["checkpoint"]["write_request_seconds"],
        ),
    ):
        alone = tenant["alone"]
        together = tenant["together"]
        assert tenant["slowdown_percent"] == pytest.approx(100 * (1 - rate(together) / rate(alone)))
        assert tenant["p99_slowdown_percent"] == pytest.approx(100 * (p99(together)["p99"] / p99(alone)["p99"] - 1))
    # A checkpoint takes 0.5 s, and the reader stays for all of it.
    assert save["overlap_percent"] == pytest.approx(100)
    assert read["together"]["train"]["epochs"][-1]["end_seconds"] > 0.4
    assert save["together"]["checkpoint"]["durable"] is False
    assert pandas.read_csv("output/live-read-together.csv")["samples"].sum() == read["together"]["train"]["samples"]

    runs = answer("report", "output", via=this_process)["runs"]
    stages = [(run["mix.tenant"], run["mix.stage"]) for run in runs]
    assert stages == [(name, stage) for name in ("read", "save") for stage in ("alone", "together")]
    assert [run.get("mix.slowdown_percent") for run in runs[::3]] == [None, save["slowdown_percent"]]
    assert [run.get("output.labels.team") for run in runs[1:3]] == ["vision", None]
    command("report", "output/mix.json", "--html", "page.html", via=this_process)
    assert "save" in command("compare", "output/mix.json", "output/mix.json", via=this_process).stdout
    Path("later.json").write_text(json.dumps(mix | {"schema": 2}))
    assert "Upgrade dlio" in error_of("report", "later.json", status=2, via=this_process)


@pytest.mark.slow
def test_every_kind_of_workload_mixes_on_several_ranks():
    words = ("read.yaml", "save.yaml", "load.yaml", "kv_demo", "--duration", "1.5", "--ranks", "2")
    for tenant in answer("mix", *words, timeout=280)["tenants"]:
        assert tenant["alone"]["ranks"] == tenant["together"]["ranks"] == 2
        assert tenant["slowdown_percent"] is not None
        assert tenant["p99_slowdown_percent"] is not None


def test_a_tenant_that_fails_is_named_and_the_runs_so_far_are_kept():
    keys = ("2:train.between_epochs=exit 3", "2:train.computation_time=0")
    error = error_of("mix", "read.yaml", "read.yaml", "--duration=0.2", *keys, status=1, via=this_process)
    assert error.startswith("read-2: train.between_epochs ended with status 3")
    mix = json.loads(Path("output/mix.json").read_text())
    assert [mix["status"], *(tenant["alone"]["status"] for tenant in mix["tenants"])] == ["failed", "ok", "failed"]
    assert "have the same dataset.data_folder" in mix["warnings"][0]
    assert not _processes_here()


def test_a_later_tenant_s_mistake_is_found_before_the_first_runs():
    words = ("save.yaml", "read.yaml", "--duration=1h", "2:dataset.data_folder=absent")
    assert error_of("mix", *words, status=2, via=this_process).startswith("read: the data folder absent")
    assert not Path("checkpoints").exists()


@pytest.mark.slow
@pytest.mark.parametrize("ranks", ["1", "2"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_tenant_outlives_the_mix(number, ranks):
    line = [BIN / "dlio", "mix", "read.yaml", "save.yaml", "--duration=100", "--ranks", ranks, "output.live=live.csv"]
    live = Path("output/live-read-alone.csv")
    with subprocess.Popen(line, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not (live.exists() and live.read_text().count("\n") > 1):
            time.sleep(0.05)
        process.send_signal(number)
    if number == signal.SIGINT:
        assert process.returncode == 130
        assert json.loads(Path("output/mix.json").read_text())["tenants"][0]["alone"]["status"] == "interrupted"
    assert not psutil.wait_procs(_processes_here(), timeout=20)[1]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["read.yaml"], "takes 2 to 64 workloads"),
        (["read.yaml", "absent.yaml"], "absent: "),
        (["save.yaml", "save.yaml"], "save-2:checkpoint.checkpoint_folder=FOLDER"),
        (["read.yaml", "save.yaml", "monitor.prometheus_port=9400"], "have the same port"),
        (["read.yaml", "save.yaml", "3:train.seed=1"], "no workload is named 3"),
        (["read.yaml", "save.yaml", "--ranks", "1,2,3"], "3 numbers for 2 workloads"),
        (["read.yaml", "save.yaml", "--duration", "0"], "--duration"),
        (["read.yaml", "save.yaml", "reader.batch_sise=2"], "The nearest is reader.batch_size"),
        (["read.yaml", "load.yaml", "load:workflow.train=true"], "would take turns"),
        (["read.yaml", "save.yaml", "1:workflow.train=false"], "nothing could slow it"),
    ],
)
def test_a_mix_that_cannot_work_is_refused_before_any_run(words, message):
    assert message in error_of("mix", *words, status=2, via=this_process)
    assert not Path("output").exists()
