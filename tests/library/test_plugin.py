"""The pytest plug-in and the examples, each in a process of its own."""

import json
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]
PLUGIN = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]["pytest11"]["dlio"]


def python(*words, **variables):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    environment = inherited | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"} | variables
    line = [sys.executable, *map(str, words)]
    return subprocess.run(line, env=environment, capture_output=True, text=True, timeout=200, check=False)


def pytest_with(*words, plugins=(PLUGIN, "pytest_benchmark.plugin"), **variables):
    Path("pytest.ini").touch()
    loading = [word for plugin in plugins for word in ("-p", plugin)]
    return python("-m", "pytest", "-c", "pytest.ini", "--basetemp", "base", *loading, *words, **variables)


def test_importing_it_is_light():
    done = python("-c", f"import sys, {PLUGIN}; print({{'numpy', 'pydantic', 'psutil'}} & set(sys.modules))")
    assert done.stdout == "set()\n", done.stderr


def test_the_regression_example_saves_its_figures():
    done = pytest_with(ROOT / "examples" / "regression", "--benchmark-only", "--benchmark-json", "saved.json")
    assert done.returncode == 0, done.stdout
    saved = json.loads(Path("saved.json").read_text())["benchmarks"]
    assert len(saved) == 3
    for one in saved:
        assert one["stats"]["rounds"] == (41 if "loader" in one["name"] else 3)
        assert one["extra_info"]["samples_per_second"] * one["stats"]["median"] > 255.99  # with its set-up
        assert {"au_percent", "bytes_per_second", "bound"} < set(one["extra_info"])
    assert not list(Path("base").rglob("*.npz"))
    assert not Path("output").exists()


SUITE = """
import os, pytest, dlio

def test_it(dlio_dataset, dlio_benchmark):
    keys = {"dataset.num_files_train": 2, "reader.cache": "keep", "storage.added_latency": os.environ.get("LATENCY")}
    assert dlio_dataset(None, keys).dataset.data_folder == dlio_dataset(None, keys).dataset.data_folder
    with pytest.raises(dlio.DlioError, match="lambda"):
        dlio_benchmark([1, 2])
    with pytest.raises(dlio.DlioError, match="for a loader"):
        dlio_benchmark(dlio_dataset(None, keys), steps=2)
    assert dlio_benchmark(dlio_dataset(None, keys), rounds=1).to_dict()["train"]["samples"] == 2
"""


RATIO_SUITE = """
import itertools, dlio
from dlio.library import pytest_plugin

def test_it(dlio_benchmark, benchmark, monkeypatch):
    seconds = itertools.cycle([3, 2, 30, 20])  # The machine becomes ten times slower, and then fast again.
    monkeypatch.setattr(pytest_plugin, "_timed", lambda result, _setup: (result, next(seconds)))
    dlio_benchmark(lambda: [[1]], beside=lambda: [[1]])
    assert list(benchmark.stats.stats.data) == [1.5] * 3
"""


def test_beside_a_reference_the_figure_is_their_ratio():
    Path("test_ratio.py").write_text(RATIO_SUITE)
    done = pytest_with("test_ratio.py")
    assert done.returncode == 0, done.stdout


def test_compare_fail_catches_slower_storage():
    Path("test_suite.py").write_text(SUITE)
    assert pytest_with("--benchmark-save=baseline").returncode == 0
    slower = pytest_with("--benchmark-compare", "--benchmark-compare-fail=median:20%", LATENCY="0.7")
    assert slower.returncode != 0
    assert "Performance has regressed" in slower.stdout + slower.stderr
    assert pytest_with("--benchmark-disable").returncode == 0


def test_without_pytest_benchmark_it_gives_the_install_command():
    Path("test_suite.py").write_text(SUITE)
    assert "pip install pytest-benchmark" in pytest_with(plugins=[PLUGIN]).stdout


def test_the_stress_example():
    done = python(ROOT / "examples" / "stress_loader.py")
    assert re.findall(r"^(\d) workers: AU \d+%", done.stdout, re.MULTILINE) == ["0", "2"], done.stderr
