"""Each benchmark times dlio, and its peer straight after, so that the ratio comes from one run."""

import operator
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
    """Time `ours` and `peer`, which each do `amount` of `unit` a call. They take turns, since a host's speed drifts."""

    def compare(ours, peer_name, peer, amount, unit):
        peer_seconds = []

        def time_peer():
            start = time.perf_counter()
            peer()
            peer_seconds.append(time.perf_counter() - start)

        benchmark.pedantic(ours, setup=time_peer, rounds=ROUNDS, warmup_rounds=1)
        ratio = statistics.median(map(operator.truediv, peer_seconds[1:], benchmark.stats["data"]))
        rate = amount / benchmark.stats["median"]
        note(f"{rate:12,.0f} {unit}/s {ratio:6.1f}x {peer_name}", rate=rate, peer_rate=rate / ratio)

    return compare


def pytest_terminal_summary(terminalreporter):
    terminalreporter.section("dlio beside its peers")
    for line in _lines:
        terminalreporter.line(line)
