"""`dlio serve` in Chromium on the same host: the list of 1,000 results, and what watching takes from a run."""

import time
from pathlib import Path
from statistics import fmean, median

import pandas
import psutil
import pytest

from tests.report.browser import chromium
from tests.report.support import changed, write
from tests.support import answer, generate
from tests.web.support import DESKTOP, end_jobs, served, visited

_TURN_SECONDS = 3
_TURNS = 8  # with the page in view, and as many without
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


def _cpu_seconds():
    """Of the server and the browser. A job is no child of theirs."""
    return sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children(recursive=True))


def test_what_watching_costs(benchmark, note):
    generate("tfrecord", files=8, samples=20_000, size=2048)
    write("busy.yaml", _BUSY_RUN)
    turns = {True: [], False: []}  # by whether it was watched: the start, the end and the CPU time of each

    def take_turns(page):
        for turn in range(2 * _TURNS):
            watches = turn % 4 in (0, 3)  # In this order, a steady drift cancels.
            page.evaluate(
                "(hidden) => Object.defineProperty(document, 'hidden', {value: hidden, configurable: true}) && 0",
                not watches,
            )
            start = pandas.Timestamp.now("UTC")
            cpu_before = _cpu_seconds()
            time.sleep(_TURN_SECONDS)
            turns[watches].append((start, pandas.Timestamp.now("UTC"), _cpu_seconds() - cpu_before))

    with chromium() as browser, served(".") as url, visited(browser, url, **DESKTOP) as page:
        try:
            page.click(".choice:has-text('busy.yaml')")
            page.click("button:text-is('Run')")
            page.wait_for_selector("figure:not([hidden])")
            benchmark.pedantic(take_turns, (page,))
        finally:
            end_jobs(".")
    rows = pandas.read_csv(next(Path(".dlio-jobs").glob("*/live.csv")), parse_dates=["time"])
    second = pandas.Timedelta(seconds=1)

    def rate(start, end, _cpu):
        return rows[rows["time"].between(start + second, end)]["samples_per_second"].mean()

    ratios = [rate(*watched) / rate(*alone) for watched, alone in zip(turns[True], turns[False], strict=True)]
    error = pandas.Series(ratios).sem()
    cores = fmean(cpu for *_, cpu in turns[True]) / _TURN_SECONDS
    text = f"{fmean(ratios):.3f} +- {error:.3f} of the unwatched rate; server and browser take {cores:.1%} of a core"
    note(text, ratio=fmean(ratios), cores=cores)
    assert fmean(ratios) + 2 * error > 0.98
