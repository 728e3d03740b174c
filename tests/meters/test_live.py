"""The figures of a run under way: the live file, Prometheus, and the terminal's line."""

import csv
import shutil
import socket
import subprocess
import sys
import urllib.request
from pathlib import Path

import numpy as np
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from dlio._native.histogram import CELLS, Histogram
from dlio.errors import UsageError
from dlio.meters.intervals import Interval
from dlio.meters.prometheus import PrometheusServer
from tests.support import answer, command, generate, run, this_process

_DATA = "dataset.data_folder=data"


def _sums(path="output/live.csv"):
    return pandas.read_csv(path).sum(numeric_only=True)


@given(st.lists(st.floats(0, 100)), st.lists(st.floats(0, 100), min_size=1))
def test_a_difference_of_histograms_is_the_histogram_of_what_came_between(before, between):
    running = Histogram()
    cells = np.zeros((2, CELLS), np.int64)
    for times, row in zip((before, between), cells, strict=True):
        for seconds in times:
            running.add(seconds)
        running.add_to(row)
    gained = Histogram.of_cells(cells[1] - cells[0])
    assert gained.count == len(between)
    assert gained.total_ns / 1e9 == pytest.approx(sum(between), abs=1e-6)
    for share in (0.5, 0.99):
        expected = np.quantile(between, share, method="inverted_cdf")
        assert gained.quantile(share) == pytest.approx(expected, rel=1 / 128, abs=1e-9)


def test_cells_of_another_length_are_refused():
    with pytest.raises(ValueError, match="cells"):
        Histogram().add_to(np.zeros(CELLS - 1, np.int64))
    with pytest.raises(ValueError, match="cells"):
        Histogram.of_cells(np.zeros(CELLS - 1, np.int64))


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_rows_add_up_to_the_result(ranks, running_ranks):
    generate("npy", files=40, samples=1, num_files_eval=4)
    keys = ["train.duration=1.2", "train.computation_time=0.004", "output.live=live.csv", "workflow.evaluation=true"]
    keys += ["workflow.checkpoint=true", "model.model_size_bytes=64KiB", "checkpoint.num_checkpoints_read=1"]
    result = answer("run", _DATA, *keys, ranks=ranks, via=running_ranks if ranks > 1 else this_process)
    sums = _sums()
    ios = (result["io"], result["evaluation"]["io"])
    checkpoint = result["checkpoint"]
    assert sums["samples"] == result["train"]["samples"]
    assert sums["evaluation_samples"] == result["evaluation"]["samples"] > 0
    assert sums["bytes_read"] == sum(io["bytes_read"] for io in ios) + checkpoint["bytes_read"]
    assert sums["bytes_written"] == checkpoint["bytes_written"] > 0
    assert sums["finished_bytes"] == checkpoint["bytes_written"] + checkpoint["bytes_read"]
    assert sums["opens"] == sum(io["opens"] for io in ios) + checkpoint["opens"]
    assert sums["metadata_calls"] == sum(io["metadata_calls"] for io in ios)
    rows = pandas.read_csv("output/live.csv", parse_dates=["time"])
    assert len(rows) >= 2
    assert rows["time"].is_monotonic_increasing
    assert rows["seconds"].cumsum().tolist() == pytest.approx(rows["elapsed_seconds"].tolist(), abs=0.01)


def test_a_short_run_has_one_row_with_the_result_s_percentiles(engine):
    generate(files=4, samples=50)
    io = run(output={"live": "live.csv"}, reader={"access": "indexed"}, storage={"engine": engine})["io"]
    rows = pandas.read_csv("output/live.csv")
    assert rows["reads"].sum() == io["reads"] == 200
    if len(rows) == 1:
        assert rows["read_p99_seconds"][0] == pytest.approx(io["read_seconds"]["p99"], rel=0.01)


def test_generating_is_in_no_row():
    result = run(workflow={"generate_data": True}, dataset={"num_files_train": 2}, output={"live": "live.csv"})
    assert _sums()["bytes_written"] == 0
    assert _sums()["bytes_read"] == result["io"]["bytes_read"]


def test_an_earlier_live_file_is_kept_under_a_free_number():
    generate()
    run(output={"live": "live.csv"})
    first = Path("output/live.csv").read_bytes()
    Path("output/live.1.csv").write_text("mine")
    run(output={"live": "live.csv"})
    assert Path("output/live.1.csv").read_text() == "mine"
    assert Path("output/live.2.csv").read_bytes() == first != Path("output/live.csv").read_bytes()


@pytest.mark.parametrize("make", [lambda path: path.write_text("time,mine\n"), Path.touch, Path.mkdir])
def test_anything_else_at_that_path_is_refused_before_any_work(make, tmp_path):
    path = tmp_path / "notes.csv"
    make(path)
    before = path.stat()
    with pytest.raises(UsageError, match="not a live file"):
        run(workflow={"generate_data": True}, output={"live": str(path)})
    assert path.stat().st_mtime_ns == before.st_mtime_ns
    assert not Path("data").exists()


def test_a_full_disk_ends_the_live_file_and_not_the_run(monkeypatch):
    generate()
    real_open = Path.open
    monkeypatch.setattr(
        Path,
        "open",
        lambda path, *args, **keys: (
            real_open(Path("/dev/full"), "w") if path.name == "live.csv" else real_open(path, *args, **keys)
        ),
    )
    result = run(output={"live": "live.csv"})
    assert result["train"]["samples"] == 10
    assert [text for text in result["warnings"] if text.startswith("The live file is incomplete")]


@pytest.fixture
def last_scrape(monkeypatch):
    """What the server gave as the run ended, and the address that it listened on."""
    scraped = {}
    close = PrometheusServer.close

    def scrape_and_close(server):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(server.url) as response:
            scraped["text"] = response.read().decode()
        scraped["address"] = server._server.socket.getsockname()[0]
        close(server)

    monkeypatch.setattr(PrometheusServer, "close", scrape_and_close)
    return scraped


def test_prometheus_reads_the_figures_of_the_live_file_on_loopback(last_scrape):
    generate(files=4, samples=50)
    labels = {"array-name": 'a "b" \\ c', "firmware": "1.10"}
    output = {"live": "live.csv", "labels": labels}
    result = run(output=output, monitor={"prometheus_port": 0}, reader={"access": "indexed"})
    families = text_string_to_metric_families(last_scrape["text"])
    samples = [sample for family in families for sample in family.samples]
    values = {sample.name: sample.value for sample in samples}
    assert last_scrape["address"] == "127.0.0.1"
    assert values["dlio_samples_total"] == 200
    assert values["dlio_read_bytes_total"] == result["io"]["bytes_read"]
    assert values["dlio_read_seconds_count"] == values["dlio_reads_total"] == 200
    assert values["dlio_read_seconds_sum"] == pytest.approx(result["io"]["reading_seconds"])
    with open("output/live.csv") as file:
        last = list(csv.DictReader(file))[-1]
    assert values["dlio_read_bytes_per_second"] == pytest.approx(float(last["read_bytes_per_second"]), abs=1e-3)
    for sample in samples:
        if sample.name == "dlio_read_seconds_bucket":
            below = (count for _, high, count in result["io"]["read_histogram"] if high <= float(sample.labels["le"]))
            assert sample.value == sum(below)
        elif sample.name == "dlio_run_info":
            assert sample.labels == {"array_name": 'a "b" \\ c', "firmware": "1.10"}


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not installed")
def test_promtool_finds_no_fault(last_scrape):
    generate()
    run(monitor={"prometheus_port": 0})
    subprocess.run(["promtool", "check", "metrics"], input=last_scrape["text"], text=True, check=True)


def test_a_port_that_is_taken_is_refused_before_any_work():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(UsageError, match="prometheus_port"):
        run(workflow={"generate_data": True}, monitor={"prometheus_port": taken.getsockname()[1]})
    assert not Path("data").exists()


@pytest.mark.parametrize("length", ["train.duration=1.4", "train.total_training_steps=140"])
def test_the_terminal_shows_the_current_rate_and_p99(length, monkeypatch):
    generate(files=2, samples=5000, size=4000)
    monkeypatch.setattr("dlio.cli.terminal._FIRST_LINE_SECONDS", 1.2)
    keys = ("train.computation_time=0.01", "reader.access=indexed", "reader.queue_bytes=64KiB")
    stderr = command("run", _DATA, length, *keys, via=this_process).stderr
    assert " samples/s, read " in stderr
    assert "/s, p99 " in stderr


def test_the_guide_has_every_column():
    guide = (Path(__file__).parents[2] / "docs" / "long-runs.md").read_text()
    assert not [name for name in Interval._fields if f"`{name}`" not in guide]


def test_a_run_that_asks_for_none_of_this_imports_none_of_it():
    generate()
    script = (
        "import sys, dlio; dlio.run(dlio.load_workload(None, {'dataset.data_folder': 'data'})); print(*sys.modules)"
    )
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "dlio.meters.tally" in modules
    assert not {"dlio.meters.ticker", "dlio.meters.live_file", "prometheus_client", "pydantic"} & set(modules)


def test_a_live_file_cannot_take_a_result_s_name():
    with pytest.raises(UsageError, match="it is a CSV file"):
        run(output={"live": "result.json"})


def test_an_address_without_a_port_gets_a_warning():
    generate()
    warning = "monitor.prometheus_address has no effect: monitor.prometheus_port is unset."
    assert warning in run(monitor={"prometheus_address": "127.0.0.1"})["warnings"]
