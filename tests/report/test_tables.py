import csv
import os
from pathlib import Path

import pytest

from dlio.errors import UsageError
from dlio.report.differing_keys import DifferingKeys
from dlio.report.key_lookup import full_key
from dlio.report.record import RunRecord
from tests.report.support import changed, dlbs_log, report, reported, write
from tests.support import command


def test_the_regular_report_of_dlbs_own_logs(samples_folder):
    text = report(samples_folder / "dlbs" / "logs", "--report", "regular")
    assert [line.split() for line in text.splitlines() if "gpu" in line] == [
        ["AlexNetOWT", "gpu", "20.09", "21.09", "22.66", "27.46"],
        ["ResNet50", "gpu", "52.02", "66.50", "96.33", "157.04"],
        ["AlexNetOWT", "gpu", "199.14", "379.27", "706.02", "1165.42"],
        ["ResNet50", "gpu", "76.90", "120.30", "166.10", "203.78"],
    ]


def test_weak_and_strong_scaling():
    for batch, gpus, milliseconds in ((16, 1, 100), (16, 2, 125), (16, 4, 160), (8, 2, 80), (4, 4, 50)):
        dlbs_log(f"{batch}_{gpus}.log", milliseconds, batch=batch, gpus=gpus)
    for name, times, speedups, efficiencies in (
        ("weak", [100, 125, 160], [1, 1.6, 2.5], [100, 80, 62.5]),
        ("strong", [100, 80, 50], [1, 1.25, 2], [100, 62.5, 50]),
    ):
        found = reported(".", "--report", name)
        first = found["tables"][0]
        assert (first["columns"], found["warnings"]) == ([1, 2, 4], [])
        row = first["rows"].index(["Net", 16])
        rows = [table["values"][row] for table in found["tables"]]
        assert [rows[0], *rows[2:]] == [pytest.approx(one) for one in (times, speedups, efficiencies)]
    # Without one GPU, the fewest are the base.
    efficiency = reported(".", "--report", "strong", "--where", "accelerators=2", "--where", "accelerators=4")
    assert efficiency["tables"][3]["values"][0] == pytest.approx([100, 80])


def test_only_repeats_share_a_cell():
    for name, milliseconds, kind in (("a", 10, "float32"), ("b", 20, "float32"), ("c", 5, "float16"), ("d", 0, "int8")):
        dlbs_log(f"{name}.log", milliseconds, **{"exp.dtype": kind})
    found = reported(".", "--report", "regular")
    times = found["tables"][0]
    assert times["rows"] == [["Net", "gpu", "float16"], ["Net", "gpu", "float32"]]
    assert (times["values"], times["counts"]) == ([[5], [15]], [[1], [2]])
    assert "leave out 1 run" in found["warnings"][0]
    assert "15.00 (2)" in report(".", "--report", "regular")
    assert reported(".", "--report", "regular", "--ignore", "precision")["tables"][0]["counts"] == [[3]]


def test_a_second_change_along_a_row_is_named():
    dlbs_log("a.log", 10, **{"exp.dtype": "float32"})
    dlbs_log("b.log", 10, gpus=2, **{"exp.dtype": "float16"})
    (warning,) = reported(".", "--report", "weak")["warnings"]
    assert warning.endswith("not only accelerators changes but also model.precision.")


@pytest.fixture
def results(result):
    for threads in (1, 2, 10):
        for name, factor in (("npz", 10), ("csv", 1)):
            fields = {"workload.reader.read_threads": threads, "workload.dataset.format": name}
            fields |= {"train.samples_per_second": factor * threads, "workload.output.folder": f"{name}{threads}"}
            write(f"{name}{threads}/result.json", changed(result, fields))


@pytest.mark.usefixtures("results")
def test_a_pivot_in_words_and_as_csv():
    assert report(".", "--pivot", "format", "reader.read_threads", "--csv", "t.csv").splitlines() == [
        "Throughput (samples/s)",
        "          Read threads",
        "  Format      1      2      10",
        "  csv      1.00   2.00   10.00",
        "  npz     10.00  20.00  100.00",
    ]
    assert Path("t.csv").read_text().splitlines()[::2] == [
        "dlio_table,dataset.format,reader.read_threads=1,reader.read_threads=2,reader.read_threads=10",
        "Throughput (samples/s),npz,10.0,20.0,100.0",
    ]
    tables = reported(".", "--pivot", "format,engine", "accelerators", "--value", "train.samples")["tables"]
    assert (tables[0]["row_keys"][-1], tables[0]["values"]) == ("reader.read_threads", [[128]] * 6)


@pytest.mark.usefixtures("results")
def test_a_key_by_its_heading_or_by_an_end_that_several_have():
    tables = reported(".", "--pivot", "Format", "read_threads", "--value", "AU", "--value", "throughput")["tables"]
    assert [(table["title"], table["column_key"]) for table in tables] == [
        (title, "reader.read_threads") for title in ("AU (%)", "Throughput (samples/s)")
    ]
    records = [RunRecord("", "ok", {"a.size": 1, "b.size": size}) for size in (1, 2)]
    assert full_key("size", records) == "b.size"


def test_ignoring_a_sweep_s_variable_ignores_what_follows_from_it():
    def record(name, threads, host="a"):
        settings = {"format": name, "threads": threads, "folder": f"data/{name}", "host": host}
        return RunRecord("", "ok", settings, labels={"sweep.folder": "sweep"}, varied=["format", "threads"])

    records = [record(name, threads) for name in ("npz", "csv") for threads in (1, 2)]
    assert DifferingKeys(records, ["format"]).separating_keys([]) == ["threads"]
    assert DifferingKeys([*records, record("csv", 3, "b")], ["format", "threads"]).separating_keys([]) == ["host"]


def test_the_answer_of_a_capacity_search_is_named():
    write("output/capacity.json", {"schema": 1, "started": "", "bound": "storage", "trials": []})
    with pytest.raises(UsageError, match=r"holds no runs.* the answer of `dlio capacity`"):
        report("output")


@pytest.mark.usefixtures("results")
def test_the_list_shows_what_differs(result):
    heading, *rows = report(".", "--where", "record_length_bytes=4KiB").splitlines()
    assert heading.startswith("Format  Read threads  Throughput")
    assert [row.split()[:3] for row in rows[:3]] == [["csv", "1", "1.00"], ["csv", "2", "2.00"], ["csv", "10", "10.00"]]
    assert result["verdict"]["text"][:40] in report("csv1")
    assert reported(".", "--where", "format=NPZ", "--where", "reader.read_threads=2")["runs"][0]["batch_seconds"] == 0.2


@pytest.mark.usefixtures("results")
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--pivot format reader.read_thread", "The nearest is reader.read_threads"),
        ("--pivot format seconds", "could be index.seconds, train.seconds"),
        ("--pivot format ranks --value format", "no run has a value for format"),
        ("--pivot format au_percnt", "The nearest is train.au_percent"),
        ("--pivot format dataset.format", "both its rows and its columns"),
        ("--csv -", "takes the name of a file"),
        ("--html=", "takes the name of a file"),
        ("--value io.reads", "needs --pivot"),
        ("--where format", "takes KEY=VALUE"),
        ("--where format=hdf5", "They have csv, npz"),
        ("--csv a --html ./a", "the same file"),
        ("--csv absent/a.csv", "its folder is missing"),
    ],
)
def test_mistakes(line, message):
    with pytest.raises(UsageError, match=message):
        report(".", *line.split())


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@SUM(1)", " =1", "\t=1", "\r=1", "a;=1", "\uff1d1"])
def test_text_is_never_a_formula(name):
    dlbs_log("a.log", 10, model=name, **{"exp.proj": -3, "-own": 1})
    for words in (["--report", "regular"], []):
        report("a.log", "--csv", "out.csv", *words)
        with open("out.csv", newline="") as file:
            heading, row, *_ = csv.reader(file)
        cells = dict(zip(heading, row, strict=True))
        assert cells["model.name"] in (f"'{name}", repr(name)[1:-1], "a;'=1")
    assert (cells["exp.proj"], cells["'-own"]) == ("-3", "1")


def test_text_cannot_steer_a_terminal(capsys):
    name = "[red]\x1b[2J\x9b\u202e\n\ud800é"
    dlbs_log(os.fsdecode(b"\x1b[1m\xff.log"), 10, model=name)
    write("\x1b[1m/result.json", "{")
    dlbs_log("b.log", 10)
    text = report(".") + report(".", "--report", "regular", "--csv", "a.csv")
    with pytest.raises(UsageError) as error:
        report(".", "--where", "model.name=x")
    assert text.count(r"[red]\x1b[2J\x9b\u202e\n\ud800é") == 3
    assert (text + capsys.readouterr().err + str(error.value)).replace("\n", "").isprintable()


def test_letters_that_the_locale_lacks_are_spelled_out():
    dlbs_log("é.log", 10)
    assert r"\xe9.log" in command("report", ".", env=os.environ | {"PYTHONIOENCODING": "ascii"}).stdout


def test_only_an_earlier_report_is_replaced():
    log = Path(dlbs_log("a.log", 10))
    before = log.read_bytes()
    os.symlink("a.log", "link")
    os.mkdir("folder")
    for _ in range(2):
        report("a.log", "--csv", "r.csv", "--html", "r.html")
    for option, other in (("--csv", "r.html"), ("--html", "r.csv")):
        for name in ("a.log", "link", "folder", other):
            with pytest.raises(UsageError, match=r"is no \w+ report"):
                report("a.log", option, name)
    assert log.read_bytes() == before
    assert len(reported(".")["runs"]) == 1
