import copy
import json
import os
import re
from pathlib import Path

import pytest

from dlio.errors import UsageError
from dlio.report.discovery import read_records
from dlio.report.factors import Factors
from dlio.report.results import from_result
from tests.report.support import DLI_HEADING, changed, dlbs_log, dli_row, write
from tests.support import generate, run

RATE = "train.samples_per_second"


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


def test_dlio_summaries_with_and_without_their_workload():
    metric = {
        "train_throughput_samples_per_second": [90, 110],
        "train_au_percentage": [50, float("nan")],
        "train_throughput_mean_samples_per_second": 100,
        "train_io_mean_MB_per_second": 2,
    }
    for folder in "abc":
        write(f"{folder}/summary.json", {"num_accelerators": 2, "metric": metric})
    write("a/.hydra/config.yaml", "workload: {reader: {batch_size: 5}}")
    (a, b, c), _ = read_records(["."])
    assert a.figures == {RATE: 100, "io.bytes_per_second": 2 * 2**20, "batch_seconds": 0.1}
    assert a.epochs == [{RATE: 90, "train.au_percent": 50}, {RATE: 110}]
    assert b.settings != c.settings  # nothing says that they ran one workload


def test_a_log_gives_each_keys_last_value_and_only_its_own_frameworks():
    dlbs_log("a.log", 50, **{"mxnet.kv_store": "nccl", "caffe.fork": "bvlc", "my.disk": "nvme"})
    with open("a.log", "ab") as log:
        log.write(b'\xff\x00\n  __exp.model_title__ = "Other"\r\n__exp.cuda__=unquoted\n')
    dlbs_log("b.log", None)
    write("c.log", "some other program's\n")
    (good, bad), (warning,) = read_records(["."])
    assert (good.status, bad.status, bad.figures) == ("ok", "failed", {})
    assert good.figures == {"batch_seconds": 0.05, RATE: 80}
    assert [good.settings.get(key) for key in ("model.name", "mxnet.kv_store", "my.disk", "caffe.fork")] == [
        *("Other", "nccl", "nvme", None)
    ]
    assert "exp.cuda is not JSON" in warning


def _quoted(text, delimiter):
    return "\n".join(delimiter.join(f'"{cell}"' for cell in line.split(";")) for line in text.splitlines())


@pytest.mark.parametrize(
    "saved",
    [
        str,
        lambda text: "\ufeff" + text.replace("\n", "\r\n\r\n"),
        lambda text: "Results of May\n" + text.replace("\n", f"\n{DLI_HEADING}\n"),
        lambda text: text.replace(";8;", ";8.0;"),
        lambda text: _quoted(text, ","),
        lambda text: text.replace(";", "\t"),
        lambda text: re.sub(r"(\d)\.(\d)", r"\1,\2", text),
    ],
)
def test_dli_tables_as_people_save_them(saved):
    rows = [dli_row(), dli_row(batch=8, figures="0.041;0;May.17"), dli_row(figures=";N/A;", status="Failed")]
    (first, second, third), (warning,) = read_records([write("t.csv", saved("\n".join([DLI_HEADING, *rows])))])
    assert first.figures == {"batch_seconds": 0.012, "model.dli.latency_seconds": 0.012, RATE: 86.665}
    assert (second.figures, second.settings["reader.batch_size"]) == ({"batch_seconds": 0.041}, 8)
    assert (first.flat["device_type"], first.flat["system.cpu.model"], third.status) == (
        "cpu",
        "Chip, Inc. 3",
        "failed",
    )
    assert "'May.17', which is no number" in warning


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("result.json", '{"schema": 1, "sta', "is not whole JSON"),
        ("result.json", {"schema": 2, "status": 0, "started": 0, "workload": 0, "verdict": 0}, "Upgrade dlio"),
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
    assert not Factors([from_result(Path("result.json"), one) for one in (earlier, later)], []).differing
