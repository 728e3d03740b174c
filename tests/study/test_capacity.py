import json
import logging
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pandas
import pytest

import dlio
from dlio.cluster import Cluster
from dlio.meters.progress import SILENT, Progress, log
from dlio.phases.discovery import discover
from dlio.results.models.steps import Outage
from dlio.study.capacity import planning, trials
from dlio.study.capacity.driver import CapacitySearch
from dlio.workload.keys import completed
from tests.support import BIN, answer, command, generate, this_process, tree, workload

# An accelerator takes 2 MB/s, and a little for the format.
KEYS = ["workflow.generate_data=true", "dataset.keep_files=false", "dataset.record_length_bytes=4000"]
KEYS += ["dataset.num_files_train=4", "dataset.num_samples_per_file=2", "train.computation_time=0.002"]


@pytest.fixture
def short_trials(monkeypatch):
    monkeypatch.setattr(planning, "_LEAST_SECONDS", 0.01)
    monkeypatch.setattr(planning, "LONG_TRIAL_FACTOR", 2)


@pytest.fixture
def find(short_trials):
    return lambda tunes=False, **keys: CapacitySearch(workload(**keys), Cluster(), SILENT, tunes=tunes).execute()


def planner(**sections):
    dataset = discover(workload(**sections), Cluster())
    made = planning.TrialPlanner(dataset.index, dataset.workload, 1, 1 << 30)
    return lambda each, long=False: made.plan(
        completed(dataset.workload, {"train.accelerators_per_rank": each}), long=long
    )


def ids_of(plan):
    with dlio.Loader(plan.workload) as loader:
        return [number for batch in loader for number in batch.ids.tolist()]


@pytest.mark.parametrize("access", ["stream", "indexed"])
@pytest.mark.parametrize("shuffle", ["off", "seed"])
def test_trials_read_on_through_the_dataset_and_then_go_round(access, shuffle):
    generate(files=60, samples=10, size=10)
    reader = {"access": access, "sample_shuffle": shuffle, "file_shuffle": shuffle, "shuffle_size": 4}
    plan = planner(reader=reader, train={"computation_time": 1})
    seen = set()
    while (trial := plan(2)).fresh:
        ids = ids_of(trial)
        parts = set(ids) if (access, shuffle) == ("indexed", "seed") else {number // 10 for number in ids}
        assert len(ids) >= 10 * trial.queue_samples
        assert not parts & seen
        seen |= parts
    assert trial.workload.train.skipped_samples > 500
    whole = trial._replace(workload=completed(trial.workload, {"train.total_training_steps": None}))
    assert sorted(ids_of(whole)) == list(range(600))


@pytest.mark.parametrize(("name", "samples"), [("tfrecord", 5), ("tfrecord", 500), ("parquet", 500)])
@pytest.mark.parametrize("reader", [{}, {"prefetch_size": 30}, {"queue_bytes": 20_000}, {"read_threads": 3}])
def test_a_trial_consumes_ten_queues_and_a_long_one_five_times_that(name, samples, reader):
    generate(name, files=8, samples=samples, size=100)
    plan = planner(reader=reader | {"batch_size": 2}, train={"computation_time": 0.1})
    short = plan(3)
    long = plan(3, long=True)
    counted = [(one.workload.train.total_training_steps - 1) * one.workload.train.epochs for one in (short, long)]
    assert counted[0] * 6 >= 10 * short.queue_samples
    assert counted[1] >= 5 * counted[0]
    quick = completed(short.workload, {"train.computation_time": 0.0005, "train.epochs": 1})
    result = dlio.run(quick).to_dict()
    assert result["train"]["samples"] == 6 * short.workload.train.total_training_steps
    assert result["io"]["queue_peak_bytes"] <= short.queue_samples * (result["dataset"]["bytes"] / 8 / samples + 270)


def test_a_shuffle_buffer_that_holds_the_dataset_hides_nothing_and_tuning_cannot_widen_a_link(find):
    generate(samples=3, size=4000)
    reader = {"sample_shuffle": "random"}
    storage = {"bandwidth_limit": 2e6}
    found = find(tunes=True, reader=reader, storage=storage, train={"computation_time": 0.001, "epochs": 3})
    assert (found.accelerators, found.confirmed, found.tuning.settings) == (0, True, None)
    assert found.text.startswith("Not even one is fed")
    assert "train.epochs" in found.warnings[0]
    assert any("several epochs" in text for text in found.warnings)


def test_a_dataset_that_ends_the_search_gives_a_lower_bound_and_the_cache_is_named(find, monkeypatch):
    monkeypatch.setattr(planning, "QUEUES_PER_TRIAL", 1)
    generate(samples=4)
    before = tree("data")
    found = find(tunes=True, train={"computation_time": 0.002}, metric={"au": 0.001}, dataset={"keep_files": False})
    assert (found.accelerators, found.bound, found.lower_bound, found.confirmed) == (4, "dataset", True, True)
    assert "describes this host's memory" in found.text
    assert found.text.endswith("a lower bound.")
    assert list(found.tuning.settings.values()) == [1, 65536, 2]
    assert tree("data") == before


def test_preprocessing_is_the_client_s_limit(find):
    generate(samples=2)
    found = find(reader={"preprocess_time": 0.002, "read_threads": 1}, train={"computation_time": 0.0005})
    assert (found.accelerators, found.bound, found.lower_bound) == (0, "client", True)


def test_the_rates_follow_the_steps_that_were_drawn(find, monkeypatch):
    """Draws below 0 count as 0, which nearly doubles the mean of these steps."""
    monkeypatch.setattr(planning, "QUEUES_PER_TRIAL", 1)
    generate(files=2, samples=20, size=4000)
    found = find(storage={"bandwidth_limit": 2e6}, train={"computation_time": 0.0002, "computation_time_stdev": 0.001})
    for trial in found.trials:
        assert trial.reached_bytes_per_second <= 2e6
        assert trial.needed_bytes_per_second < 0.7 * 4000 / 0.0002 * trial.accelerators


def test_a_trial_that_met_an_outage_is_taken_again(find, monkeypatch):
    measure = trials.TrialRunner._measure
    spoilt = []

    def spoiling(self, keys, title):
        result = measure(self, keys, title)
        if not spoilt:
            spoilt.append(title)
            result.train.sustained_au_percent = 0
            result.train.outages = [Outage(started="", start_seconds=0, seconds=3)]
        return result

    monkeypatch.setattr(planning, "QUEUES_PER_TRIAL", 1)
    monkeypatch.setattr(trials.TrialRunner, "_measure", spoiling)
    generate(samples=2)
    found = find(train={"computation_time": 0.002}, metric={"au": 0.001})
    assert found.trials[0].fed
    assert any("Trial 1, 1 accelerator was taken again" in text for text in found.warnings)


def test_a_trial_shows_its_progress_while_it_waits_for_a_batch(monkeypatch):
    monkeypatch.setattr(planning, "_LEAST_SECONDS", 0.01)
    monkeypatch.setattr(planning, "QUEUES_PER_TRIAL", 0)
    monkeypatch.setattr(planning, "LONG_TRIAL_FACTOR", 1)
    generate(files=1, samples=2)
    shown = []

    class Noting(Progress):
        @contextmanager
        def task(self, title, total, unit):
            yield lambda done: shown.append((title, done, log.filter(logging.makeLogRecord({"levelno": logging.INFO}))))

    keys = workload(storage={"added_latency": 0.3}, train={"computation_time": 0.01})
    CapacitySearch(keys, Cluster(), Noting(), tunes=False).execute()
    assert ("Trial 1, 1 accelerator", 0, True) in shown


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"train": {}}, "train.computation_time is 0"),
        ({"train": {"compute": "model"}}, "dlio calibrate"),
        ({"reader": {"data_loader": "synthetic"}}, "reads nothing"),
        ({"reader": {"batch_size": 6}}, "AU needs 2 steps"),
    ],
)
def test_what_has_no_answer_is_refused(find, keys, message):
    generate()
    with pytest.raises(dlio.DlioError, match=message):
        find(**{"train": {"computation_time": 0.01}} | keys)
    assert not Path("output").exists()


def test_the_command_prints_the_curve_and_keeps_only_its_answer(short_trials):
    words = ["storage.bandwidth_limit=5MB", "train.accelerators_per_rank=3"]
    text = command("capacity", *KEYS, *words, via=this_process).stdout
    found = json.loads(Path("output/capacity.json").read_text())
    assert list(tree()) == ["output/capacity.json"]
    assert (found["schema"], found["status"]) == (1, "ok")
    assert found["accelerators"] <= 2
    assert found["trials"][0]["reached_bytes_per_second"] <= 5.25e6 < found["trials"][0]["needed_bytes_per_second"]
    assert text.count(" fed") >= len(found["trials"])
    assert all(f"\n{name}  " in text for name in ("Capacity", "Bandwidth", "Bound"))


def test_under_mpiexec_each_rank_has_its_own_link():
    found = answer("capacity", *KEYS, "storage.bandwidth_limit=3MB", ranks=2)
    assert (found["ranks"], found["trials"][0]["accelerators"]) == (2, 2)
    assert found["accelerators"] in (0, 2)
    assert list(tree()) == ["output/capacity.json"]


def test_an_interrupt_leaves_the_trials_so_far_and_no_dataset():
    with subprocess.Popen(
        [BIN / "dlio", "capacity", *KEYS, "train.computation_time=0.005", "--json"], stdout=-1, stderr=-1, text=True
    ) as process:
        next(line for line in process.stderr if line.startswith("Trial 1"))
        process.send_signal(signal.SIGINT)
        found = json.loads(process.communicate(timeout=60)[0])
    assert (process.returncode, found["status"], found["accelerators"]) == (130, "interrupted", None)
    assert found["trials"]
    assert tree() == {"output/capacity.json": json.dumps(found, indent=2).encode() + b"\n"}


def test_each_trial_has_a_live_file_with_its_samples_and_its_utilisation(short_trials):
    found = answer("capacity", *KEYS, "storage.bandwidth_limit=5MB", "output.live=live.csv", via=this_process)
    files = [pandas.read_csv(path) for path in Path("output").glob("live*.csv")]
    assert sorted(rows["samples"].sum() for rows in files) == sorted(trial["samples"] for trial in found["trials"])
    assert all(0 < rows["compute_percent"].max() <= 100 for rows in files)
    assert not [text for text in found["warnings"] if "output.live" in text]
