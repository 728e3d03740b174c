"""`dlio report --html` on 1,000 runs and on 1,000 ranks: copies of one real result, with other settings."""

import itertools
import random
import statistics
import time
from pathlib import Path

import pytest

from benchmarks.conftest import ROUNDS
from tests.report.browser import chromium, opened
from tests.report.support import changed, with_ranks, write
from tests.support import answer, command

# From an action until the browser has painted its outcome.
_TIMED = """async () => {
  const start = performance.now();
  %s;
  await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
  return performance.now() - start;
}"""
_SORT = "runsHeadings[data.columns.indexOf(data.figures[0].key)].firstChild.click()"
_FILTER = "filters[0].menu.selectedIndex ^= 1; filters[0].menu.onchange()"


def _result():
    return answer("run", "demo", "monitor.frequency=0.05", "dataset.num_files_train=8")


def _measure(benchmark, note, path, **actions):
    benchmark.pedantic(command, ("report", path, "--html", "page.html"), rounds=ROUNDS)
    loads = []
    taken = {}
    with chromium() as browser:
        for _ in range(ROUNDS):
            start = time.perf_counter()
            with opened(browser, "page.html") as page:
                loads.append(time.perf_counter() - start)
                for name, action in actions.items():
                    taken.setdefault(name, []).extend(page.evaluate(_TIMED % action) for _ in range(2))
    size = Path("page.html").stat().st_size / 2**20
    load = statistics.median(loads)
    text = f"written in {benchmark.stats['median']:.2f} s, {size:.1f} MiB, drawn in {load:.2f} s"
    note(text + "".join(f", {name} {statistics.median(times):.0f} ms" for name, times in taken.items()), load=load)


def test_page_of_1000_runs(benchmark, note):
    result = _result()
    rates = random.Random(0)
    keys = ("workload.dataset.format", "workload.reader.read_threads", "workload.reader.batch_size", "accelerators")
    grid = itertools.product(("tfrecord", "npz", "hdf5", "csv"), *[(1, 2, 4, 8, 16)] * 3, range(2))
    for place, (*values, _repeat) in enumerate(grid):
        fields = dict(zip(keys, values, strict=True)) | {"train.samples_per_second": rates.uniform(1, 1000)}
        write(f"runs/{place}/result.json", changed(result, fields))
    _measure(benchmark, note, "runs", sort=_SORT, filter=_FILTER)


@pytest.mark.parametrize("ranks", [2, 1000])
def test_page_of_ranks(benchmark, note, ranks):
    result = with_ranks(_result(), ranks)
    result["monitor"] *= result["hosts"]
    _measure(benchmark, note, write("result.json", result))
