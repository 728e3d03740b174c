"""A phase that another package adds in one file: examples/plugin_phase."""

import json
from pathlib import Path

import pytest

import dlio
from tests.support import answer, command, error_of, generate, install_example, this_process

ALONE = ["run", "workflow.train=false", "phases.listing.rounds=3"]


@pytest.fixture(autouse=True)
def plugin(tmp_path, monkeypatch):
    install_example("plugin_phase", tmp_path / ".site", monkeypatch)
    Path("data").mkdir()


@pytest.mark.parametrize("ranks", [1, 2])
def test_it_runs_alone_on_every_rank(ranks):
    for name in "ab":
        Path("data", name).touch()
    result = answer(*ALONE, ranks=ranks)
    assert result["phases"]["listing"]["entries"] == 2 * 3 * ranks
    assert result["workload"]["phases"] == {"listing": {"rounds": 3}}


def test_it_follows_the_built_in_phases_and_shows_in_the_summary():
    generate(files=2, samples=5)
    printed = command("run", "phases.listing.rounds=1", via=this_process).stdout
    result = json.loads(Path("output/result.json").read_text())
    assert result["train"]["samples"] == 10
    assert f"entries {result['phases']['listing']['entries']}," in printed


@pytest.mark.parametrize(
    ("key", "words"),
    [
        ("phases.listing.rounds=0", "phases.listing.rounds"),
        ("phases.listing.round=1", "phases.listing.round"),
        ("phases.absent.rounds=1", "no installed package adds a phase"),
    ],
)
@pytest.mark.parametrize("verb", ["run", "plan"])
def test_a_bad_key_is_refused_before_any_work(verb, key, words):
    assert words in error_of(verb, "workflow.generate_data=true", key, status=2, via=this_process)
    assert not list(Path("data").iterdir())


def test_a_phase_that_is_only_named_runs_with_its_defaults():
    Path("w.yaml").write_text("workflow: {train: false}\nphases: {listing: {}}\n")
    assert answer("run", "w.yaml")["workload"]["phases"] == {"listing": {"rounds": 1}}
    assert answer("run", "w.yaml", "phases.listing.rounds=2")["workload"]["phases"] == {"listing": {"rounds": 2}}


@pytest.mark.parametrize("verb", ["plan", "capacity"])
def test_a_command_that_leaves_it_out_says_so(verb, monkeypatch):
    monkeypatch.setattr("dlio.study.capacity.planning._LEAST_SECONDS", 0.01)
    generate(files=2, samples=5)
    warnings = answer(verb, "train.computation_time=0.01", "phases.listing.rounds=1", via=this_process)["warnings"]
    assert any("phases" in text for text in warnings)


def test_its_failure_leaves_a_result(monkeypatch):
    def fail(_phase):
        raise dlio.DlioError("the folder is gone")

    monkeypatch.setattr("dlio_listing.ListingPhase.work", fail)
    command(*ALONE, status=1, via=this_process)
    result = json.loads(Path("output/result.json").read_text())
    assert (result["status"], result["error"]) == ("failed", "the folder is gone")
