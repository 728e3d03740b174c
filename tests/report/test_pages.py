import itertools
import json
import random
import re
from pathlib import Path

import numpy as np
import pypdfium2
import pytest
from scipy import ndimage, stats

import dlio
from dlio.compat.records import RECORD_TRANSLATOR
from dlio.errors import UsageError
from dlio.report.discovery import read_records
from dlio.report.one_run import one_run
from dlio.study import intervals
from dlio.units import format_rate, format_seconds
from tests.report.browser import PHONE, chromium, opened
from tests.report.support import DLI_HEADING, changed, dlbs_log, dli_row, mix, report, search, with_ranks, write

MARKUP = '</script><!--<img src=x onerror=alert(1)><a href="#">a</a>&lt;%{x}$1$'


@pytest.fixture(scope="module")
def browser():
    """Playwright keeps an event loop running, which other modules' tests cannot bear. So all browser tests are here."""
    with chromium() as browser:
        yield browser


@pytest.fixture
def page_of(browser):
    def open_report(*words, **device):
        report(*words, "--html", "page.html")
        return opened(browser, "page.html", **device)

    return open_report


@pytest.fixture(scope="module")
def sweep_page(result, tmp_path_factory):
    """Of 162 runs, with 4% of noise. Only tfrecord, threads and the batch size make a difference."""
    folder = tmp_path_factory.mktemp("sweep")
    noise = random.Random(1)
    grid = itertools.product(("hdf5", "npz", "tfrecord"), (1, 4, 16), (64 << 10, 1 << 20, 10 << 20), (8, 32, 128), "ab")
    for place, (kind, threads, size, batch, _) in enumerate(grid):
        rate = 1000 * (1.3 if kind == "tfrecord" else 1) * threads**0.5 * batch**0.1 * noise.lognormvariate(0, 0.04)
        keys = {"dataset.format": kind, "reader.read_threads": threads}
        keys |= {"reader.transfer_size": size, "reader.batch_size": batch}
        fields = {f"workload.{key}": value for key, value in keys.items()}
        fields |= {"train.samples_per_second": rate, "warnings": [f"Beware of {kind}."]}
        fields |= {"checkpoint.writes": []} if place else {}
        write(folder / f"run-{place:03}-x" / "result.json", changed(result, fields))
    report(folder, "--html", folder / "page.html")
    return folder / "page.html"


@pytest.fixture(scope="module")
def sweep_tab(browser, sweep_page):
    with opened(browser, sweep_page) as page:
        yield page


@pytest.fixture
def sweep(sweep_tab):
    """That page with no filter, loaded once."""
    sweep_tab.click("#clear")
    return sweep_tab


def cells(page, section):
    rows = f"#{section} tbody tr:not([hidden])"
    return page.eval_on_selector_all(
        rows, "rows => rows.map(row => [...row.cells].filter(cell => !cell.hidden).map(cell => cell.textContent))"
    )


def drawn(page, place, what="y"):
    return page.eval_on_selector_all(place, f"plots => plots.map(plot => plot.data.map(trace => trace.{what}))")


def choices(page):
    """Return the rows of each setting's table of gains, by its name and its baseline."""
    return page.eval_on_selector_all(
        ".choice:not([hidden])",
        """cards => Object.fromEntries(cards.map(card => [
            `${card.querySelector("b").textContent} ${card.querySelector("select").value}`,
            [...card.querySelectorAll("tbody tr")].map(row => [...row.cells].map(cell => cell.textContent)),
        ]))""",
    )


def middle_of(plot):
    plot.scroll_into_view_if_needed()
    box = plot.locator(".nsewdrag").bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def pointed_at(plot):
    """Return what the chart says where the pointer is."""
    plot.locator(".hoverlayer text").first.wait_for(state="attached")
    return " ".join(plot.locator(".hoverlayer text").all_text_contents())


def printed(page, paper):
    """Return the text of each sheet. Nothing may reach into the margin, or have been shrunk to fit."""
    texts = []
    document = pypdfium2.PdfDocument(page.pdf(format=paper))
    for sheet in document:
        text = sheet.get_textpage()
        boxes = [text.get_rect(place) for place in range(text.count_rects())]
        assert max(right for _, _, right, _ in boxes) < sheet.get_width() - 30
        texts.append(text.get_text_bounded())
    ink = document[0].render(scale=0.5).to_numpy()
    assert ink.mean() > 220
    document.close()
    return texts


def assert_fits(page):
    """Nothing makes the page wider than the screen, and no chart's label is cut."""
    assert page.evaluate("document.documentElement.scrollWidth") == page.viewport_size["width"]
    cut = """labels => labels.filter(label => {
        const own = label.getBoundingClientRect();
        const chart = label.closest(".plot").getBoundingClientRect();
        return own.width && (own.left < chart.left - 1 || own.right > chart.right + 1 || own.bottom > chart.bottom + 1);
    }).map(label => label.textContent)"""
    assert page.eval_on_selector_all(".plot :is(.cartesianlayer, .infolayer) text", cut) == []


def test_a_run(page_of, result):
    with page_of(write("result.json", with_ranks(result, 3))) as page:
        _, *headings = page.locator("h2").all_inner_texts()
        assert page.locator("section:first-of-type p").inner_text() == result["verdict"]["text"]
        assert headings == [
            *("Where the time went", "Over time", "Latency", "Ranks", "Checkpoints", "Monitor", "Workload", "System")
        ]
        assert page.locator("figure").count() == page.locator("figure:has(.trace, .shares)").count() >= 15
        rates, _, queue = drawn(page, "#over_time .js-plotly-plot")
        assert (rates[0], queue[0]) == (result["timeline"]["samples_per_second"], result["timeline"]["queued_batches"])
        shares = page.locator("#time figure:first-child .shares span:last-of-type").all_inner_texts()
        assert sum(float(share.partition("%")[0]) for share in shares) == pytest.approx(100, abs=0.5)
        assert [sum(bins) for (bins,) in drawn(page, "#latency .js-plotly-plot")] == pytest.approx([100] * 3, rel=1e-4)
        assert drawn(page, "#ranks .js-plotly-plot")[0][1] == [0, 0.01, 0.02]
        rows = page.locator("#checkpoints ~ .scroll tbody tr").all_inner_texts()
        writes, _ = (row.split("\t") for row in rows)  # An fsync too, and no restore.
        spread = result["checkpoint"]["write_request_seconds"]
        assert writes[0].startswith("A write request")
        assert writes[1:] == [format_seconds(spread[name]) for name in ("mean", "p50", "p99", "max")]
        each = [
            [one["name"], format_seconds(one["seconds"]), format_rate(one["bytes_per_second"])]
            for one in result["checkpoint"]["writes"]
        ]
        assert [[row[0], *row[2:4]] for row in cells(page, "each-checkpoint")] == each
        assert re.search(r"dataset.record_length_bytes\s4 KiB", page.inner_text("main"))

        text = "\n".join(printed(page, "A4"))
        for part in (*headings, "Seconds of the whole run", each[-1][0], "mpiexec -n 3 dlio run", "train.seed"):
            assert part in text
        assert not page.locator("#repeat").get_attribute("open")
        assert_fits(page)


def test_charts_give_values_with_units_at_any_zoom(page_of, result):
    bins = [[1e-5 * 1.2**step, 1e-5 * 1.2 ** (step + 1), 100 - step] for step in range(50)]
    with page_of(write("result.json", changed(with_ranks(result, 300), {"io.read_histogram": bins}))) as page:
        for plot in page.locator(".plot").all():
            page.mouse.move(*middle_of(plot))
            assert re.search(
                r"\d( (samples/s|[KMG]iB|batches|s\b)|%)", pointed_at(plot).partition(":")[2] or pointed_at(plot)
            )

        reads = page.locator("#latency .plot").first
        x, y = middle_of(reads)
        whole = reads.locator(".xtick text:not(:empty)").all_text_contents()
        for _ in range(3):
            page.mouse.move(x - 20, y)
            page.mouse.down()
            page.mouse.move(x + 20, y, steps=3)
            page.mouse.up()
            page.mouse.move(x, y, steps=2)
            ticks = reads.locator(".xtick text:not(:empty)").all_text_contents()
            assert ticks != whole
            assert len(ticks) >= 2
            assert all(re.fullmatch(r"[\d.]+ [mu]s", tick) for tick in ticks)
            assert re.search(r"[mu]s to [\d.]+ [mu]s:\d+, or [\d.]+%", pointed_at(reads))
            page.wait_for_timeout(350)  # Sooner, the next drag would count as a double click.
        page.mouse.dblclick(x, y)
        assert reads.locator(".xtick text:not(:empty)").all_text_contents() == whole

        ranks = page.locator("#ranks .plot").first
        for key in ("End", *"++++++++", "End"):
            ranks.press(key)
        assert re.match(r"Rank: 299, .*Stall : 0.05 s", page.text_content("#spoken"))
        assert all(tick.isdecimal() for tick in ranks.locator(".xtick text:not(:empty)").all_text_contents())


def test_a_phone_scrolls_past_charts_and_taps_them_in_the_dark(page_of, result):
    with page_of(write("result.json", with_ranks(result, 3)), **PHONE, color_scheme="dark") as page:
        assert_fits(page)
        assert page.eval_on_selector_all(".scroll", "boxes => boxes.every(box => box.scrollWidth <= box.clientWidth)")
        plot = page.locator("#over_time .plot").first
        x, y = middle_of(plot)
        page.touchscreen.tap(x, y)
        assert "samples/s" in pointed_at(plot)
        before = page.evaluate("scrollY")
        shown = plot.evaluate("plot => plot.layout.xaxis.range")
        finger = page.context.new_cdp_session(page)
        for step in range(8):
            point = {"x": x + 6 * step, "y": y - 20 * step}
            finger.send(
                "Input.dispatchTouchEvent", {"type": "touchMove" if step else "touchStart", "touchPoints": [point]}
            )
        finger.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
        page.wait_for_function(f"() => scrollY > {before} + 50")
        assert plot.evaluate("plot => plot.layout.xaxis.range") == shown

        backgrounds = "plot => [plot.layout.paper_bgcolor, getComputedStyle(plot.closest('section')).backgroundColor]"
        assert plot.evaluate(backgrounds) == ["rgb(26, 32, 41)"] * 2
        assert "Over time" in "".join(printed(page, "Letter"))
        assert plot.evaluate(backgrounds) == ["rgb(26, 32, 41)"] * 2
        page.emulate_media(color_scheme="light")
        page.wait_for_function("plot => plot.layout.paper_bgcolor == 'rgb(255, 255, 255)'", arg=plot.element_handle())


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
        assert list(choices(page)) == ["Precision float16", "Accelerators 1"]
        assert cells(page, "best")[0] == ["400.00", "float16", "10"]
        assert cells(page, "curves")[0] == [" 1", "float16", "90.00 (2)", "128.00", "400.00"]
        assert drawn(page, "#chart") == [[[90, 128, 400], [40, 64, 200], [90, 180, 900]]]
        for expected in ([40, 64, 80, 100, 128, 200, 400], [400, 200, 128, 100, 80, 64, 40]):
            page.click("#runs button:has-text('Throughput')")
            assert [row[3] for row in cells(page, "runs")] == [*(f"{rate}.00" for rate in expected), "-"]
        page.select_option("[name='model.precision']", "float32")
        page.select_option("#figure", "Batch time (ms)")
        assert (page.inner_text("#count"), drawn(page, "#chart")) == ("3 of 8", [[[100, 125, 200]]])
        assert cells(page, "best")[0] == ["100.00", "float32", "1"]
        assert choices(page) == {
            "Accelerators 1": [
                ["2", "noise unknown", "-", "one run each, +25.0% apart"],
                ["10", "noise unknown", "-", "one run each, +100.0% apart"],
            ]
        }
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
        assert MARKUP in page.locator("#chart .ytick").all_text_contents()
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
        assert row[1] == line[2]
        assert float(row[-4]) == pytest.approx(float(line[-1]), abs=0.006) if line[-1].isascii() else row[-4] == "-"


@pytest.mark.parametrize("paper", ["A4", "Letter"])
def test_a_printed_sweep_has_every_row_under_its_headings(sweep, paper):
    rows = cells(sweep, "runs")
    sheets = printed(sweep, paper)
    text = "\n".join(sheets)
    assert len(rows) == 162
    for row in rows:
        assert " ".join(row[:6]) in text
        assert text.count(row[-1]) >= 1
    assert all("Path" in sheet for sheet in sheets if sheet.count("result.json") > 1)
    assert "global_epoch2_step16" in text
    assert cells(sweep, "runs") == rows
    assert_fits(sweep)


def test_a_printed_chart_and_its_legend_have_their_colours_and_name_the_filters(sweep):
    sweep.select_option("[name='reader.read_threads']", "4")
    sweep.select_option("[name='reader.transfer_size']", "1 MiB")
    document = pypdfium2.PdfDocument(sweep.pdf(format="A4"))
    pixels = document[0].render(scale=2, rev_byteorder=True).to_numpy()[..., :3].astype(int)
    text = document[0].get_textpage().get_text_bounded()
    document.close()
    assert "Showing 18 of 162 runs, where Read threads is 4 and reader.transfer_size is 1 MiB." in text
    for colour in ((0x2F, 0x6F, 0xD0), (0xE0, 0x70, 0x2B), (0x2A, 0x9D, 0x78)):
        marked = (abs(pixels - colour) <= 2).all(-1)
        swatch = np.ones((12, 12))  # larger than a curve's points
        assert ndimage.binary_erosion(marked, swatch).any()
        assert marked[:, int(0.85 * marked.shape[1]) :].any()  # the end of a curve


def test_the_state_is_in_the_address_and_everything_follows_it(sweep):
    def shown():
        menus = sweep.eval_on_selector_all("select, #search", "menus => menus.map(menu => menu.value)")
        return menus, sweep.inner_text("main")

    whole = shown()
    sweep.select_option("[name='dataset.format']", "npz")
    one_step = shown()
    sweep.fill("#search", "10MiB")
    sweep.select_option("#axis", "Read threads")
    sweep.select_option("[name='baseline.reader.read_threads']", "4")
    sweep.click("#runs button:has-text('Throughput')")
    filtered = shown()
    assert sweep.inner_text("#count") == "18 of 162"
    assert sweep.locator("#warnings li").all_inner_texts() == ["Beware of npz. (18 runs)"]
    assert list(choices(sweep)) == ["Batch 8", "Read threads 4"]
    assert "reader.transfer_size10 MiB" in sweep.text_content("#common")
    assert not sweep.is_visible("#each-checkpoint")
    assert "tfrecord" not in "".join(sweep.locator("section:not(#filters)").all_inner_texts())

    sweep.goto("about:blank")
    sweep.go_back()
    sweep.wait_for_selector("body[aria-busy=false]")
    assert shown() == filtered
    sweep.click("#clear")
    assert shown() == whole
    assert not sweep.url.partition("#")[2]
    sweep.evaluate("history.go(-5)")
    sweep.wait_for_selector("#count:text-is('54 of 162')")
    assert shown() == one_step

    sweep.evaluate("location.hash = 'where.dataset.format=<b>gone&sort=gone&judge=gone&axis=__proto__'")
    sweep.wait_for_selector("#no-runs")
    assert sweep.input_value("[name='dataset.format']") == "<b>gone"


def test_only_real_gains_are_clear_and_their_intervals_hold_the_truth(sweep):
    truths = {("Format hdf5", "tfrecord"): 30, ("Read threads 1", "4"): 100, ("Read threads 1", "16"): 300}
    truths |= {("Batch 8", "32"): 100 * (4**0.1 - 1), ("Batch 8", "128"): 100 * (16**0.1 - 1)}
    found = {(name, row[0]): row[1:] for name, rows in choices(sweep).items() for row in rows}
    assert [value for name, value in found if name == "reader.transfer_size 64 KiB"] == ["1 MiB", "10 MiB"]
    assert len(found) == 8
    for choice, (gain, interval, basis) in found.items():
        low, high = (float(end.replace("\u2212", "-").rstrip("%")) for end in interval.split(" to "))
        assert low < truths.get(choice, 0) < high < low + 0.06 * (100 + low)
        assert gain.endswith("%, better") if choice in truths else gain == "no clear difference"
        assert basis.startswith("108 runs in 27 pairs")


def test_the_intervals_are_those_of_dlio_compare(sweep):
    noise = random.Random(0)

    def interval(pairs, tested):
        figure = {"sign": 1, "unit": ""}
        return sweep.evaluate(
            "([pairs, figure, n]) => judge(estimate(pairs, figure), figure, n).interval", [pairs, figure, tested]
        )

    for counts in (
        [(1, 2)],
        [(2, 2)],
        [(2, 5)],
        [(40, 30)],
        [(2, 2), (3, 4), (1, 3)],
        [(1, 1)] * 2,
        [(1, 1), (2, 2)] * 9,
    ):
        pairs = [
            [[mean * noise.lognormvariate(0, 0.002) for _ in range(n)] for mean, n in zip((10, 12), sizes, strict=True)]
            for sizes in counts
        ]
        ratios = [stats.gmean(b) / stats.gmean(a) for a, b in pairs]
        error = (
            intervals.of_mean(ratios)
            if (1, 1) in counts
            else intervals.of_sum([intervals.of_ratio(*pair) for pair in pairs], 1 / len(pairs))
        )
        for tested in (1, 7):
            reaches = np.log(np.array(interval(pairs, tested)) / stats.gmean(ratios))
            half_width = error.half_width(0.05 / tested)
            assert reaches == pytest.approx([-half_width, half_width], rel=1e-3)


def test_the_keyboard_reaches_everything(sweep):
    sweep.focus("#search")
    sweep.keyboard.type("hdf5")
    for key in ("Tab", "Tab", "Tab", "ArrowDown", "ArrowDown"):
        sweep.keyboard.press(key)
    assert sweep.inner_text("#showing") == "Showing 18 of 162 runs, where Batch is 32 and the row has \u201chdf5\u201d."
    reached = []
    while not reached or not reached[-1].startswith("Throughput"):
        sweep.keyboard.press("Tab")
        focused = sweep.locator(":focus")
        name = focused.evaluate("own => own.id || (own.matches('button') ? own.textContent : '')")
        assert focused.evaluate("own => getComputedStyle(own).outlineStyle") != "none"
        assert len(reached) < 40
        reached.append(name)
        if name == "chart":
            sweep.keyboard.press("ArrowRight")
            assert re.match(r"[\d,.]+ samples/s", sweep.text_content("#spoken"))
            whole = sweep.locator("#chart .ytick text").all_text_contents()
            sweep.keyboard.type("+++")
            assert "0" not in sweep.locator("#chart .ytick text").all_text_contents()
            sweep.keyboard.press("Escape")
            assert sweep.locator("#chart .ytick text").all_text_contents() == whole
    assert {"clear", "axis", "chart"} <= set(reached)
    sweep.keyboard.press("Enter")
    rates = [float(row[5].replace(",", "")) for row in cells(sweep, "runs")]
    assert rates == sorted(rates)


def test_a_sweep_fits_a_phone(browser, sweep_page):
    with opened(browser, sweep_page, **PHONE) as page:
        for axis in ("Format", "reader.transfer_size"):
            page.select_option("#axis", axis)
            assert_fits(page)
        assert page.eval_on_selector_all(".scroll", "boxes => boxes.every(box => box.scrollWidth <= box.clientWidth)")
        assert page.locator("#chart .xtick text:not(:empty)").all_text_contents() == ["64 KiB", "1 MiB", "10 MiB"]
        assert page.eval_on_selector_all(".scroll", "boxes => boxes.every(box => box.scrollHeight <= box.clientHeight)")


def test_the_page_for_a_buyer_opens_with_the_answers(page_of, result):
    write("offer/result.json", result)
    write("offer/capacity.json", search(result, MARKUP, accelerators=24))
    write("offer/capacity.1.json", search(result, "chat", users=40))
    with page_of("offer") as page:
        assert page.locator("main > :nth-child(3) .answer").all_inner_texts() == ["24 accelerators", "40 users"]
        assert page.locator("#answers h2").all_inner_texts() == [MARKUP, "chat"]
        assert drawn(page, "#curve-1 .plot", "x")[0] == [[8, 24, 32]] * 2
        assert drawn(page, "#curve-1 .plot")[0] == [[99, 95, 70], [90] * 3]
        assert drawn(page, "#curve-2 .plot")[0] == [[500, 1500], [1000] * 2]
        assert len(cells(page, "checkpoint-times")) == 2
        assert "8 \u00d7 NVIDIA H100, driver 570" in page.inner_text("#system")
        assert "vers=4.2, nconnect=16" in page.inner_text("#system")
        assert "4.10" in page.inner_text("#labels")
        assert "Mind the gap." in page.inner_text("#limits")
        assert page.locator("#commands pre").count() == 3
        assert len(cells(page, "runs")) == 1
        sheets = printed(page, "Letter")
        assert "24 accelerators" in sheets[0]
        assert "mpiexec -n 8 dlio capacity" in "".join(sheets)
        page.set_viewport_size(PHONE["viewport"])
        page.wait_for_function("() => [...charts.keys()].every(plot => plot.layout.width < 360)")
        assert_fits(page)


def test_a_mix_opens_with_its_slowdowns_which_follow_the_filters(page_of, result):
    with page_of(write("mix.json", mix(result))) as page:
        assert cells(page, "neighbours") == [
            ["serve, run 2", "Samples", "200.0/s", "150.0/s", "25.0%"],
            ["save, run 4", "Samples", "200.0/s", "150.0/s", "25.0%"],
        ]
        page.select_option("[name='mix.tenant']", "save")
        assert [row[0] for row in cells(page, "neighbours")] == ["save, run 4"]
        assert "mix.json: The cores were busy. (runs 3, 4)" in page.locator("#warnings li").all_inner_texts()
