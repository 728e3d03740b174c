"""`dlio serve` in Chromium on the same host: the list of 1,000 results, and what watching takes from a run."""

import json
import time
from pathlib import Path
from statistics import fmean, median, stdev

import psutil
import pytest

from tests.report.browser import chromium
from tests.report.support import changed, write
from tests.support import answer, generate
from tests.web.support import DESKTOP, end_jobs, served, visited

_LOOK_SECONDS = 2  # The page looks so often.
_MOMENT_SECONDS = 0.3  # A look and its drawing take far less.
_PAIRS = 30
_SET_HIDDEN = "(value) => void Object.defineProperty(document, 'hidden', {value, configurable: true})"
# It reads from the page cache as fast as it can, so whatever takes a core from it shows.
_BUSY_RUN = "reader: {cache: keep, read_threads: 2, batch_size: 64}\ntrain: {duration: 600}\n"


@pytest.mark.parametrize("layout", ["folders", "sweep"])
def test_list_of_1000_results(benchmark, note, layout):
    result = answer("run", "demo", "monitor.frequency=0.05", "dataset.num_files_train=8")
    names = [f"{number:016x}" for number in range(1000)]
    for number, name in enumerate(names):
        write(f"study/runs/{name}/result.json", changed(result, {"workload.reader.batch_size": number + 1}))
        write(f"study/runs/{name}/summary.json", Path("output/summary.json").read_text())
        if layout == "sweep":
            run = {"version": 1, "id": name, "status": "ok", "parameters": {"reader.batch_size": number + 1}}
            write(f"study/runs/{name}/run.json", run)
    if layout == "sweep":
        write("study/sweep.json", {"version": 1, "variables": ["reader.batch_size"], "runs": names})

    def seconds_to_list(browser, url):
        start = time.perf_counter()
        with visited(browser, f"{url}#/results", **DESKTOP) as page:
            page.wait_for_selector(".listing tbody tr")
            seconds = time.perf_counter() - start
            assert page.inner_text(".toolbar").startswith("1,00")
        return seconds

    def first_and_second(browser):
        with served("study") as url:
            return seconds_to_list(browser, url), seconds_to_list(browser, url)

    with chromium() as browser:
        times = benchmark.pedantic(lambda: [first_and_second(browser) for _ in range(3)])
    first, second = map(median, zip(*times, strict=True))
    note(f"{first:.2f} s from a new server, {second:.2f} s again", first=first, second=second)
    assert first < 2


def _run_of(job):
    """Return the process that reads."""
    state = json.loads((job / ".state.json").read_text())
    return psutil.Process(state["pid"]).children(recursive=True)[-1]


def test_what_watching_costs(benchmark, note):
    """A run's rate drifts by more than 2% from second to second. So each look is set beside a moment without one."""
    generate("tfrecord", files=8, samples=20_000, size=2048)
    write("busy.yaml", _BUSY_RUN)

    def rate_during_a_look(page, run, *, hidden):
        page.evaluate(_SET_HIDDEN, hidden)
        before = run.io_counters().read_chars
        start = time.perf_counter()
        page.clock.run_for(1000 * _LOOK_SECONDS)
        time.sleep(_MOMENT_SECONDS - (time.perf_counter() - start))
        return (run.io_counters().read_chars - before) / (time.perf_counter() - start)

    def losses(page, run):
        found = []
        for pair in range(_PAIRS):
            order = (True, False) if pair % 2 else (False, True)
            rates = {hidden: rate_during_a_look(page, run, hidden=hidden) for hidden in order}
            found.append((rates[True] - rates[False]) / fmean(rates.values()) * _MOMENT_SECONDS / _LOOK_SECONDS)
            time.sleep(1 - 2 * _MOMENT_SECONDS)  # Each look then has a new row to draw.
        return found

    with chromium() as browser, served(".") as url, visited(browser, url, **DESKTOP) as page:
        looks = []
        try:
            page.clock.install()
            page.click(".choice:has-text('busy.yaml')")
            page.click("button:text-is('Run')")
            page.wait_for_selector("figure:not([hidden])")
            page.clock.pause_at(time.time() + 5)
            page.on("request", looks.append)
            found = benchmark.pedantic(losses, (page, _run_of(next(Path(".dlio-jobs").glob("0*")))))
        finally:
            end_jobs(".")
    loss = fmean(found)
    note(f"{loss:.2%} of the run's rate, with a standard error of {stdev(found) / len(found) ** 0.5:.2%}", loss=loss)
    assert len(looks) >= _PAIRS - 1
    assert loss < 0.02
