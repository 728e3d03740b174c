"""`output.labels`, from a workload to tables, spreadsheets and pages."""

import csv
import json
from pathlib import Path

import pytest

import dlio
from dlio.errors import UsageError
from tests.support import answer, command, generate, this_process

_MARKUP = "</script><img src=x onerror=alert(1)>"
_FORMULA = "=HYPERLINK(1)"


def _dlio(*words):
    return command(*words, via=this_process).stdout


def _runs(*labels):
    generate()
    for label in labels:
        _dlio("run", "dataset.data_folder=data", f"output.labels.firmware={label}")


def test_a_file_s_labels_are_text_as_it_was_written():
    Path("w.yaml").write_text(
        "output:\n  labels: {a: 1.10, b: 007, c: no, d: 2026-01-02, e: 1:30}\noutput.labels.f: 1e3\n"
    )
    labels = dlio.load_workload("w.yaml", {"output.labels.a": None}).output.labels
    assert labels == {"b": "007", "c": "no", "d": "2026-01-02", "e": "1:30", "f": "1e3"}


@pytest.mark.parametrize(
    "keys",
    [
        {"output.labels": "x"},
        {"output.labels.a.b": "x"},
        {"output.labels.a": ""},
        {"output.labels.a": ["x"]},
        {"output.labels.a": "two\nlines"},
        {"output.labels.a": "x" * 1001},
    ],
)
def test_a_bad_label_is_refused(keys):
    with pytest.raises(UsageError, match=r"output\.labels"):
        dlio.load_workload(None, keys)


def test_reports_filter_and_group_by_labels():
    _runs("1.10", "1.1", "1.10")
    assert len(answer("report", "output", "--where", "firmware=1.10", via=this_process)["runs"]) == 2
    table = answer("report", "output", "--pivot", "firmware", "accelerators", via=this_process)["tables"][0]
    assert sorted(table["rows"]) == [["1.1"], ["1.10"]]
    assert _dlio("report", "output").startswith("firmware ")
    comparison = answer("compare", "output/result.2.json", "output/result.json", via=this_process)
    assert "output.labels.firmware" in json.dumps(comparison)


def test_labels_stay_text_in_spreadsheets_and_pages():
    _runs(_FORMULA, _MARKUP)
    _dlio("report", "output", "--csv", "runs.csv", "--html", "runs.html")
    _dlio("report", "output/result.json", "--html", "run.html")
    with open("runs.csv") as file:
        assert {row["output.labels.firmware"] for row in csv.DictReader(file)} == {f"'{_FORMULA}", _MARKUP}
    for page in ("runs.html", "run.html"):
        text = Path(page).read_text()
        assert "onerror=alert(1)" in text
        assert "<img src=x" not in text
