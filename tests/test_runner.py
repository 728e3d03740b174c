import json
import threading
from pathlib import Path

import pytest

import dlio
from dlio.phases.checkpoint.no_model import RANK_BYTES
from dlio.pipeline.epoch import Epoch
from dlio.resources import usable_cores
from tests.support import flip, generate, run, tree, workload


def test_the_result_adds_up():
    generate("npz", 2, 5, 300)
    result = run(reader={"batch_size": 4}, train={"epochs": 2, "computation_time": 0.01})
    assert json.loads(Path("output/result.json").read_text()) == result
    assert [result[key] for key in ("schema", "status", "error", "ranks", "hosts")] == [1, "ok", None, 1, 1]
    train = result["train"]
    assert [train[key] for key in ("samples", "samples_dropped", "sample_bytes", "steps")] == [20, 0, 6000, 6]
    assert [(epoch["samples"], epoch["steps"]) for epoch in train["epochs"]] == [(10, 3)] * 2
    assert train["seconds"] == pytest.approx(sum(epoch["seconds"] for epoch in train["epochs"]))
    assert train["seconds"] >= train["compute_seconds"] + train["stall_seconds"] + train["sync_seconds"]
    assert train["samples_per_second"] == pytest.approx(20 / train["seconds"])
    assert train["compute_seconds"] == pytest.approx(6 * train["step_seconds"]["mean"])
    assert 0.01 <= train["step_seconds"]["p50"] <= train["step_seconds"]["max"]
    assert 0 < train["au_percent"] <= 100
    assert result["per_rank"][0]["bytes_read"] == result["io"]["bytes_read"]


def test_au_leaves_out_the_first_step_and_checkpoints(monkeypatch):
    """On a clock that only these move: the first batch takes 50 s, later ones 1 s, a step 3 s, a checkpoint 100 s."""
    now = [0.0]
    take = Epoch.take

    def passing(seconds):
        now[0] += seconds
        return seconds

    def slow_take(epoch, check):
        passing(1 if now[0] else 50)
        return take(epoch, check)

    monkeypatch.setattr("dlio.phases.train.loop.perf_counter", lambda: now[0])
    monkeypatch.setattr(Epoch, "take", slow_take)
    monkeypatch.setattr("dlio.phases.train.epoch_runner.emulated_step", lambda *_: lambda batches: passing(3))
    monkeypatch.setattr("dlio.phases.checkpoint.checkpointer.Checkpointer.write", lambda *_: passing(100))
    generate("npz", 1, 5)
    train = run(workflow={"checkpoint": True}, checkpoint={"steps_between_checkpoints": 2}, reader={"queue_bytes": 1})[
        "train"
    ]
    assert [train[key] for key in ("au_percent", "seconds", "compute_seconds", "stall_seconds")] == [75, 69, 15, 54]


def test_one_step_has_no_au():
    generate(files=1, samples=1)
    assert run(train={"computation_time": 0.001})["train"]["au_percent"] is None


def test_limits_drop_samples_and_say_so():
    generate()
    for sections, samples, cause in (
        ({"reader": {"batch_size": 4, "drop_last": True}, "train": {"total_training_steps": 3}}, 8, "reader.drop_last"),
        ({"train": {"total_training_steps": 3}}, 3, "train.total_training_steps"),
        ({"reader": {"drop_last": True}, "train": {"total_training_steps": 3}}, 3, "train.total_training_steps"),
    ):
        result = run(**sections)
        assert (result["train"]["samples"], result["train"]["samples_dropped"]) == (samples, 10 - samples)
        assert f"{10 - samples} samples were dropped, because of {cause}." in result["warnings"]
    with pytest.raises(dlio.DlioError, match="leaves nothing"):
        run(reader={"batch_size": 11, "drop_last": True})


def test_step_times_vary_by_their_stdev():
    generate(samples=25)
    steps = run(train={"computation_time": 0.002, "computation_time_stdev": 0.002})["train"]["step_seconds"]
    assert steps["max"] > 0.005


def test_a_failure_leaves_a_result_and_earlier_results_are_kept():
    path = generate(samples=40, size=40_000)[1]
    first = run()
    flip(path, 1_000_000)
    with pytest.raises(dlio.DlioError) as caught:
        run()
    failed = json.loads(Path("output/result.json").read_text())
    assert (failed["status"], failed["error"]) == ("failed", str(caught.value))
    assert failed["train"]["samples"] < 80
    assert failed["train"]["sample_bytes"] == 40_000 * failed["train"]["samples"]
    assert json.loads(Path("output/result.1.json").read_text()) == first


@pytest.mark.parametrize(
    ("keys", "folders"),
    [
        ({"steps_between_checkpoints": 4, "checkpoint_after_epoch": 3}, ["3_step4", "3_step8"]),
        ({"epochs_between_checkpoints": 2, "fsync": True}, ["1_step10", "3_step10"]),
        ({"steps_between_checkpoints": 11}, []),
    ],
)
def test_checkpoints(keys, folders):
    generate()
    for _ in range(2):  # the second run replaces the first one's files
        result = run(workflow={"checkpoint": True}, checkpoint=keys, train={"epochs": 3})
    files = tree("checkpoints")
    assert sorted({name.split("/")[0] for name in files}) == [f"global_epoch{folder}" for folder in folders]
    assert sorted(map(len, files.values())) == sorted([1024, 4096, 65536, 4 << 20] * len(folders))
    assert len(set(files.values())) == len(files)
    assert result["checkpoint"]["bytes_written"] == RANK_BYTES * len(folders)
    assert any("No checkpoint is due" in warning for warning in result["warnings"]) == (not folders)


def test_a_checkpoint_never_replaces_someone_elses_file():
    generate()
    theirs = Path("checkpoints/global_epoch1_step10/model_0.bin")
    theirs.parent.mkdir(parents=True)
    theirs.write_text("precious")
    with pytest.raises(dlio.DlioError, match="in the way"):
        run(workflow={"checkpoint": True})
    assert theirs.read_text() == "precious"


def test_an_output_folder_that_cannot_be_made_is_refused_before_any_work():
    Path("file").touch()
    with pytest.raises(dlio.DlioError, match="file is not a folder"):
        run(workflow={"generate_data": True}, output={"folder": "file/out"})
    assert not Path("data").exists()


def test_a_wait_that_au_leaves_out_is_not_called_keeping_up():
    generate(samples=10, size=10_000)
    result = run(
        reader={"sample_shuffle": "seed"}, train={"computation_time": 0.001}, storage={"bandwidth_limit": 200_000}
    )
    assert result["verdict"]["bound"] == "storage"
    assert any("first batch" in warning for warning in result["warnings"])


def test_the_storages_rate_is_over_the_time_that_it_was_read():
    generate("hdf5", samples=10, size=10_000)
    result = run(train={"computation_time": 0.02, "overlap": False}, storage={"bandwidth_limit": 10**6})
    assert 0.19 <= result["io"]["active_seconds"] <= result["train"]["seconds"] - result["train"]["compute_seconds"]
    assert "train.overlap=false" in result["verdict"]["text"]


@pytest.mark.parametrize("overlap", [True, False])
@pytest.mark.parametrize("name", ["tfrecord", "npz"])
def test_a_step_takes_a_batch_for_each_accelerator(name, overlap):
    generate(name, 5, 10)
    train = {"accelerators_per_rank": 4, "overlap": overlap}
    result = run(reader={"batch_size": 3}, train=train)
    assert (result["accelerators"], result["train"]["steps"], result["train"]["samples"]) == (4, 5, 50)
    assert run(reader={"batch_size": 3, "drop_last": True}, train=train)["train"]["samples"] == 48
    assert run(reader={"batch_size": 3}, train=train | {"total_training_steps": 2})["train"]["samples"] == 24


def test_readers_scale_with_the_accelerators():
    """The further threads decode while all the readers wait."""
    generate()
    with dlio.Loader(
        workload(reader={"read_threads": 3}, train={"accelerators_per_rank": 4}, storage={"added_latency": 9})
    ):
        assert sum(thread.name.startswith("dlio-read") for thread in threading.enumerate()) == 12 + min(
            12, usable_cores()
        )
