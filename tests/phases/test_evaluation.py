import json
from pathlib import Path

import numpy as np
import pytest

import dlio
from tests.support import generate, run, tree, workload

MADE = {
    "format": "npz",
    "num_files_train": 4,
    "num_files_eval": 3,
    "num_samples_per_file": 2,
    "record_length_bytes": 64,
}
BOTH = {"generate_data": True, "evaluation": True}


def test_evaluations_follow_their_epochs_with_their_own_files_batches_and_steps():
    result = run(
        workflow=BOTH,
        dataset=MADE | {"num_subfolders_eval": 2},
        reader={"batch_size_eval": 4, "verify": "content"},
        train={"epochs": 5, "total_training_steps": 3},
        evaluation={"eval_time": 0.01, "eval_after_epoch": 2, "epochs_between_evals": 2},
    )
    evaluation = result["evaluation"]
    assert [(epoch["after_epoch"], epoch["samples"], epoch["steps"]) for epoch in evaluation["epochs"]] == [
        (2, 6, 2),
        (4, 6, 2),
    ]
    assert evaluation["compute_seconds"] >= 0.04
    assert (result["train"]["samples"], result["train"]["compute_seconds"]) == (15, 0)
    valid = sorted(Path("data/valid").rglob("*.npz"))
    assert [str(path) for path in valid] == [f"data/valid/{i % 2}/img_{i}_of_3.npz" for i in (0, 2, 1)]
    assert (
        evaluation["dataset"]["bytes"] == result["generate"]["valid"]["bytes"] == sum(p.stat().st_size for p in valid)
    )
    assert evaluation["io"]["bytes_read"] >= 12 * 64
    samples = [row.tobytes() for path in Path("data").rglob("*.npz") for row in np.load(path)["x"]]
    assert len(set(samples)) == len(samples) == 14
    metric = json.loads(Path("output/summary.json").read_text())["metric"]
    assert metric["eval_au_percentage"] == [epoch["au_percent"] for epoch in evaluation["epochs"]]


def test_valid_is_added_to_a_dataset_reused_and_found_without_a_manifest():
    generate("npz", 4, 2, 64)
    first = run(workflow=BOTH, dataset=MADE)["generate"]
    assert (first["reused"], first["valid"]["reused"]) == (True, False)
    assert run(workflow=BOTH, dataset=MADE)["generate"]["valid"]["reused"]
    with pytest.raises(dlio.DlioError, match=r"dataset\.num_files_eval is 3 there and 5 here"):
        run(workflow=BOTH, dataset=MADE | {"num_files_eval": 5})
    for manifest in Path("data").glob("*.json"):
        manifest.unlink()
    result = run(workflow={"evaluation": True})
    assert (result["train"]["samples"], result["evaluation"]["samples"]) == (8, 6)
    with pytest.raises(dlio.DlioError, match=r"num_files_eval is 9, but the validation split of data holds 3 files"):
        run(workflow={"evaluation": True}, dataset={"num_files_eval": 9})


def test_only_what_the_run_made_is_removed_and_a_users_valid_is_never_written_to():
    run(workflow=BOTH, dataset=MADE | {"keep_files": False})
    assert not Path("data").exists()
    generate("npz", 4, 2, 64)
    Path("data/valid").mkdir()
    Path("data/valid/mine.npz").write_bytes(b"mine")
    before = tree("data")
    with pytest.raises(dlio.DlioError, match=r"mine\.npz is in the way"):
        run(workflow=BOTH, dataset=MADE | {"keep_files": False})
    assert tree("data") == before


def test_an_evaluation_that_cannot_happen_is_told():
    with pytest.raises(dlio.DlioError, match=r"in the evaluation, .* smaller reader\.batch_size_eval"):
        run(workflow=BOTH, dataset=MADE, reader={"drop_last": True, "batch_size_eval": 7})
    assert not Path("data").exists()
    result = run(workflow=BOTH, dataset=MADE | {"num_files_eval": 0})
    assert result["evaluation"] is None
    assert "workflow.evaluation has no effect: dataset.num_files_eval gives it no files." in result["warnings"]
    with pytest.raises(dlio.DlioError, match="reads data/valid, which is not a folder"):
        run(workflow={"evaluation": True})
    assert (
        "evaluation.eval_time has no effect: workflow.evaluation is false."
        in run(evaluation={"eval_time": 1})["warnings"]
    )


def test_checkpoints_are_not_written_while_evaluating():
    result = run(workflow=BOTH | {"checkpoint": True}, dataset=MADE, checkpoint={"steps_between_checkpoints": 3})
    assert result["checkpoint"]["count"] == 2


@pytest.mark.parametrize(("start", "end"), [(0, 0), (1, 0), (2, 3), (0, 5)])
def test_au_is_of_the_steps_that_are_not_excluded(start, end):
    generate(files=1, samples=6)
    result = run(
        workflow={"profiling": True},
        train={"computation_time": {"type": "uniform", "min": 0.002, "max": 0.03}, "overlap": False},
        reader={"access": "indexed"},
        storage={"added_latency": 0.01},
        metric={"exclude_start_steps": start, "exclude_end_steps": end},
    )
    events = json.loads(next(Path("logdir").rglob("*.json")).read_text())
    waits, steps = (
        np.array([event["dur"] for event in events if event["name"] == name]) / 1e6 for name in ("wait", "step")
    )
    counted = slice(start, 6 - end)
    unspent = steps.sum() - result["train"]["compute_seconds"]
    most = steps[counted].sum()
    elapsed = (waits + steps)[counted].sum()
    assert (most - unspent - 1e-5) / elapsed <= result["train"]["au_percent"] / 100 <= (most + 1e-5) / elapsed


def test_excluding_every_step_leaves_au_unknown():
    generate()
    result = dlio.run(workload(train={"computation_time": 0.001}, metric={"exclude_end_steps": 99})).to_dict()
    assert result["train"]["au_percent"] is None
    assert "AU is unknown: metric.exclude_end_steps leave none of an epoch's steps." in result["warnings"]
