"""What a long run costs in memory and in speed. DLIO_LONG_SECONDS sets another length than ten minutes."""

import json
import os
import subprocess
from contextlib import suppress
from statistics import median

import pandas
import psutil
import pytest

import dlio
from tests.support import BIN, generate

_SECONDS = float(os.environ.get("DLIO_LONG_SECONDS", "600"))
_MIB = 2**20


def _resident_bytes_each_second(keys):
    resident = []
    line = [BIN / "dlio", "run", *(f"{key}={value}" for key, value in keys.items())]
    with subprocess.Popen(line, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            resident.append(psutil.Process(process.pid).memory_info().rss)
            with suppress(subprocess.TimeoutExpired):
                process.wait(1)
    return resident


@pytest.mark.timeout(3 * _SECONDS + 60)
def test_ten_minutes_have_flat_memory_and_a_live_file_that_adds_up(benchmark, note, tmp_path):
    generate("npy", files=16, samples=1, size=4096, num_files_eval=2)
    keys = {
        "dataset.data_folder": "data",
        "train.duration": _SECONDS,
        "train.computation_time": 0.002,
        "workflow.evaluation": True,
        "evaluation.epochs_between_evals": 8,
        "workflow.checkpoint": True,
        "checkpoint.epochs_between_checkpoints": 8,
        "model.model_size_bytes": 4096,
        "monitor.prometheus_port": 0,
        "output.live": "live.csv",
    }
    resident = benchmark.pedantic(_resident_bytes_each_second, (keys,))
    result_file = tmp_path / "output" / "result.json"
    result = json.loads(result_file.read_text())
    rows = pandas.read_csv("output/live.csv")
    fifth = len(resident) // 5
    early = median(resident[fifth : 2 * fifth])
    late = median(resident[-fifth:])
    train = result["train"]
    note(
        f"{train['epoch_count']:,} epochs, {train['steps']:,} steps, {result['checkpoint']['count']:,} checkpoints, "
        f"{len(rows)} rows; resident {early / _MIB:.1f} MiB in the second fifth, {late / _MIB:.1f} MiB in the last; "
        f"result.json {result_file.stat().st_size / 1024:.0f} KiB"
    )
    assert result["status"] == "ok"
    assert late - early < 2 * _MIB
    assert rows["samples"].sum() == train["samples"]
    assert rows["evaluation_samples"].sum() == result["evaluation"]["samples"]
    assert rows["bytes_read"].sum() == result["io"]["bytes_read"] + result["evaluation"]["io"]["bytes_read"]
    assert rows["bytes_written"].sum() == result["checkpoint"]["bytes_written"]
    assert rows["seconds"].sum() == pytest.approx(_SECONDS, rel=0.1)


def test_what_the_live_figures_cost(benchmark, note):
    generate("tfrecord", files=8, samples=20_000, size=2048)
    plain = {"dataset.data_folder": "data", "reader": {"cache": "keep", "access": "indexed", "batch_size": 64}}
    plain["train.epochs"] = 8
    watched = plain | {"output.live": "live.csv", "monitor.prometheus_port": 0}

    def rate(keys):
        return dlio.run(dlio.load_workload(None, keys)).to_dict()["train"]["samples_per_second"]

    ratio = benchmark.pedantic(lambda: median(rate(watched) / rate(plain) for _ in range(5)))
    note(f"{ratio:12.2f} of the rate without them", ratio=ratio)
    assert ratio > 0.9
