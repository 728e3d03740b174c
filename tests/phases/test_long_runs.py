"""`train.duration` and `train.between_epochs`, and what keeps a long run's memory and result bounded."""

import json
import os
import time
from pathlib import Path

import psutil
import pytest

from dlio.errors import DlioError, UsageError
from tests.support import answer, error_of, generate, run, summary_of, this_process, workload

_DATA = "dataset.data_folder=data"
_CHECKPOINTS = {"workflow": {"train": False, "checkpoint": True}, "model": {"model_size_bytes": 4096}}


@pytest.fixture
def _few_entries(monkeypatch):
    monkeypatch.setattr("dlio.meters.folding.MOST_ENTRIES", 6)
    monkeypatch.setattr("dlio.phases.timer.MOST_LISTED", 10)


def test_a_duration_takes_the_place_of_the_epochs():
    generate()
    result = run(train={"duration": 0.6, "epochs": 2, "computation_time": 0.002})
    train = result["train"]
    assert train["epoch_count"] == sum(epoch["merged"] for epoch in train["epochs"]) > 2
    assert train["samples"] == train["steps"]
    assert 10 * (train["epoch_count"] - 1) < train["samples"] <= 10 * train["epoch_count"]
    assert train["epochs"][-1]["end_seconds"] > 0.5
    assert "train.epochs has no effect: train.duration is set." in result["warnings"]
    assert result["steady"]["samples_per_second"] <= 500
    assert "teady " in summary_of(result)


@pytest.mark.parametrize("reader", [{}, {"access": "indexed"}, {"sample_shuffle": "seed", "shuffle_size": 500}])
def test_an_epoch_that_outlasts_the_duration_is_cut_short(reader):
    generate(files=2, samples=1000, size=2000)
    result = run(train={"duration": "0.2s", "computation_time": 0.02}, reader=reader)
    assert result["train"]["epoch_count"] == 1
    assert 1 <= result["train"]["steps"] <= 11
    # What was read ahead is neither amplification nor a sign of slow readers.
    assert result["io"]["read_amplification"] is None
    assert not [text for text in result["warnings"] if "amplification" in text or "dropped" in text]


@pytest.mark.parametrize("access", ["multi", "collective"])
def test_all_ranks_stop_at_one_step(access, running_ranks):
    generate(files=2, samples=2000)
    keys = ("train.duration=0.3", "train.computation_time=0.002", "train.computation_time_stdev=0.001")
    result = answer("run", _DATA, *keys, f"reader.file_access={access}", ranks=2, via=running_ranks)
    first, second = (rank["samples"] for rank in result["per_rank"])
    assert 0 < first == second == result["train"]["steps"] < 2000


@pytest.mark.usefixtures("_few_entries")
def test_merged_epochs_give_the_figures_of_single_ones(monkeypatch):
    generate(num_files_eval=1)
    keys = {
        "workflow": {"evaluation": True, "checkpoint": True},
        "train": {"epochs": 23, "computation_time": 0.0001},
        "evaluation": {"epochs_between_evals": 2},
        "checkpoint": {"keep_last": 1, "fsync": False},
    }
    merged = run(**keys)
    monkeypatch.undo()
    monkeypatch.chdir(Path(merged["checkpoint"]["folder"]).parent)
    single = run(**keys)
    assert [epoch["merged"] for epoch in merged["train"]["epochs"]] == [1, 8, 8, 6]
    assert [epoch["after_epoch"] for epoch in merged["evaluation"]["epochs"]] == [1, 9, 17, 23]
    assert [write["merged"] for write in merged["checkpoint"]["writes"]] == [1, 8, 8, 6]
    assert len(single["train"]["epochs"]) == 23
    for section, names in {
        "train": ("epoch_count", "steps", "samples", "sample_bytes", "compute_seconds"),
        "evaluation": ("epoch_count", "samples"),
        "io": ("bytes_read", "reads", "opens", "metadata_calls", "read_amplification"),
        "checkpoint": ("count", "bytes_written", "opens", "removed"),
    }.items():
        for name in names:
            assert merged[section][name] == pytest.approx(single[section][name]), name
    train = merged["train"]
    assert train["seconds"] == pytest.approx(sum(epoch["seconds"] for epoch in train["epochs"]))
    assert train["stall_seconds"] == pytest.approx(merged["per_rank"][0]["stall_seconds"])
    assert sum(count for *_, count in merged["io"]["read_histogram"]) == merged["io"]["reads"]


def test_timed_checkpoints_repeat_and_do_not_fill_the_folder():
    checkpoint = {"num_checkpoints_write": 1, "time_between_checkpoints": 0.01, "fsync": False}
    written = run(train={"duration": 0.3}, checkpoint=checkpoint, **_CHECKPOINTS)["checkpoint"]
    assert written["count"] > 2
    assert len(os.listdir("checkpoints")) == 2
    restored = run(train={"duration": 0.2}, checkpoint={"num_checkpoints_read": 1}, **_CHECKPOINTS)["checkpoint"]
    assert restored["bytes_read"] == 4096 * restored["read_count"] > 4096


def test_a_plan_counts_the_epochs_that_fit():
    generate()
    planned = answer("plan", _DATA, "train.duration=1m", "train.computation_time=0.5", via=this_process)
    assert planned["train"]["epochs"] == 12
    assert planned["workload"]["train"]["duration"] == 60


@pytest.mark.parametrize("value", [0, -1, "soon", "nan", True, "1e12"])
def test_a_bad_duration_is_refused(value):
    with pytest.raises(UsageError, match=r"train\.duration"):
        workload(train={"duration": value})


def test_the_command_runs_once_between_epochs_and_off_the_clock(running_ranks):
    generate()
    command = "train.between_epochs=echo $DLIO_EPOCH$PMI_RANK | tee -a ran; sleep 0.3"
    result = answer("run", _DATA, "train.epochs=3", command, ranks=2, via=running_ranks)
    assert Path("ran").read_text() == "1\n2\n"
    spans = result["timeline"]["spans"]
    assert result["train"]["seconds"] <= spans[-1]["end_seconds"] - 0.6


def test_the_command_takes_nothing_from_the_duration():
    generate()
    train = run(train={"duration": 0.4, "computation_time": 0.01, "between_epochs": "sleep 0.3"})["train"]
    assert train["epochs"][-1]["end_seconds"] >= 0.25 + 0.3 * (train["epoch_count"] - 1)


def test_the_command_runs_between_checkpoints_too():
    run(train={"between_epochs": "ls checkpoints >> seen"}, checkpoint={"num_checkpoints_write": 2}, **_CHECKPOINTS)
    assert Path("seen").read_text() == "global_epoch1_step1\n"


def test_a_command_that_fails_ends_all_ranks_with_a_result(running_ranks):
    generate()
    keys = ("train.duration=60", "output.live=live.csv", "train.between_epochs=echo no such server >&2; exit 7")
    error = error_of("run", _DATA, *keys, status=1, ranks=2, via=running_ranks)
    assert "train.between_epochs ended with status 7 after epoch 1" in error
    assert "no such server" in error
    assert json.loads(Path("output/result.json").read_text())["train"]["samples"] == 10


def test_a_command_that_hangs_is_ended_with_what_it_started():
    generate()
    with pytest.raises(DlioError, match=r"running train\.between_epochs has not returned"):
        run(train={"epochs": 2, "between_epochs": "sleep 100 & echo $! > pid; wait"}, storage={"stall_timeout": 0.3})
    child = int(Path("pid").read_text())
    deadline = time.monotonic() + 10
    while psutil.pid_exists(child) and psutil.Process(child).status() != psutil.STATUS_ZOMBIE:
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_command_that_never_runs_is_named():
    generate()
    warning = "train.between_epochs has no effect: the run has one epoch, checkpoint or load."
    assert warning in run(train={"between_epochs": "false"})["warnings"]


def test_the_reads_that_outlast_the_last_step_do_not_raise_the_rate():
    generate(files=4, samples=100, size=10_000)
    keys = {"train": {"duration": 0.2}, "reader": {"access": "indexed", "read_threads": 1}}
    result = run(storage={"added_latency": 0.02}, **keys)
    assert result["io"]["reading_seconds"] <= result["io"]["bytes_read"] / result["io"]["bytes_per_second"]
