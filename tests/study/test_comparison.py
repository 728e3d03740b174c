import copy
import json
import math
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import dlio
from dlio.report.record import THROUGHPUT, RunRecord
from dlio.study.comparison import Comparison, compare, regressions
from dlio.study.intervals import of_ratio
from dlio.study.matching import Sides
from tests.report.support import write
from tests.support import answer, run

FIGURES = {THROUGHPUT: 1000, "train.au_percent": 60, "train.stall_seconds": 4, "io.read_seconds.p99": 0.01}


def simulated(random, repeats, speed=1.0, *, between_runs=0.02, epochs=5, **settings):
    """Runs whose figures each have noise of their own, which is the worst case for false alarms."""
    records = []
    for _ in range(repeats):
        noise = random.normal(0, between_runs, len(FIGURES)) + random.normal(0, 0.01, (epochs, len(FIGURES)))
        values = np.array(list(FIGURES.values())) * (1 + noise)
        values[:, 0] *= speed
        mean, *each = (dict(zip(FIGURES, row, strict=True)) for row in [values.mean(0).tolist(), *values.tolist()])
        records.append(RunRecord(str(random.random()), "ok", {"tool": "dlio"} | settings, mean, epochs=each))
    return records


def sweep(random, repeats, speed=1.0, sizes=range(1, 9), **more):
    return [one for size in sizes for one in simulated(random, repeats, speed * size, size=size, **more)]


def alarms(found):
    tables = [found.overall, *(experiment.figures for experiment in found.experiments)]
    return any(change.verdict in ("worse", "better") for table in tables for change in table.values())


CASES = {
    "one run of 5 epochs": (simulated, (1, 1), {}),
    "3 repeats": (simulated, (3, 3), {}),
    "10 repeats and one run": (simulated, (10, 1), {}),
    "10 noisy repeats": (simulated, (10, 10), {"between_runs": 0.04}),
    "a sweep without repeats": (sweep, (1, 1), {"epochs": 1}),
    "a sweep with 3 repeats": (sweep, (3, 3), {}),
}


def shares(case, equal, slowed):
    """Return the share of equal pairs with any alarm, and that of slower pairs which the verdict and the gate flag."""
    (make, (first, second), options) = CASES[case]
    random = np.random.default_rng(1)

    def pairs(speed, count):
        return (compare(make(random, first, **options), make(random, second, speed, **options)) for _ in range(count))

    false = np.mean([alarms(found) for found in pairs(1, equal)])
    return false, np.mean([one.verdict == "slower" and bool(regressions(one, 5)[0]) for one in pairs(0.9, slowed)])


@pytest.mark.parametrize("case", CASES)
def test_a_slowdown_of_a_tenth_is_flagged_and_few_equal_pairs_are(case):
    false, found = shares(case, 200 if "sweep" in case else 1000, 100)
    assert false <= 0.05
    assert found >= 0.85


@pytest.mark.parametrize("second", [[9.0, 9.4, 8.1, 9.9, 9.3], [9.0, 9.4, 8.1], [9.0]])
def test_the_interval_is_scipys(second):
    first = [10.0, 10.3, 9.8]
    low, high = stats.ttest_ind(np.log(first), np.log(second), equal_var=len(second) < 5).confidence_interval(0.97)
    assert of_ratio(first, second).half_width(0.03) == pytest.approx((high - low) / 2, rel=1e-3)


def test_one_run_of_one_epoch_cannot_tell_and_the_gate_goes_by_the_figures():
    random = np.random.default_rng(0)
    found = compare(simulated(random, 1, epochs=1), simulated(random, 1, 0.5, epochs=1))
    assert found.verdict == "unclear"
    assert found.experiments[0].figures[THROUGHPUT].interval_percent is None
    assert regressions(found, 40)[0]
    assert not regressions(found, 60)[0]


def test_noise_hides_a_fall_and_the_gate_doubts():
    a, b = (
        [RunRecord(str(rate), "ok", {}, {THROUGHPUT: rate}) for rate in side] for side in ([80, 100, 120], [70, 110])
    )
    found = compare(a, b)
    assert (found.verdict, regressions(found, 5)) == ("unclear", ([], True))


def test_like_experiments_are_matched_whatever_else_changed():
    random = np.random.default_rng(0)
    a = sweep(random, 3, sizes=[1, 2, 3], between_runs=0, engine="pread")
    b = sweep(random, 2, 2, sizes=[4, 3, 2], between_runs=0, engine="io_uring")
    for number, record in enumerate(a + b):
        record.settings |= {
            "host": f"node{number % 2}",
            "derived": record.settings["size"] * len(record.settings["engine"]),
        }
        record.system |= {"system.memory_bytes": 2**36 + number * 4096, "system.kernel": "5" if record in a else "6"}
    found = compare(a, [*b, RunRecord("lost", "failed", {"size": 1})])
    assert [(one.keys, one.runs) for one in found.experiments] == [({"size": size}, Sides(a=3, b=2)) for size in (2, 3)]
    assert found.only_in == Sides(a=[{"size": 1}], b=[{"size": 4}])
    assert found.differences.workload["engine"] == Sides(a=["pread"], b=["io_uring"])
    assert found.differences.system == {"system.kernel": Sides(a=["5"], b=["6"])}
    assert found.overall[THROUGHPUT].change_percent == pytest.approx(100, abs=3)
    assert (found.verdict, found.failed_runs) == ("faster", Sides(a=0, b=1))
    with pytest.raises(dlio.DlioError, match="no experiment is in both A and B: they are told apart by size"):
        compare(a[:3], b[:4])


def test_checkpoints_of_one_run_give_an_interval():
    def record(rate):
        key = "checkpoint.write_bytes_per_second"
        writes = [rate * share for share in (0.99, 1, 1.01)]
        return [RunRecord(str(rate), "ok", {}, {key: rate}, rate_series={key: writes})]

    assert compare(record(1e9), record(8e8)).verdict == "slower"


def test_the_command_on_folders_of_repeats(cli):
    result = run(reader={"data_loader": "synthetic"}, train={"epochs": 2})
    for folder, rates, name in (("a", [100, 101, 99], "plain"), ("b", [90, 89.1, 90.9], "\x1b[2J[red]=1\n")):
        Path(folder).mkdir()
        for number, rate in enumerate(rates):
            changed = copy.deepcopy(result)
            changed["train"]["samples_per_second"] = rate
            changed["workload"]["model"]["name"] = name
            Path(folder, f"result.{number}.json").write_text(json.dumps(changed))
    found = answer("compare", "a", "b", "--fail-if-slower", "5", status=3, ranks=2)
    change = found["experiments"][0]["figures"][THROUGHPUT]
    half = stats.t.isf(0.015, 4) * math.sqrt(2 / 3) * np.log([100, 101, 99]).std(ddof=1)
    assert change["interval_percent"] == pytest.approx(
        [90 * math.exp(-half) - 100, 90 * math.exp(half) - 100], abs=0.01
    )
    assert found["failure"] == "B is slower than A by more than 5%: throughput -10.0%."
    assert list(found["differences"]["workload"]) == ["model.name"]
    text = cli("compare", "a", "b", "--fail-if-slower", "15%", "--log-level=error", as_json=False)
    assert "B is slower: throughput -10.0%." in text
    assert r"\x1b[2J[red]=1\n" in text
    assert "cannot tell" in cli("compare", "a/result.0.json", "a/result.1.json", "--log-level=error", as_json=False)
    assert "B is faster" in cli("compare", "b", "a", "--fail-if-slower", "0", "--log-level=error", as_json=False)
    assert "cannot read absent" in cli("compare", "a", "absent", status=2)["error"]


def repeats(*rates, **figures):
    return [RunRecord(str(rate), "ok", {}, {THROUGHPUT: rate} | figures) for rate in rates]


def change_of(found, key=THROUGHPUT):
    return found.experiments[0].figures[key]


def test_few_noisy_runs_get_no_interval_and_do_not_fail_the_gate():
    found = compare(repeats(100, 160), repeats(70))
    change = change_of(found)
    assert (change.interval_percent, change.why_no_interval, change.verdict) == (None, "too_noisy", "unclear")
    assert regressions(found, 5) == ([], True)


def test_a_collapse_fails_the_gate_though_its_size_is_uncertain():
    found = compare(repeats(1000, 1400), repeats(10, 14))
    assert (change_of(found).why_no_interval, found.verdict) == ("too_noisy", "slower")
    assert regressions(found, 5)[0]


def test_no_interval_that_includes_zero_reaches_beyond_four_times():
    random = np.random.default_rng(0)
    for _ in range(200):
        a, b = (repeats(*random.lognormal(5, random.choice([0.02, 0.2, 1]), count)) for count in (2, 2))
        low, high = change_of(compare(a, b)).interval_percent or (0, 0)
        assert low > 0 or high <= 300


@pytest.mark.parametrize("key", ["train.stall_seconds", "train.sync_seconds", "io.cached_percent"])
def test_figures_near_zero_have_no_ratio(key):
    a, b = (repeats(100, 101, **{"train.seconds": 10, key: value}) for value in (1e-4, 0.02))
    change = change_of(compare(a, b), key)
    assert (change.change_percent, change.why_no_interval, change.verdict) == (None, "near_zero", "unclear")


def test_a_wait_that_grows_from_near_zero_is_worse_by_no_stated_amount():
    a, b = (repeats(100, 101, **{"train.seconds": 10, "train.stall_seconds": value}) for value in (1e-4, 5))
    change = change_of(compare(a, b), "train.stall_seconds")
    assert (change.change_percent, change.interval_percent, change.verdict) == (None, None, "worse")


def test_the_command_names_noise_and_checkpoints_that_are_not_durable(cli):
    keys = {"reader": {"data_loader": "synthetic"}, "train": {"computation_time": 0.001}}
    result = run(**keys, workflow={"checkpoint": True}, model={"model_size_bytes": 4096})
    for name, speed, durable in (("a/result", 100, False), ("a/result.1", 170, False), ("b/result", 90, True)):
        result["train"] |= {"samples_per_second": speed, "sustained_au_percent": 80, "goodput_percent": 70}
        result["checkpoint"] |= {"write_bytes_per_second": 1e8 if durable else 1e9 + speed, "durable": durable}
        Path(name).parent.mkdir(exist_ok=True)
        Path(f"{name}.json").write_text(json.dumps(result))
    found = cli("compare", "a", "b", "--fail-if-slower", "5", status=3)
    assert found["failure"] == "B is slower than A by more than 5%: checkpoints -90.0%, not durable in A."
    assert Comparison.from_json(found).to_json() == found
    figures = found["experiments"][0]["figures"]
    assert figures["checkpoint.write_bytes_per_second"]["durable"] == {"a": False, "b": True}
    assert figures["train.sustained_au_percent"]["verdict"] == "same"
    assert figures["train.goodput_percent"]["verdict"] == "same"
    assert any("Only one side's checkpoints were durable" in warning for warning in found["warnings"])
    lines = cli("compare", "a", "b", "--log-level=error", as_json=False).splitlines()
    assert any(line.startswith("Checkpoints (MiB/s), not durable in A") for line in lines)
    assert any(line.startswith("Throughput") and "too noisy" in line and "cannot tell" in line for line in lines)


def test_the_times_of_checkpoint_requests_are_compared(cli):
    keys = {"workflow": {"train": False, "checkpoint": True}, "model": {"model_size_bytes": 4096}}
    result = run(**keys, checkpoint={"num_checkpoints_write": 1, "num_checkpoints_read": 1})
    names = ("write_request_seconds", "fsync_seconds", "read_request_seconds")
    for side, factor in (("a", 1), ("b", 2)):
        for number, seconds in enumerate((0.0100, 0.0101, 0.0099)):
            for name in names:
                result["checkpoint"][name] |= {"mean": factor * seconds, "p99": 3 * factor * seconds}
            write(f"{side}/result.{number}.json", result)

    figures = cli("compare", "a", "b")["experiments"][0]["figures"]

    for key in (f"checkpoint.{name}.{part}" for name in names for part in ("mean", "p99")):
        assert (figures[key]["change_percent"], figures[key]["verdict"]) == (pytest.approx(100), "worse")
        assert ("durable" in figures[key]) == ("read_request" not in key)
    assert "Restore read p99 (ms)" in cli("compare", "a", "b", as_json=False)
