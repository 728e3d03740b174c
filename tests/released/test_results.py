"""Results that the release wrote are reported and compared, with the figures that they hold."""

import shutil
from pathlib import Path
from statistics import geometric_mean, mean

import pytest

import dlio
from dlio.results.loading import load_result, parse_result
from tests.released.stored import DATA, copy, document, state
from tests.support import answer, command, this_process

RATE = "train.samples_per_second"
FIGURES = (
    RATE,
    "train.samples",
    "train.seconds",
    "train.au_percent",
    "train.stall_seconds",
    "io.bytes_read",
    "io.bytes_per_second",
    "io.read_seconds.p99",
    "evaluation.samples_per_second",
    "checkpoint.write_bytes_per_second",
    "checkpoint.read_bytes_per_second",
    "verdict.bound",
    "accelerators",
    "status",
    "error",
)


def field(result, key):
    for name in key.split("."):
        result = (result or {}).get(name)
    return result


def rates(name):
    return [field(document(f"results/{name}/{file}"), RATE) for file in ("result.1.json", "result.json")]


@pytest.mark.parametrize("path", sorted(DATA.rglob("result*.json")), ids=lambda path: str(path.relative_to(DATA)))
def test_each_opens_with_every_value_that_it_holds(path):
    def values(tree, place=()):
        if not isinstance(tree, dict | list | tuple):
            return {place: tree}
        parts = tree.items() if isinstance(tree, dict) else enumerate(tree)
        return {key: value for name, part in parts for key, value in values(part, (*place, name)).items()}

    assert values(document(path)).items() <= values(load_result(path).to_json()).items()


@pytest.mark.parametrize(("file_system", "durable"), [("ext4", True), ("tmpfs", False)])
def test_its_checkpoints_were_durable_only_on_a_device(file_system, durable):
    stored = document("results/full/result.json")
    stored["workload"]["checkpoint"]["fsync"] = True
    stored["system"][0]["checkpoints"]["file_system"] = file_system
    assert parse_result(stored, Path("result.json")).checkpoint.durable is durable


def test_each_run_is_reported_once_with_its_figures():
    folder = copy("results")
    before = state(folder)

    report = answer("report", folder, "--html", "page.html", via=this_process)
    page = Path("page.html").read_text()

    # The summaries, the trace and capacity.json are no runs.
    assert sorted(run["path"] for run in report["runs"]) == sorted(map(str, folder.glob("*/result*.json")))
    assert {run["status"] for run in report["runs"]} == {"ok", "failed", "interrupted"}
    for run in report["runs"]:
        stored = document(run["path"])
        assert {key: run.get(key) for key in FIGURES} == {key: field(stored, key) for key in FIGURES}, run["path"]
        assert run.get("reader.batch_size") == field(stored, "workload.reader.batch_size")
        assert run["path"].removeprefix("results/") in page
    assert not report["warnings"]
    assert f"{document('results/capacity/capacity.json')['accelerators']} accelerator" in page
    assert state(folder) == before


def test_repeats_share_a_cell_and_an_earlier_table_is_kept():
    copy("results")
    copy("reports")
    pivot = ["--pivot", "train.computation_time", "reader.batch_size"]

    (table,) = answer(
        "report", "results/plain", "results/slower", *pivot, "--csv", "reports/runs.csv", via=this_process
    )["tables"]

    assert table["counts"] == [[2], [2]]
    assert table["values"] == [[pytest.approx(mean(rates(name)))] for name in ("plain", "slower")]
    assert Path("reports/runs.csv.1").read_bytes() == (DATA / "reports/runs.csv").read_bytes()


def test_a_run_has_its_page():
    folder = copy("results/full")

    command("report", folder, "--html", "page.html", via=this_process)

    rate = field(document("results/full/result.json"), RATE)
    page = Path("page.html").read_text()
    assert "results/full/result.json" in page
    assert f"{rate:.2f}" in page


def test_they_are_compared():
    copy("results")
    before = geometric_mean(rates("plain"))
    after = geometric_mean(rates("slower"))

    comparison = answer("compare", "results/plain", "results/slower", "--fail-if-slower", 5, status=3, via=this_process)

    assert comparison["verdict"] == "slower"
    assert comparison["differences"]["workload"] == {"train.computation_time": {"a": [0.02], "b": [0.06]}}
    (experiment,) = comparison["experiments"]
    assert experiment["runs"] == {"a": 2, "b": 2}
    figure = experiment["figures"][RATE]
    assert figure["a"] == pytest.approx(before)
    assert figure["b"] == pytest.approx(after)
    assert figure["change_percent"] == pytest.approx(100 * (after / before - 1))


def test_one_runs_again_as_a_workload_and_is_compared_with_today():
    copy("datasets/npz-valid")
    folder = copy("results/full")
    shutil.copytree(folder, "before")
    released = document("results/full/result.json")

    today = dlio.run(dlio.load_workload(folder / "result.json")).to_dict()

    for key in ("train.samples", "train.steps", "train.sample_bytes", "evaluation.samples", "checkpoint.bytes_written"):
        assert field(today, key) == field(released, key), key
    for name in ("result", "summary"):
        assert (folder / f"{name}.1.json").read_bytes() == Path("before", f"{name}.json").read_bytes()
    (trace,) = Path("before").glob("logdir/*/trace-rank0.json")
    assert (folder / trace.relative_to("before")).read_bytes() == trace.read_bytes()

    comparison = answer("compare", "before", folder / "result.json", via=this_process)

    assert comparison["differences"]["workload"] == {}
    (experiment,) = comparison["experiments"]
    for key in (RATE, "evaluation.samples_per_second", "checkpoint.write_bytes_per_second"):
        assert experiment["figures"][key]["a"] == pytest.approx(field(released, key)), key
        assert experiment["figures"][key]["b"] == pytest.approx(field(today, key)), key
