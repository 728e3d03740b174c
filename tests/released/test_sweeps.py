"""Sweeps that the release began are resumed, and only what is left runs."""

from pathlib import Path

import dlio
from dlio.formats.recipe import Recipe
from tests.released.stored import copy, document, state
from tests.support import answer, this_process, tree


def test_a_half_done_one_is_resumed_and_reported(monkeypatch):
    monkeypatch.chdir(copy("sweeps/half-done"))
    ids = document("sweeps/half-done/sweep/sweep.json")["runs"]
    finished = {name: state(f"sweep/runs/{name}") for name in ids[:2]}
    interrupted = tree(f"sweep/runs/{ids[2]}")
    datasets = state("generated")

    resumed = dlio.sweep("sweep.yaml")

    assert [run["id"] for run in resumed["runs"]] == ids
    assert [run["existing"] for run in resumed["runs"]] == [True, True, False, False]
    assert [run["status"] for run in resumed["runs"]] == ["ok"] * 4
    assert {name: state(f"sweep/runs/{name}") for name in finished} == finished
    assert tree(f"sweep/earlier/{ids[2]}.1") == interrupted
    assert state("generated") == datasets

    report = answer("report", "sweep", "--pivot", "reader.batch_size", "dataset.format", via=this_process)

    (table,) = report["tables"]
    released = [document(f"sweeps/half-done/sweep/runs/{name}/result.json") for name in finished]
    assert table["columns"] == ["npz", "tfrecord"]
    assert table["values"][0] == [result["train"]["samples_per_second"] for result in released]
    assert sum(map(sum, table["counts"])) == 4


def test_a_finished_one_runs_nothing(monkeypatch):
    monkeypatch.chdir(copy("sweeps/finished"))
    before = state("sweep/runs")

    resumed = dlio.sweep("sweep.yaml")

    assert [run["id"] for run in resumed["runs"]] == document("sweeps/finished/sweep/sweep.json")["runs"]
    assert resumed["counts"]["existing"] == 2
    assert state("sweep/runs") == before
    assert not Path("checkpoints").exists()


def test_a_table_s_folder_is_named_after_the_fields_that_its_columns_had():
    keys = {"dataset.format": "parquet", "dataset.num_files_train": 2}
    workload = dlio.load_workload(None, {"dataset.parquet.columns": [{"name": "a", "size": 3}]} | keys)
    identity = Recipe.of(workload.dataset, 0).identity()
    assert identity["parquet_columns"] == ["Column(name='a', dtype='float32', size=3)"]
