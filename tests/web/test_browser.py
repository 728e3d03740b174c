"""The application in Chromium. All tests share one server, and so each uses names of its own."""

import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from playwright.sync_api import expect as expect_at_once

import dlio
from tests.report.browser import PHONE, chromium
from tests.report.support import changed, search, with_ranks, write
from tests.support import answer, this_process
from tests.web.support import DESKTOP, ENDLESS, QUICK, end_jobs, served, visited

MARKUP = "<img src=x onerror=alert(1)>"
at_one_width = pytest.mark.parametrize("width", ["desktop"], indirect=True)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return tmp_path_factory.mktemp("study")


@pytest.fixture(scope="module")
def server(study):
    with chromium() as browser, pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", f"{study}-cache")
        with served(study) as url:
            yield browser, url


@pytest.fixture(scope="module", params=["desktop", "phone"])
def width(request):
    return request.param


@pytest.fixture(scope="module")
def tab(server, width):
    """The phone also has the dark theme."""
    with visited(*server, **(DESKTOP if width == "desktop" else PHONE | {"color_scheme": "dark"})) as page:
        yield page


@pytest.fixture
def page(tab, study, monkeypatch):
    monkeypatch.chdir(study)
    expect_at_once.set_options(timeout=120_000)
    tab.evaluate("location.hash = `#/start?${Date.now()}`")
    expect(tab, "main.start[aria-busy=false]").to_be_visible()
    yield tab
    end_jobs(study)
    assert_fits(tab)


def expect(page, selector):
    return expect_at_once(page.locator(selector))


def click(page, name):
    dialogs = page.locator("dialog")
    (dialogs.last if dialogs.count() else page).get_by_role("button", name=name, exact=True).click()


def save_as(page, name):
    click(page, "Save")
    page.get_by_label("File name").fill(name)
    click(page, "Save")
    expect(page, ".heading .badge.good").to_have_text("Saved")


def assert_fits(page):
    assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]


def test_a_newcomer_gets_a_verdict_on_their_own_data_with_the_keyboard_alone(page, tmp_path):
    for number in range(4):
        np.save(tmp_path / f"scan{number}.npy", np.ones((16, 256), np.float32))

    def tab_to(text):
        for _ in range(60):
            page.keyboard.press("Tab")
            if text in page.evaluate("(document.activeElement.labels?.[0] ?? document.activeElement).textContent"):
                return
        pytest.fail(f"the keyboard does not reach {text}")

    assert_fits(page)
    tab_to("Folder, file")
    page.keyboard.insert_text(str(tmp_path))
    page.keyboard.press("Enter")
    expect(page, ".preview").to_contain_text(re.compile("4 npy files.*Steps.*Memory.*Free space"))
    assert_fits(page)
    tab_to("Run")
    page.keyboard.press("Enter")
    expect(page, ".verdict h2").to_have_text(re.compile("kept busy|Bound by"))
    expect(page, ".tiles").to_contain_text("samples/s")


def test_the_plan_the_yaml_and_the_errors_follow_each_edit_and_a_reload_loses_none(page, width):
    page.get_by_role("button", name=re.compile("^demo")).click()
    batch = page.get_by_label("Batch size")
    batch.fill("many")
    expect(page, ".field:has([aria-invalid=true]) .error").to_contain_text("'many' for reader.batch_size")
    batch.fill("64")
    page.get_by_label("Search all keys").fill("page cache")
    page.get_by_label("reader.cache", exact=True).select_option("keep")
    page.get_by_label("Ranks", exact=True).fill("2")
    page.get_by_label("Epochs").fill("7")
    page.reload()  # before the last edits have been sent
    expect(page, ".preview").to_contain_text("7 epochs of 16 steps of 64 samples on 2 accelerators")
    expect(page, "textarea").to_have_value(re.compile("batch_size: 64\n  cache: keep"))
    page.locator("textarea").fill(page.locator("textarea").input_value().replace("epochs: 7", "epochs: 9"))
    expect_at_once(page.get_by_label("Epochs")).to_have_value("9")
    save_as(page, f"{width} demo.yaml")
    expect(page, ".command code").to_have_text(re.compile(f"mpiexec -n 2 .*dlio run '{width} demo.yaml'"))
    assert answer("plan", f"{width} demo.yaml", via=this_process)["train"]["steps"] == 9 * 32
    write(f"{width} demo.yaml", QUICK)
    batch.fill("8")
    click(page, "Save")
    expect(page, "dialog").to_contain_text("has changed since you opened it")
    click(page, "Cancel")
    assert Path(f"{width} demo.yaml").read_text() == QUICK


@at_one_width
def test_a_half_typed_folder_is_not_planned_and_the_text_follows_other_tabs(page, width):
    write(f"typed-{width}.yaml", QUICK)
    page.reload()
    page.locator(".choice", has_text=f"typed-{width}.yaml").click()
    page.get_by_label("Data folder").fill("half")
    expect(page, ".preview").to_contain_text("once you press Enter")
    page.keyboard.press("Enter")
    expect(page, ".preview").to_contain_text("Steps")
    address, _, draft = page.url.partition("#/draft?id=")
    page.request.post(f"{address}api/drafts/{draft}", data={"action": "set", "values": {"train.seed": "77"}})
    page.locator("textarea").focus()
    expect(page, "textarea").to_have_value(re.compile("seed: 77"))


@at_one_width
def test_the_filters_of_a_report_outlive_a_reload(page, width, result):
    for name in ("one", "two"):
        write(f"filtered-{width}/{name}/result.json", result)
    page.evaluate(f"location.hash = '#/report?path=filtered-{width}'")
    field = page.frame_locator("iframe").locator("body[aria-busy=false] #search")
    field.fill("two")
    expect_at_once(page).to_have_url(re.compile("filters=search"))
    page.reload()
    expect_at_once(field).to_have_value("two")


def test_a_run_is_watched_while_another_waits_and_stopped_with_its_result_kept(page, width):
    write(f"endless-{width}.yaml", ENDLESS)
    page.reload()
    page.locator(".choice", has_text=f"endless-{width}.yaml").click()
    click(page, "Run")
    expect(page, ".log").to_be_visible()
    page.go_back()
    click(page, "Run")
    expect(page, ".job .heading .badge").to_have_text("Waiting")
    click(page, "Cancel")
    expect(page, ".heading .badge").to_have_text("Cancelled")
    page.get_by_role("link", name="Runs").click()
    page.locator("li:has(.badge.info) a").click()
    expect(page, ".charts").to_contain_text(re.compile(r"\d samples/s.*Utilisation \(AU\).*now[\d.]+%"))
    expect(page, ".log").to_contain_text("A row for each second")
    click(page, "Stop")
    expect(page, ".verdict h2").to_have_text("Stopped early")
    expect(page, ".tiles").to_contain_text("samples/s")


def test_a_sweep_shows_its_experiments_before_it_runs(page, width):
    click(page, "New sweep")
    page.get_by_label("Search all keys").fill("odirect")
    click(page, "Vary reader.odirect")
    page.keyboard.insert_text("true, false")
    page.get_by_label("Repeats").fill("3")
    expect(page, ".preview tbody tr").to_have_count(12)
    click(page, "Remove reader.read_threads")
    save_as(page, f"sweep-{width}.yaml")
    planned = dlio.sweep(f"sweep-{width}.yaml", dry_run=True)
    assert (len(planned["experiments"]), planned["variables"]) == (6, ["reader.odirect"])


def test_dli_tests_take_a_model_from_a_list(page, width):
    click(page, "Models")
    page.get_by_label("Name", exact=True).fill(f"{width}{MARKUP}")
    save_as(page, f"models-{width}.xml")
    page.get_by_role("link", name="Set up").click()
    click(page, "Tests")
    click(page, "Add")
    expect(page, ".choice[aria-pressed=true]").to_contain_text("2. resnet50")
    page.get_by_label("Take a model from a list").select_option(label=f"{width}{MARKUP} (models-{width}.xml)")
    click(page, "Take the model")
    page.get_by_label("BatchSize").fill("2;4")
    click(page, "Make a test of each combination")
    expect(page, ".preview tbody tr").to_have_count(3)
    save_as(page, f"tests-{width}.xml")
    tests = ElementTree.parse(f"tests-{width}.xml").getroot()
    found = [(test.findtext("Model/Name"), test.findtext("*/BatchSize")) for test in tests]
    assert found == [("resnet50", "1"), (f"{width}{MARKUP}", "2"), (f"{width}{MARKUP}", "4")]


def test_a_mix_gives_the_slowdowns(page, width):
    write(f"tenant-{width}.yaml", f"{ENDLESS}output: {{folder: mixes}}\n")
    page.get_by_role("link", name="New mix").click()
    for number in (1, 2):
        page.get_by_label(f"Workload {number}").select_option(f"tenant-{width}.yaml")
    page.get_by_label("Duration").fill("soon" if width == "phone" else "0.3")
    click(page, "Run")
    if width == "phone":  # A mix takes six processes, so only one width runs it.
        expect(page, "main > .error").to_contain_text("'soon'")
        return
    expect(page, ".verdict").to_contain_text("The slowdown of each")
    expect(page, ".charts").to_contain_text("tenant-desktop-2")
    assert list(Path("mixes").glob("*/mix.json"))


def test_results_are_searched_labelled_compared_opened_and_downloaded(page, width, result):
    slow = {"train.samples_per_second": 1, "workload.reader.read_threads": 16, "workload.model.name": MARKUP}
    write(f"{width}/fast/result.json", with_ranks(result, 64))
    write(f"{width}/{MARKUP}/result.json", changed(with_ranks(result, 64), slow | {"started": "2099-01-01T00:00:00"}))
    write(f"{width}/search/capacity.json", search(result, "resnet50", accelerators=24))
    page.get_by_role("link", name="Results").click()
    page.get_by_label("Search the results").fill(f"{width}/ read_threads=16")
    expect(page, ".listing tbody a").to_have_text([f"{width}/{MARKUP}"])
    page.get_by_label("Search the results").fill(f"{width}/ 8 hosts")
    page.get_by_label("Kind").select_option("run")
    page.reload()
    page.get_by_label("Choose all that match").check()
    click(page, "Label")
    page.get_by_label("Name").fill("firmware")
    page.get_by_label("Value").fill(MARKUP)
    click(page, "Save")
    expect(page, ".badge.label").to_have_text([f"firmware={MARKUP}"] * 2)
    assert_fits(page)
    with page.expect_download() as download:
        click(page, "Download CSV")
    assert Path(download.value.path()).read_text().count(f"{width}/fast/result.json") == 1
    click(page, "Compare")
    expect(page, ".verdict h2").to_contain_text("B is slower")
    assert_fits(page)
    page.get_by_role("link", name=f"{width}/fast").click()
    expect_at_once(page.frame_locator("iframe").locator("body[aria-busy=false] h1")).to_contain_text("64 accelerators")
    token = page.url.split("/")[3]
    report = page.frames[1]
    assert token not in report.evaluate("[location.href, document.referrer, document.baseURI].join()")
    assert (
        report.evaluate("() => { try { return parent.location.href } catch (error) { return error.name } }")
        == "SecurityError"
    )
