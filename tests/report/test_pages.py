import json
from pathlib import Path

import pytest

import dlio
from dlio.compat.records import RECORD_TRANSLATOR
from dlio.errors import UsageError
from dlio.report.discovery import read_records
from dlio.report.one_run import one_run
from dlio.units import format_seconds
from tests.report.browser import chromium, opened
from tests.report.support import DLI_HEADING, changed, dlbs_log, dli_row, report, with_ranks, write

MARKUP = '</script><!--<img src=x onerror=alert(1)><a href="#">a</a>&lt;%{x}$1$'


@pytest.fixture(scope="module")
def page_of():
    with chromium() as browser:

        def open_report(*words):
            report(*words, "--html", "page.html")
            return opened(browser, "page.html")

        yield open_report


def cells(page, section):
    rows = f"#{section} tbody tr:not([hidden])"
    return page.eval_on_selector_all(rows, "rows => rows.map(row => [...row.cells].map(cell => cell.textContent))")


def drawn(page, place, what="y"):
    return page.eval_on_selector_all(place, f"plots => plots.map(plot => plot.data.map(trace => trace.{what}))")


def test_a_run(page_of, result):
    with page_of(write("result.json", with_ranks(result, 3))) as page:
        _, *headings = page.locator("h2").all_inner_texts()
        assert page.locator("section:first-of-type p").inner_text() == result["verdict"]["text"]
        assert headings == [
            *("Where the time went", "Over time", "Latency", "Ranks", "Checkpoints", "Monitor", "Workload", "System")
        ]
        assert page.locator("figure").count() == page.locator("figure:has(.trace)").count() >= 15
        rates, _, queue = drawn(page, "#over_time .js-plotly-plot")
        assert (rates[0], queue[0]) == (result["timeline"]["samples_per_second"], result["timeline"]["queued_batches"])
        (times,), _ = drawn(page, "#time .js-plotly-plot", "x")
        assert sum(times) == pytest.approx(
            result["train"]["seconds"] + result["checkpoint"]["blocked_seconds"], rel=0.01
        )
        assert [sum(bins) for (bins,) in drawn(page, "#latency .js-plotly-plot")] == pytest.approx([100] * 3, rel=1e-4)
        assert drawn(page, "#ranks .js-plotly-plot")[0][1] == [0, 0.01, 0.02]
        rows = page.locator("#checkpoints ~ * tbody tr").all_inner_texts()
        writes, _ = (row.split("\t") for row in rows)  # An fsync too, and no restore.
        spread = result["checkpoint"]["write_request_seconds"]
        assert writes[0].startswith("A write request")
        assert writes[1:] == [format_seconds(spread[name]) for name in ("mean", "p50", "p99", "max")]


def test_a_thousand_ranks_with_gpus_and_markup(page_of, result):
    host = {"host": MARKUP, "started": result["started"], "samples_per_point": 1, "seconds": [1, 2, 3]}
    hosts = [host | {"gpus": [{"power_watts": [watts, None, watts]}]} for watts in (100, 300)]
    fields = {"verdict.text": MARKUP, "warnings": [MARKUP], "workload.model.name": MARKUP, "monitor": hosts}
    fields["straggler"] = {"rank": 6, "host": MARKUP, "seconds": 1.0, "cause": "data"}
    with page_of(write("result.json", with_ranks(changed(result, fields), 1000))) as page:
        assert len(drawn(page, "#ranks .js-plotly-plot")[0][1]) == 1000
        assert drawn(page, "#monitor .js-plotly-plot") == [[[200, 200], [300, 300]]]
        assert page.inner_text("main").count(MARKUP) == 5
        assert page.title().startswith(MARKUP)


def test_an_older_result_has_its_epochs_drawn(page_of, result):
    def older(fields):
        return {k: v for k, v in fields.items() if k not in ("timeline", "monitor", "system") and "histogram" not in k}

    with page_of(write("result.json", json.loads(json.dumps(result), object_hook=older))) as page:
        rates = [epoch["samples_per_second"] for epoch in result["train"]["epochs"]]
        assert drawn(page, "#over_time .js-plotly-plot")[0] == [rates]
        assert "99th percentile" in page.inner_text("main")


def test_a_run_with_a_stuck_rank(page_of, result):
    lost = dict.fromkeys(("train", "io", "checkpoint", "per_rank", "timeline", "monitor"))
    with page_of(write("result.json", result | lost | {"status": "failed", "error": "rank 3 is stuck"})) as page:
        assert page.inner_text(".verdict").startswith("This run did not end well: failed\n\nrank 3 is stuck")


def test_a_stress_result_has_a_page():
    report(write("result.json", dlio.stress([[1], [2]], step_seconds=0).to_dict()), "--html", "page.html")
    assert "<h2>Workload</h2>" in Path("page.html").read_text()


@pytest.mark.parametrize("wrong", [None, "text", [None, "text", [0], {}], {"seconds": [1]}, float("nan")])
def test_any_field_may_be_wrong_and_is_then_named(result, wrong):
    refused = set()
    for name in set(result) - {"schema"}:
        path = write("result.json", result | {name: wrong})
        try:
            (record,), _ = read_records([path], RECORD_TRANSLATOR)
        except UsageError as error:
            refused.add(name)
            message = str(error)
            assert message.startswith(f"result.json is damaged: {name}")
        else:
            assert one_run(record)["title"]
    assert refused >= {"status", "ranks", "warnings"}


def test_figures_that_are_not_numbers_are_left_off_the_page(result):
    def spoiled(fields):
        return {name: float("nan") if isinstance(value, float) else value for name, value in fields.items()}

    report(write("result.json", json.loads(json.dumps(result), object_hook=spoiled)), "--html", "page.html")
    assert "<h2>Workload</h2>" in Path("page.html").read_text()


def test_many_runs_are_sorted_filtered_and_judged(page_of):
    for kind, gain in (("float32", 1), ("float16", 2)):
        for gpus, milliseconds in ((1, 100), (2, 125), (10, 200)):
            dlbs_log(f"{kind}_{gpus}.log", milliseconds / gain, gpus=gpus, **{"exp.dtype": kind})
    dlbs_log("repeat.log", 40, **{"exp.dtype": "float16"})
    dlbs_log("failed.log", None, gpus=2, **{"exp.dtype": "float16"})
    with page_of(".") as page:
        assert cells(page, "choices") == [
            ["Accelerators", "4.72\u00d7", "10", "2 of 2"],
            ["Precision", "2.00\u00d7", "float16", "3 of 3"],
        ]
        assert cells(page, "best")[0] == ["400.00", "float16", "10"]
        assert cells(page, "curves")[0] == ["", "float16", "90.00 (2)", "128.00", "400.00"]
        assert drawn(page, "#chart") == [[[90, 128, 400], [40, 64, 200], [90, 180, 900]]]
        for expected in ([40, 64, 80, 100, 128, 200, 400], [400, 200, 128, 100, 80, 64, 40]):
            page.click("#runs button:has-text('Throughput')")
            assert [row[2] for row in cells(page, "runs")] == [*(f"{rate}.00" for rate in expected), "-"]
        page.select_option("[name='model.precision']", "float32")
        page.select_option("#figure", "Batch time (ms)")
        assert (page.inner_text("#count"), drawn(page, "#chart")) == ("3 of 8", [[[100, 125, 200]]])
        assert cells(page, "best")[0] == ["100.00", "float32", "1"]
        page.fill("#search", "_10 LOG")
        assert [row[-1] for row in cells(page, "runs")] == ["float32_10.log"]
        page.fill("#search", "nothing")
        assert not page.is_visible("#curves")


def test_markup_in_many_runs_stays_text(page_of):
    rows = [dli_row(name, batch) for name in ("plain", MARKUP.replace(";", "")) for batch in (1, 2)]
    write("t.csv", "\n".join([DLI_HEADING, *rows]))
    dlbs_log("a.log", 1, model=MARKUP)
    with page_of(".") as page:
        assert MARKUP in page.inner_text("#runs")
        page.locator("#chart .point").first.hover(force=True)
        assert f"Model: {MARKUP}" in page.text_content("#chart .hovertext")
        page.select_option("#axis", "Model")
        assert MARKUP in page.locator("#chart .xtick").all_text_contents()
        assert not page.locator("img, #chart text a").count()


def test_dlis_own_table_has_all_of_its_rows(page_of, samples_folder):
    table = samples_folder / "dli" / "benchmark_table.csv"
    with page_of(table) as page:
        page.check("#more")
        rows = cells(page, "runs")
        assert page.locator("#runs td:visible", has_text="Object detection").count() == 36
    lines = [line.split(";") for line in table.read_text("cp1251").splitlines()[1:]]
    assert len(rows) == len(lines) == 162
    for row, line in zip(rows, lines, strict=True):
        assert row[0] == line[2]
        assert float(row[-4]) == pytest.approx(float(line[-1]), abs=0.006) if line[-1].isascii() else row[-4] == "-"
