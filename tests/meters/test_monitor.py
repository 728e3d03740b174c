import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import psutil
import pytest

import dlio
from dlio.meters.monitor import Series
from tests.support import answer, generate, run, summary_of

STEPS = ("reader.data_loader=synthetic", "dataset.num_files_train=2", "monitor.frequency=0.05")


def integral(host, name):
    return float(np.dot(np.diff([0, *host["seconds"]]), host[name]))


@pytest.mark.parametrize("count", [1, 8, 9, 16, 17, 1000])
def test_a_long_series_keeps_its_integral_and_its_peak(count):
    random = np.random.default_rng(count)
    series = Series(8)
    spans = random.uniform(0.5, 2, count)
    rates = random.uniform(1e6, 1e9, count)
    sizes = random.integers(1, 9e9, count)
    for number, (span, rate, size) in enumerate(zip(spans.tolist(), rates.tolist(), sizes.tolist(), strict=True)):
        series.add(span, {"bytes_per_second": rate, "a_bytes": size, "never": None, "once": None if number else 5})
    columns = series.columns()
    assert min(count, 5) <= len(columns["seconds"]) == -(-count // series.samples_per_point) <= 8
    assert integral(columns, "bytes_per_second") == pytest.approx(spans @ rates, rel=1e-3)
    assert max(columns["a_bytes"]) == sizes.max()
    assert columns["never"] is None
    assert columns["once"] == [5] + [None] * (len(columns["seconds"]) - 1)


def test_one_sampler_counts_all_the_ranks_of_its_host():
    keys = ("dataset.num_samples_per_file=10", "train.compute=busy", "train.computation_time=0.1")
    result = answer("run", *STEPS, *keys, ranks=2)
    (host,) = result["monitor"]
    assert host["host"] == result["per_rank"][0]["host"]
    assert {len(series) for series in host.values() if isinstance(series, list) and series != host["gpus"]} == {
        len(host["seconds"])
    }
    assert 5 <= len(host["seconds"]) <= host["seconds"][-1] / 0.05 + 1
    assert integral(host, "process_cpu_percent") / 100 > 0.8 * sum(rank["cpu_seconds"] for rank in result["per_rank"])
    assert integral(host, "process_cpu_percent") / 100 < 2.1 * host["seconds"][-1] + 0.1
    resident = sum(rank["peak_rss_bytes"] for rank in result["per_rank"])
    assert max(host["process_resident_bytes"]) == pytest.approx(resident, rel=0.1)
    assert 0 < max(percent or 0 for percent in host["cpu_percent"]) <= 100


def test_the_disks_show_what_a_short_run_read(direct_reads):
    generate(samples=8, size=1 << 20)
    result = run(reader={"odirect": True}, monitor={"frequency": 3600})
    if not result["system"][0]["data"]["scheduler"]:
        pytest.skip("this folder is not on a disk")
    (host,) = result["monitor"]
    assert len(host["seconds"]) == 1
    assert integral(host, "disk_read_bytes_per_second") > 0.95 * (16 << 20)


def test_the_series_count_a_dataloaders_workers():
    generate("npz", samples=4)
    keys = {"access": "indexed", "use_framework_loader": True, "read_threads": 2}
    result = run(reader=keys, train={"computation_time": 0.05}, monitor={"frequency": 0.05})
    assert max(result["monitor"][0]["process_virtual_bytes"]) > 2 * psutil.Process().memory_info().vms
    assert "a host's peaks: CPU" in summary_of(result)


def test_a_failed_run_keeps_its_series():
    generate()[1].write_bytes(b"damaged")
    with pytest.raises(dlio.DlioError):
        run(monitor={"frequency": 0.01})
    assert json.loads(Path("output/result.json").read_text())["monitor"][0]["process_resident_bytes"][0] > 0


def test_a_frequency_below_the_kernels_tick_is_refused():
    with pytest.raises(dlio.DlioError, match=r"monitor\.frequency.*at least 0\.01"):
        dlio.load_workload(None, {"monitor.frequency": 0.001})


FAKE_NVML = """
#include <string.h>
typedef unsigned long long size;
int nvmlInitWithFlags(int flags) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlSystemGetDriverVersion(char *text) { strcpy(text, "580.1"); return 0; }
int nvmlDeviceGetCount_v2(int *count) { *count = 2; return 0; }
int nvmlDeviceGetHandleByIndex_v2(int index, size *gpu) { *gpu = 1 + index; return 0; }
int nvmlDeviceGetName(size gpu, char *text) { strcpy(text, gpu == 1 ? "Whole" : "Split"); return 0; }
int nvmlDeviceGetMemoryInfo(size gpu, size *memory) { memory[0] = gpu << 35; return 0; }
int nvmlDeviceGetMemoryInfo_v2(size gpu, size *memory) { memory[4] = gpu << 20; return 0; }
int nvmlDeviceGetUtilizationRates(size gpu, int *rates) { rates[0] = 75; return gpu == 1 ? 0 : 3; }
int nvmlDeviceGetPowerUsage(size gpu, int *milliwatts) { *milliwatts = 250500; return 0; }
"""


@pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
def test_gpus_behind_a_stand_in_for_the_driver():
    """The second GPU does not support a question (error 3), and the library lacks a function."""
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", "libnvidia-ml.so.1"], input=FAKE_NVML.encode(), check=True
    )
    result = answer("run", *STEPS, "monitor.frequency=60", env=os.environ | {"LD_LIBRARY_PATH": os.getcwd()})
    split = {"name": "Split", "memory_bytes": 2**36, "power_limit_watts": None, "driver": "580.1"}
    assert result["system"][0]["gpus"] == [split | {"name": "Whole", "memory_bytes": 2**35}, split]
    assert result["monitor"][0]["gpus"] == [
        {"use_percent": [75], "memory_bytes": [2**20], "power_watts": [250.5]},
        {"use_percent": None, "memory_bytes": [2**21], "power_watts": [250.5]},
    ]


@pytest.mark.gpu
def test_the_gpus_are_those_of_nvidia_smi():
    query = ["nvidia-smi", "--query-gpu=name,memory.total,enforced.power.limit,driver_version", "--format=csv,nounits"]
    rows = [line.split(", ") for line in subprocess.check_output(query, text=True).splitlines()[1:]]
    found = answer("sysinfo", "--sources", "nvidiasmi")
    assert int(found["hw.nvidiasmi"]["Attached GPUs"]) == len(rows)
    for gpu, (name, mebibytes, watts, driver) in zip(found["system"][0]["gpus"], rows, strict=True):
        assert (gpu["name"], gpu["driver"]) == (name, driver)
        assert gpu["memory_bytes"] / 2**20 == pytest.approx(int(mebibytes), abs=1)
        assert gpu["power_limit_watts"] == (None if "N/A" in watts else pytest.approx(float(watts)))


@pytest.mark.gpu
def test_the_monitor_sees_a_gpu_go_from_idle_to_busy():
    keys = ("train.compute=model", "framework=pytorch", "model.name=resnet50", "model.device=cuda")
    sizes = ("reader.batch_size=64", "dataset.num_samples_per_file=3200", "dataset.record_length_bytes=150528")
    result = answer("run", *STEPS, *keys, *sizes)
    gpu = max(result["monitor"][0]["gpus"], key=lambda gpu: max(gpu["use_percent"]))
    assert gpu["use_percent"][0] < 50 < max(gpu["use_percent"]) <= 100
    assert max(gpu["memory_bytes"]) > gpu["memory_bytes"][0] + 2**30
    assert 1.2 * min(gpu["power_watts"]) < max(gpu["power_watts"]) < 2000
