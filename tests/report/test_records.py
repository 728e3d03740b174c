import copy
import json
import os
from pathlib import Path

import pytest

from dlio.compat.records import RECORD_TRANSLATOR
from dlio.errors import UsageError
from dlio.report import discovery
from dlio.report.differing_keys import DifferingKeys
from dlio.report.results import from_result
from dlio.results.loading import parse_result
from tests.report.support import DLI_HEADING, changed, dlbs_log, dli_row, write
from tests.support import generate, run

RATE = "train.samples_per_second"


def read_records(paths):
    return discovery.read_records(paths, RECORD_TRANSLATOR)


def test_each_run_counts_once_however_it_is_named():
    generate()
    results = [run(reader={"batch_size": size}) for size in (2, 3)]
    os.symlink("..", "output/loop")
    for paths in (["."], ["output", "output/result.json"], sorted(Path("output").glob("*.json"))):
        records, warnings = read_records(paths)
        assert [record.figures[RATE] for record in records] == [one["train"]["samples_per_second"] for one in results]
        assert [record.settings["reader.batch_size"] for record in records] == [2, 3]
        assert not warnings


def test_histograms_hold_every_call(result):
    for bins, count, times in (
        (result["io"]["read_histogram"], result["io"]["reads"], result["io"]["read_seconds"]),
        (result["io"]["open_histogram"], result["io"]["opens"], result["io"]["open_seconds"]),
        (result["train"]["step_histogram"], 32, result["train"]["step_seconds"]),
    ):
        assert sum(n for _, _, n in bins) == count
        assert sum(low * n for low, _, n in bins) <= times["mean"] * count <= sum(high * n for _, high, n in bins)
        assert all(1 < high / low <= 1.2501 for low, high, _ in bins)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("result.json", '{"schema": 1, "sta', "is not whole JSON"),
        ("result.json", {"schema": 2, "status": 0, "started": 0, "workload": 0, "verdict": 0}, "Upgrade dlio"),
        (
            "result.json",
            {"schema": 1, "status": "ok", "started": "", "workload": {}, "verdict": {}},
            "ranks is missing",
        ),
        ("summary.json", {"num_accelerators": "many", "metric": {}}, "is damaged: num_accelerators is wrong"),
        ("sweep.json", {"version": 1, "runs": 3}, "is damaged: runs is wrong"),
        ("t.csv", f"{DLI_HEADING}\n{dli_row()[:-9]}", "line 2: it has 14 cells"),
        ("t.csv", f"{DLI_HEADING}\n{dli_row()}\nTotal{';' * 14}9", "line 3: it names no topology"),
        ("sweep.json", {"version": 2, "runs": []}, "Upgrade dlio"),
    ],
)
def test_a_damaged_file_is_an_error_if_named_and_a_warning_if_found(name, content, message):
    dlbs_log("all/good.log", 10)
    with pytest.raises(UsageError, match=message):
        read_records([write(f"all/bad/{name}", content)])
    records, (warning,) = read_records(["all"])
    assert len(records) == 1
    assert message in warning


def test_paths_without_runs():
    write("other/a.json", [1])
    write("other/b.csv", "1,2\n")
    os.mkfifo("other/c.log")
    for path, message in {
        "absent": "cannot read absent: No such file",
        "other": "holds no runs",
        "other/a.json": "is not a result",
        "other/b.csv": "is not a result",
        "other/c.log": "is not a plain file",
    }.items():
        with pytest.raises(UsageError, match=message):
            read_records([path])


def test_a_sweeps_run_counts_once(result):
    write("s/sweep.json", {"version": 1, "variables": ["tag"], "runs": ["a", "b", "unfinished"]})
    for name in ("a", "b", "old"):
        status = "failed" if name == "b" else "ok"
        run = {"version": 1, "id": name, "parameters": {"tag": name}, "status": status, "message": None, "log": None}
        write(f"s/runs/{name}/run.json", run)
    for place in ("runs/a", "runs/old", "runs/unfinished", "earlier/a.1"):
        write(f"s/{place}/result.json", changed(result, {RATE: 80.0}))
    for log in ("s/runs/a/run.log", "logs/moved.log"):
        dlbs_log(log, 50, **{"sweep.id": "a"})
    write("s/table.csv", f"{DLI_HEADING}\n{dli_row()}")
    for paths in (["."], ["logs", "s/table.csv", "s/runs/a/result.json", "s/runs/a/run.log", "s/sweep.json"]):
        records, warnings = read_records(paths)
        assert [(record.settings["tag"], record.status) for record in records] == [("a", "ok"), ("b", "failed")]
        assert json.dumps(warnings).count("1 of its 3 runs") == json.dumps(warnings).count("1 run of earlier") == 1
    assert [record.settings["tag"] for record in read_records(["s/runs"])[0]] == ["a", "b", "old"]


def test_a_sweep_names_its_hosts_as_they_were_given(result):
    write("s/sweep.json", {"version": 1, "variables": [], "runs": ["a", "b"]})
    for name in "ab":
        write(f"s/runs/{name}/run.json", {"version": 1, "id": name, "parameters": {"sweep.host": name}, "status": "ok"})
        write(f"s/runs/{name}/result.json", result)
    assert [record.settings["host"] for record in read_records(["s"])[0]] == ["a", "b"]


def test_a_result_of_release_0_1_0_is_a_repeat_of_a_later_one():
    generate()
    later = run()
    (host,) = later["system"]
    host["memory_bytes"] = host["installed_memory_bytes"]
    host["cpu"]["usable_threads"] = host["cpu"]["threads"]
    earlier = copy.deepcopy(later)
    earlier["workload"]["checkpoint"]["fsync"] = False
    del earlier["system"][0]["installed_memory_bytes"], earlier["system"][0]["cpu"]["usable_threads"]
    del earlier["workload"]["checkpoint"]["odirect"]
    path = Path("result.json")
    assert not DifferingKeys([from_result(path, parse_result(one, path)) for one in (earlier, later)], []).differing
