import csv
import re
from pathlib import Path

import pytest

import dlio
from dlio.compat.dli import editing, tests_xml


def written(*each):
    """Each is a framework, a model's path, and other tags."""
    text = "".join(
        f"<Test><Model><Task>classification</Task><Name>net</Name><Precision>FP32</Precision><Path>{path}</Path></Model>"
        f"<FrameworkIndependent><InferenceFramework>{framework}</InferenceFramework><BatchSize>2</BatchSize>"
        "<IterationCount>6</IterationCount><TestTimeLimit>3</TestTimeLimit></FrameworkIndependent>"
        f"<FrameworkDependent>{''.join(f'<{tag}>{text}</{tag}>' for tag, text in tags.items())}"
        "</FrameworkDependent></Test>"
        for framework, path, tags in each
    )
    Path("tests.xml").write_text(f"<Tests>{text}</Tests>")
    return "tests.xml"


def rows(path):
    return list(csv.DictReader(Path(path).read_text(errors="replace").splitlines(), delimiter=";"))


def test_tests_run_and_give_the_table(cli):
    cli("convert", "sensor_net", "--output", "net.onnx")
    asynchronous = {"Mode": "Async", "AsyncRequestCount": 3, "Extension": ""}
    file = written(("OpenVINO_DLDT", ".", asynchronous), ("ONNX Runtime Python", "net.onnx", {}), ("TVM", "a", {}))
    Path("all.csv").write_text("mine")
    document = cli("sweep", "--config", file, "--table", "all.csv")
    table = rows("all.csv")
    first, second, third = table
    assert (table, Path("all.csv.1").read_text()) == (rows("sweep/table.csv"), "mine")
    assert [(row["Status"], row["Mode"]) for row in table] == [
        ("Success", "Async"),
        ("Success", "Sync"),
        ("Failed", "Sync"),
    ]
    assert first["Parameters"] == "Device: CPU, Iteration count: 6, Async request count: 3"
    assert (first["Input blob sizes"], third["FPS"]) == ("2x784", "")
    assert float(first["FPS"]) == pytest.approx(2 / float(first["Average time of single pass (s)"]), rel=0.02)
    assert float(second["FPS"]) == pytest.approx(2 / float(second["Latency"]), rel=0.02)
    assert [run["parameters"]["sweep.time_limit"] for run in document["runs"]] == [180] * 3
    assert cli("sweep", file, "--time-limit", 5, "--dry-run")["experiments"][0]["sweep.time_limit"] == 5
    assert document["runs"][2]["message"] == "dlio has no framework TVM."


def test_an_emulated_run_is_a_success_with_its_throughput():
    keys = {"reader.data_loader": "synthetic", "train.total_training_steps": 3}
    (run,) = dlio.sweep({"parameters": keys, "table": "all.csv"})["runs"]
    (row,) = rows("all.csv")
    assert (row["Status"], row["Latency"], row["FPS"]) == ("Success", "", f"{run['samples_per_second']:.3f}")


def test_a_report_reads_the_table_and_tells_its_rows_apart(cli):
    keys = {"reader.data_loader": "synthetic", "train.total_training_steps": 3}
    dlio.sweep({"parameters": keys, "variables": {"reader.read_threads": [2, "many"]}, "table": "all.csv"})
    assert [run["dli.reader_read_threads"] for run in cli("report", "all.csv")["runs"]] == [2, "many"]


@pytest.mark.parametrize(
    ("framework", "tags", "keys"),
    [
        (
            "TensorFlow",
            {"InputShape": "32 32 3", "ThreadCount": 2},
            {"model.input_shape": [32, 32, 3], "model.threads": 2},
        ),
        ("PyTorch", {"InputShape": "data0[1,3,8,8]", "Mean": 1}, {"model.input_shape": [3, 8, 8], "dli.Mean": "1"}),
        (
            "OpenVINO DLDT",
            {"Device": "GPU.1", "Mode": "async", "StreamCount": 4},
            {"model.device": "gpu:1", "model.requests": 4},
        ),
        ("PyTorch", {"Device": "NVIDIA_GPU"}, {"model.device": "cuda", "dli.mode": "sync"}),
        ("OpenVINO DLDT", {"Device": "MYRIAD"}, {"exp.status_msg": "dlio has no device MYRIAD."}),
    ],
)
def test_tags_become_keys(framework, tags, keys):
    (found,) = dlio.sweep(written((framework, "a.pt", tags)), dry_run=True)["experiments"]
    assert {key: found[key] for key in keys} == keys


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('<!DOCTYPE a [<!ENTITY b "c">]><Tests>&b;</Tests>', "DOCTYPE"),
        ('<!DOCTYPE a SYSTEM "a.dtd"><Tests/>', "DOCTYPE"),
        ("<Tests>&b;</Tests>", "undefined entity"),
        ("<Tests>", "not valid XML"),
        ("<Tests><Test><A><Mode>sync</Mode><Mode>async</Mode></A></Test></Tests>", "two values of Mode"),
        ("<Computers/>", "has no <Test>"),
        ("<Tests><Test/></Tests>", "test 1 of a.xml: it has no InferenceFramework"),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_xml_that_is_refused(text, words, encoding):
    Path("a.xml").write_text(text, encoding)
    with pytest.raises(dlio.DlioError, match=words):
        dlio.sweep("a.xml")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["OpenVINO_DLDT", "PyTorch", "TensorFlow", "ONNX_Runtime_Python"])
def test_the_samples_of_dli(samples_folder, cli, name):
    text = (samples_folder / f"dli/{name}.xml").read_text()
    path = "resnet18"
    if name in ("OpenVINO_DLDT", "ONNX_Runtime_Python"):
        cli("convert", "resnet18", "--output", path := "net.xml" if name == "OpenVINO_DLDT" else "net.onnx")
    Path("tests.xml").write_text(re.sub("(?<=Path>)/media/[^<]*", path, text))
    assert cli("sweep", "--config", "tests.xml")["status"] == "ok"
    table = rows("sweep/table.csv")
    assert list(table[0]) == list(rows(samples_folder / "dli/benchmark_table.csv")[0])
    assert [row["Mode"] for row in table] == ["Sync", "Async"][: text.count("<Test>")]
    assert all(float(row["FPS"]) > 0 for row in table)


def test_the_editor_offers_every_framework_that_runs():
    offered = {tests_xml._FRAMEWORKS[name.replace(" ", "").lower()] for name in editing.FRAMEWORK_TAGS}
    assert offered == set(tests_xml._FRAMEWORKS.values())
