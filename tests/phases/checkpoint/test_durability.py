"""Wherever a checkpoint's figures appear, so does whether it was durable."""

import json
from pathlib import Path

import pytest

from dlio import cli
from dlio.meters.mounts import IN_MEMORY, file_system_type
from dlio.report.one_run import one_run
from dlio.report.results import from_result
from dlio.report.tables import list_text, pivot
from dlio.results.loading import parse_result
from tests.phases.checkpoint.support import alone
from tests.support import command

RATE = "checkpoint.write_bytes_per_second"
KEYS = ["workflow.train=false", "workflow.checkpoint=true", "checkpoint.num_checkpoints_write=1"]


@pytest.mark.parametrize("keys", [[], ["checkpoint.fsync=false"]])
def test_figures_that_are_not_durable_say_so_everywhere(keys, capfd):
    file_system = file_system_type(".")
    durable = not keys and file_system not in IN_MEMORY
    done = command("run", *KEYS, "model.model_size_bytes=1MiB", "checkpoint.checkpoint_folder=saved", *keys)
    result = json.loads(Path("output/result.json").read_text())
    summary = json.loads(Path("output/summary.json").read_text())
    record = from_result(Path("result.json"), parse_result(result, Path("result.json")))
    page = one_run(record)
    (table,), _ = pivot([record], [], "ranks", [RATE], [])
    assert cli.main(["report", "output"]) == 0
    report = capfd.readouterr().out

    assert result["checkpoint"]["durable"] is summary["checkpoint_durable"] is durable
    for text in (done.stdout, done.stderr, report, table.title, str(page["tiles"])):
        assert ("not durable" in text) != durable
    assert ("Durable" in list_text([record] * 2, [])) != durable
    assert page["checkpoint_place"] == f"{Path('saved').absolute()} ({file_system})"
    assert f"saved({file_system})" in "".join(done.stdout.split())


def test_a_result_from_before_that_field_goes_by_its_workload():
    alone(1, model={}, fsync=False)
    result = json.loads(Path("output/result.json").read_text())
    for name in ("durable", "folder", "file_system"):
        del result["checkpoint"][name]
    labels = from_result(Path("result.json"), parse_result(result, Path("result.json"))).labels
    assert (labels["checkpoint.durable"], labels["checkpoint.folder"]) == (False, "checkpoints")
