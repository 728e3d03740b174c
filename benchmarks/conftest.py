"""Each benchmark times dlio, and its peer straight after, so that the ratio comes from one run."""

import os
import shutil
import statistics
import time

import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

ROUNDS = 5
_lines = []


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    shutil.rmtree(tmp_path)  # pytest would keep these gigabytes for several runs


@pytest.fixture
def note(request, benchmark):
    """Add a line to the closing table, and its figures to what --benchmark-save stores."""

    def add(text, **figures):
        benchmark.extra_info.update(figures)
        _lines.append(f"{request.node.name.removeprefix('test_'):44}{text}")

    return add


@pytest.fixture
def beside(benchmark, note):
    """Time `ours` and `peer`, which each do `amount` of `unit` a call."""

    def compare(ours, peer_name, peer, amount, unit):
        benchmark.pedantic(ours, rounds=ROUNDS, warmup_rounds=1)
        times = []
        for _ in range(ROUNDS + 1):
            start = time.perf_counter()
            peer()
            times.append(time.perf_counter() - start)
        rate = amount / benchmark.stats["median"]
        peer_rate = amount / statistics.median(times[1:])
        note(f"{rate:12,.0f} {unit}/s {rate / peer_rate:6.1f}x {peer_name}", rate=rate, peer_rate=peer_rate)

    return compare


def pytest_terminal_summary(terminalreporter):
    terminalreporter.section("dlio beside its peers")
    for line in _lines:
        terminalreporter.line(line)
