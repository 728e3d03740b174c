import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import dlio
from dlio.compat.dlbs.log_lines import parameters_in
from dlio.compat.sweeps import SWEEP_TRANSLATORS
from dlio.study.sweep import process
from dlio.study.sweep.config import load_sweep
from dlio.study.sweep.planning import plan
from tests.support import BIN, tree

QUICK = {"reader.data_loader": "synthetic", "train.total_training_steps": 3}
SLOW = QUICK | {"train.computation_time": 100}
DATA = {"workflow.generate_data": True, "dataset": {"num_files_train": 4, "record_length_bytes": 1000}}


def counts(document):
    return {name: number for name, number in document["counts"].items() if number and name != "planned"}


def results(document):
    return [json.loads(Path("sweep/runs", run["id"], "result.json").read_text()) for run in document["runs"]]


def started(sections, when):
    """Start a sweep, and return it and its descendants once `when(those)` holds."""
    Path("sweep.json").write_text(json.dumps(sections))
    sweep = psutil.Popen([BIN / "dlio", "sweep", "sweep.json", "--json"], stdout=subprocess.PIPE)
    while not when(descendants := sweep.children(recursive=True)):
        assert sweep.poll() is None
        time.sleep(0.02)
    return sweep, descendants


def assert_ended(descendants):
    deadline = time.monotonic() + 30
    for one in descendants:
        while one.is_running() and one.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline, one.cmdline()
            time.sleep(0.02)


def test_an_io_sweep_is_killed_and_resumes():
    readers = [("npz", 1), ("hdf5", 2)]
    sections = {"experiments": [{"dataset.format": name, "reader.read_threads": threads} for name, threads in readers]}
    sections["variables"] = {"launch.ranks": [1, 2]}
    sections["parameters"] = DATA | {"dataset.keep_files": False}
    sweep, descendants = started(
        sections, lambda descendants: len(list(Path().glob("sweep/runs/*"))) >= 2 and len(descendants) >= 4
    )
    for one in (sweep, *descendants):
        if one.is_running():
            one.kill()
    sweep.communicate()
    done = len(list(Path().glob("sweep/runs/*/run.json")))
    document = dlio.sweep("sweep.json")
    assert done >= 1
    assert counts(document) == {"existing": done, "successful": 4 - done}
    ran = [
        (one["workload"]["dataset"]["format"], one["workload"]["reader"]["read_threads"], one["ranks"])
        for one in results(document)
        if one["train"]["samples"] == 4
    ]
    assert ran == [(name, threads, ranks) for name, threads in readers for ranks in (1, 2)]
    assert json.loads(Path("sweep/sweep.json").read_text())["runs"] == [run["id"] for run in document["runs"]]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_no_run_outlives_its_sweep_and_a_folder_has_one_sweep(number):
    sections = {"parameters": SLOW | {"launch.ranks": 2, "output.log_file": "begun"}}
    sweep, descendants = started(sections, lambda _: list(Path().glob("sweep/runs/*/begun")))
    with pytest.raises(dlio.DlioError, match="another sweep is at work"):
        dlio.sweep({"parameters": QUICK})
    sweep.send_signal(number)
    out, _ = sweep.communicate()
    assert_ended(descendants)
    assert not list(Path().glob("sweep/runs/*/run.json"))
    if number == signal.SIGINT:
        assert (sweep.returncode, json.loads(out)["status"]) == (130, "interrupted")


def test_only_a_whole_run_of_the_same_configuration_is_reused():
    Path("base.yaml").write_text("reader: {batch_size: 2}")
    sections = {"workload": "base.yaml", "parameters": QUICK | {"exp.log_file": "logs/${exp.id}.log"}}
    (run,) = dlio.sweep(sections)["runs"]
    before = tree()
    assert counts(dlio.sweep(sections | {"time_limit": 99})) == {"existing": 1}
    assert tree() == before
    for damaged in ("run.json", "result.json", None):
        path = Path("sweep/runs", run["id"], damaged) if damaged else Path(run["log"])
        path.write_text(path.read_text()[:-30])
        (run,) = dlio.sweep(sections)["runs"]
        assert (run["status"], run["existing"]) == ("ok", False)
    assert len(os.listdir("sweep/earlier")) == 3
    assert counts(dlio.sweep(sections | {"repeats": 2})) == {"existing": 1, "successful": 1}
    Path("base.yaml").write_text("reader: {batch_size: 4}")
    assert results(dlio.sweep(sections))[0]["workload"]["reader"]["batch_size"] == 4


def test_failures_do_not_stop_the_sweep(cli):
    experiments = [
        {"reader.batch_size": 0},
        {"dataset.data_folder": "absent"},
        SLOW | {"sweep.time_limit": 1},
        {"launch.prefix": "absent-program"},
        {"exp.model": "vgg11"},
        {"exp.framework": "chainer"},
        {"exp.status": "disabled"},
        {"exp.status": "simulate"},
        QUICK,
    ]
    Path("a.json").write_text(json.dumps({"experiments": experiments}))
    document = cli("sweep", "a.json", status=1)
    assert counts(document) == {"failed": 5, "skipped": 1, "inactive": 2, "successful": 1}
    reasons = ["bad value 0", "absent", "time limit of 1.00 s", "absent-program", "exp.docker=false", "no framework"]
    assert all(words in run["message"] for words, run in zip(reasons, document["runs"], strict=False))
    before = tree()
    text = cli("sweep", "a.json", status=1, as_json=False)
    assert "Existing    4, of which 3 failed" in text
    assert tree().keys() == before.keys()
    dlio.generate(dlio.load_workload(None, {"dataset.data_folder": "absent"}))
    again = {"experiments": [experiments[1], QUICK], "parameters": {"exp.rerun": "onfail"}}
    assert counts(dlio.sweep(again)) == {"existing": 1, "successful": 1}


@pytest.mark.slow
def test_a_network_that_runs_out_of_memory(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[3]))
    step = {"exp.model": "tests.compute.networks:torch_greedy", "model.input_shape": [48], "exp.gpus": ""}
    sections = {"parameters": step | {"exp.docker": False}, "variables": {"exp.replica_batch": [2, 4]}}
    first, second = dlio.sweep(sections)["runs"]
    assert (first["message"][:19], first["cause"], second["status"]) == ("out of memory while", "memory", "skipped")


def test_larger_batches_are_skipped_after_one_runs_out_of_memory():
    sizes = {"dataset.num_samples_per_file": 2**30, "exp.log_file": "a.log"}
    sections = {"parameters": QUICK | sizes, "variables": {"reader.batch_size": [2**32, 2**33, 1]}}
    for existing in (False, True):
        runs = dlio.sweep(sections)["runs"]
        assert [(run["status"], run["cause"]) for run in runs] == [
            ("failed", "memory"),
            ("skipped", None),
            ("ok", None),
        ]
        assert runs[0]["existing"] == existing
    assert parameters_in(Path(runs[1]["log"]))[0]["exp.status"] == "skipped"


@pytest.mark.parametrize(("kills", "cause", "second"), [(1, "memory", "skipped"), (0, "killed", "failed")])
def test_a_kill_is_the_kernels_only_if_it_counted_one(monkeypatch, kills, cause, second):
    counter = iter(range(99))
    monkeypatch.setattr(process, "_memory_kills", lambda: next(counter) * kills)
    prefix = [sys.executable, "-S", "-c", "import os; os.kill(os.getpid(), 9)"]
    sections = {"parameters": {"launch.prefix": prefix}, "variables": {"reader.batch_size": [1, 2]}}
    runs = dlio.sweep(sections)["runs"]
    assert (runs[0]["cause"], runs[1]["status"]) == (cause, second)
    assert dlio.sweep(sections)["runs"][0]["existing"] == bool(kills)


def _seed_example(models, batches):
    log = '"logs/${exp.model}_${exp.replica_batch}.log"'
    words = ['-Pexp.framework="nvtfcnn"', f"-Vexp.model={json.dumps(models)}", f"-Vexp.replica_batch={batches}"]
    words += [f"-Pexp.log_file={log}", '-Pexp.docker_image="nvcr.io/nvidia/tensorflow:18.07-py3"']
    return ["sweep", "run", *words, '-Pexp.gpus=""', "-Pexp.docker=false", "-Pexp.num_batches=2"]


@pytest.mark.parametrize(
    ("models", "batches"),
    [
        (["sensor_net"], [4]),
        pytest.param(["resnet50", "alexnet_owt"], [4, 8, 16, 32], marks=[pytest.mark.slow, pytest.mark.timeout(1800)]),
    ],
)
def test_the_example_of_dlbs(cli, models, batches):
    words = [*_seed_example(models, batches), "-Pmonitor.frequency=0.2", '-Pexp.sys_info="meminfo"']
    document = cli(*words)
    assert counts(document) == {"successful": len(models) * len(batches)}
    for run, result in zip(document["runs"], results(document), strict=True):
        logged, warnings = parameters_in(Path(run["log"]))
        assert (result["model"]["framework"], result["model"]["phase"], warnings) == ("tensorflow", "training", [])
        assert logged["exp.framework_ver"] == result["model"]["framework_version"]
        assert logged["results.throughput"] == pytest.approx(
            logged["exp.effective_batch"] / logged["results.time"] * 1e3
        )
        assert len(logged["results.time_data"]) == 2
        assert sum(logged["results.time_data"]) == pytest.approx(2e3 * result["model"]["latency_seconds"]["mean"])
        resident = result["monitor"][0]["process_resident_bytes"]
        assert logged["results.use.mem_res"] == [size // 1024 for size in resident]
        assert len(logged["results.use.gpus"]) == len(logged["results.use.time"]) == len(resident)
        assert "MemTotal" in logged["hw.meminfo"]
    before = tree()
    assert counts(cli(*words)) == counts(cli(*words, "--output", "other")) == {"existing": len(document["runs"])}
    assert before.items() <= tree().items()


def test_a_log_of_dlbs_counts_if_it_is_whole_and_agrees():
    def attempt(text):
        Path("a.log").write_text(text)
        given = {"exp.framework": "chainer", "exp.model": "vgg11", "exp.log_file": "./a.log"}
        return dlio.sweep({"parameters": given}, output=f"out{len(text)}")["runs"][0]["existing"]

    assert attempt('__exp.model__="vgg11"\n__results.time__=6.5\n')
    assert not attempt('__exp.model__="vgg11"\n')
    assert not attempt('__exp.dtype__="float16"\n__results.time__=6.5\n')
    assert Path("a.log.1").read_text() == '__exp.model__="vgg11"\n'


def test_secrets_reach_the_run_and_no_file(bucket):
    document = dlio.sweep({"parameters": DATA | bucket.keys() | {"dataset.data_folder": bucket.url}})
    assert results(document)[0]["train"]["samples"] == 4
    secret = bucket.options()["secret_access_key"]
    assert secret not in json.dumps(document)
    assert not [name for name, data in tree().items() if secret.encode() in data]


def test_a_foreign_folder_is_left_alone():
    Path("sweep.json").write_text('{"variables": {"train.epochs": [1]}}')
    with pytest.raises(dlio.DlioError, match="Name another folder"):
        dlio.sweep("sweep.json", output=".")
    assert os.listdir() == ["sweep.json"]


def test_a_bad_place_for_a_log_is_told_before_the_run():
    Path("a").touch()
    with pytest.raises(dlio.DlioError, match="cannot use a"):
        dlio.sweep({"parameters": QUICK | {"exp.log_file": "a/b.log"}})
    assert not os.listdir("sweep/runs")


def test_a_container_gets_a_mount_for_a_folder_and_none_for_an_object_store():
    keys = {"launch.container": "docker", "launch.image": "box", "workflow.checkpoint": True}
    keys |= DATA | {"dataset.data_folder": "s3://bucket/data", "checkpoint.checkpoint_folder": "saved"}
    sweep, _ = load_sweep({"parameters": keys}, SWEEP_TRANSLATORS)
    (experiment,) = plan(sweep, SWEEP_TRANSLATORS).experiments

    line = process.command(experiment, Path("run"), SWEEP_TRANSLATORS.workload)

    folders = [os.path.abspath(name) for name in (".", "run", "saved")]
    assert [word for word in line if word.startswith("--volume")] == [f"--volume={path}:{path}" for path in folders]


def test_live_files_change_no_id():
    watched = dlio.sweep({"parameters": QUICK, "live": True})
    assert Path("sweep/runs", watched["runs"][0]["id"], "live.csv").is_file()
    assert counts(dlio.sweep({"parameters": QUICK})) == {"existing": 1}
