import json
import re
import shutil
from pathlib import Path

from tests.report.support import DLI_HEADING, changed, dlbs_log, dli_row, reported, search, with_ranks, write

RELEASED = Path(__file__).parent.parent / "released" / "data"


def rows(api):
    return {row["path"]: row for row in api.call("results")["results"]}


def test_the_list_has_the_runs_and_the_figures_that_a_report_finds(api):
    shutil.copytree(RELEASED / "results", "results")
    shutil.copytree(RELEASED / "sweeps" / "finished", "old")
    listed = rows(api)
    found = {run["path"].removesuffix("/result.json"): run for run in reported(".")["runs"]}
    runs = {path.removesuffix("/result.json"): row for path, row in listed.items() if row["kind"] == "run"}
    assert runs.keys() == found.keys()
    for path, row in runs.items():
        assert row["status"] == found[path]["status"]
        assert row["figures"].items() <= found[path].items()
    assert listed["old/sweep"]["outcome"] == "2 runs"
    assert "accelerator" in listed["results/capacity/capacity.json"]["outcome"]


def test_other_tools_runs_and_damage_are_listed_and_datasets_are_not_searched(api, result):
    write("baseline.json", with_ranks(result, 64))
    write("cut/result.json", json.dumps(result)[:500])
    write("users/capacity.json", search(result, "chat", users=40))
    write("table.csv", f"{DLI_HEADING}\n{dli_row()}\n{dli_row(batch=2)}\n")
    dlbs_log("one.log", 10)
    write("notes.log", "nothing")
    write("other/sweep.json", {"variables": {"a": [1]}})
    for number in range(300):
        write(f"photos/{number}.jpg", "")
    write("photos/deep/result.json", result)
    listed = rows(api)
    assert listed.keys() == {"baseline.json", "cut/result.json", "users/capacity.json", "table.csv", "one.log"}
    assert "64 ranks · 8 hosts" in listed["baseline.json"]["about"]
    assert listed["cut/result.json"]["status"] == "damaged"
    assert listed["users/capacity.json"]["outcome"] == "40 users"
    write("cut/result.json", result)
    assert rows(api)["cut/result.json"]["status"] == "ok"


def test_labels_are_those_of_the_terminal_and_change_nothing_else(api, result):
    shutil.copytree(RELEASED / "sweeps" / "finished" / "sweep", "sweep")
    file = write(Path("a/result.json"), result)
    dlbs_log("one.log", 10)
    rows(api)
    assert "no label" in api.refusal("labels", paths=["a/result.json"], labels={"a b": "1"})
    assert "not whole JSON" in api.refusal("labels", paths=["a/result.json", "one.log"], labels={"rack": "7"})
    api.call("labels", paths=["a/result.json", "sweep"], labels={"firmware": "4.10", "note": "x"})
    api.call("labels", paths=["a/result.json"], labels={"note": ""})
    assert json.loads(file.read_text()) == changed(result, {"workload.output.labels": {"firmware": "4.10"}})
    assert len(reported(".", "--where", "firmware=4.10")["runs"]) == 3
    assert rows(api)["sweep"]["labels"] == {"firmware": "4.10", "note": "x"}


def test_a_label_changes_no_other_line_of_a_released_result(api):
    shutil.copytree(RELEASED / "results", "results")
    before = {path: Path(path).read_text() for path in rows(api) if "stress" not in path}  # It has no workload.
    api.call("labels", paths=list(before), labels={"rack": ""})
    assert {path: Path(path).read_text() for path in before} == before
    assert api.call("labels", paths=list(before), labels={"rack": "7"}) == {}
    for path, text in before.items():
        assert re.subn(r',\s*"labels": \{\s*"rack": "7"\s*\}', "", Path(path).read_text()) == (text, 1)
    Path(path).chmod(0o444)
    assert "read-only" in api.refusal("labels", paths=list(before), labels={"rack": "8"})
    assert {row["labels"]["rack"] for path, row in rows(api).items() if path in before} == {"7"}


def test_a_capacity_is_listed_with_its_cautions(api, result):
    write("sure/capacity.json", search(result, "net", accelerators=8))
    write("unsure/capacity.json", search(result, "net", accelerators=8) | {"confirmed": False})
    listed = rows(api)
    assert listed["sure/capacity.json"]["mood"] == "good"
    assert (
        listed["unsure/capacity.json"].items() >= {"mood": "poor", "caution": "No long trial confirmed this."}.items()
    )
