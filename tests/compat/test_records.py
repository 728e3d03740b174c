import re
from pathlib import Path

import pytest

from dlio.compat.records import RECORD_TRANSLATOR
from dlio.report import discovery
from tests.report.support import DLI_HEADING, dlbs_log, dli_row, write

RATE = "train.samples_per_second"


def read_records(paths):
    return discovery.read_records(paths, RECORD_TRANSLATOR)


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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_a_dli_table_in_any_usual_encoding(encoding):
    Path("t.csv").write_text(f"{DLI_HEADING}\n{dli_row('größe')}\n", encoding)
    (record,), _ = read_records(["t.csv"])
    assert record.settings["model.name"] == "größe"
