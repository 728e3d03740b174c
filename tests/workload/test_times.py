from pathlib import Path

import numpy as np
import pytest
from scipy.stats import norm

import dlio
from dlio.errors import UsageError
from dlio.workload.times import TIMES, TimeDistribution
from tests.support import generate, run

DRAWN_BY_NUMPY = [
    ({"mean": 2, "stdev": 0.25}, lambda random, n: random.normal(2, 0.25, n)),
    ({"type": "normal", "mean": 2, "stdev": 0.5}, lambda random, n: random.normal(2, 0.5, n)),
    ({"type": "uniform", "min": 1, "max": 4}, lambda random, n: random.uniform(1, 4, n)),
    ({"type": "Gamma", "shape": 3, "scale": 0.5}, lambda random, n: random.gamma(3, 0.5, n)),
    ({"type": "exponential", "scale": 2}, lambda random, n: random.exponential(2, n)),
    ({"type": "poisson", "lam": 3}, lambda random, n: random.poisson(3, n)),
]


def timing(source, overrides=None, time="train.computation_time"):
    return TimeDistribution.of(dlio.load_workload(source, overrides), time)


@pytest.mark.parametrize("time", TIMES)
@pytest.mark.parametrize(("written", "oracle"), DRAWN_BY_NUMPY)
def test_a_distribution_draws_what_numpy_draws_from_its_parameters(time, written, oracle):
    found = timing(None, {time: written}, time)
    assert found.varies
    np.testing.assert_allclose(found.draw(7, 1000), oracle(np.random.default_rng(7), 1000).clip(0), rtol=1e-9)
    assert found.mean == pytest.approx(oracle(np.random.default_rng(7), 100_000).mean(), rel=0.01)


def test_overrides_change_a_part_or_replace_the_whole():
    Path("w.yaml").write_text("train:\n  computation_time: {type: gamma, shape: 4, scale: 0.5}\n")
    Path("plain.yaml").write_text("train: {computation_time: 3, computation_time_stdev: 0.5}\n")
    assert timing("w.yaml") == TimeDistribution(2, 1, "gamma")
    assert timing("w.yaml", {"train.computation_time.shape": "16"}) == TimeDistribution(8, 2, "gamma")
    assert timing("w.yaml", {"train.computation_time": 0.1}) == TimeDistribution(0.1, 0, "normal")
    assert timing("w.yaml", {"train.computation_time.type": "exponential"}) == TimeDistribution(0.5, 0, "exponential")
    assert timing("plain.yaml", {"train.computation_time.stdev": 1}) == TimeDistribution(3, 1, "normal")
    assert timing("plain.yaml", {"train.computation_time.mean": 1}) == TimeDistribution(1, 0.5, "normal")
    assert timing("plain.yaml", {"train.computation_time": {"type": "poisson", "lam": 2}}) == TimeDistribution(
        2, 0, "poisson"
    )


@pytest.mark.parametrize(
    ("written", "key", "value", "expected"),
    [
        ("computation_time: {mean: 2, stdev: 0.5}", "_stdev", 0.1, (2, 0.1, "normal")),
        ("computation_time: {mean: 2, stdev: 0.5}", "_stdev", 0, (2, 0, "normal")),
        ("computation_time: {mean: 2, stdev: 0.5}", "_distribution", "gamma", (2, 0.5, "gamma")),
        ("computation_time: {type: gamma, shape: 4, scale: 0.5}", "_stdev", 0.25, (2, 0.25, "gamma")),
        ("computation_time_stdev: 1, computation_time_distribution: gamma", ".mean", 3, (3, 1, "gamma")),
        ("computation_time: 3, computation_time_distribution: gamma", ".type", "normal", (3, 0, "normal")),
        ("computation_time_stdev: 1", "", {"type": "uniform", "min": 2, "max": 2}, (2, 0, "uniform")),
    ],
)
def test_an_override_wins_however_the_file_spells_the_time(written, key, value, expected):
    Path("w.yaml").write_text(f"train: {{{written}}}\n")
    assert timing("w.yaml", {f"train.computation_time{key}": value}) == TimeDistribution(*expected)


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ({"type": "cauchy"}, "one of normal, uniform"),
        ({"type": "uniform", "min": 1}, "takes min and max, but it has min"),
        ({"min": 1, "max": 2}, "normal distribution, which takes mean and stdev"),
        ({"type": "uniform", "min": 2, "max": 1}, "more than train.computation_time.max"),
        ({"type": "gamma", "shape": -1, "scale": 1}, "for train.computation_time.shape"),
        ({"mean": "nan"}, "for train.computation_time.mean"),
        ({"meen": 1}, "nearest is train.computation_time.mean"),
    ],
)
def test_a_wrong_distribution_is_refused(written, message):
    with pytest.raises(dlio.DlioError, match=message):
        timing(None, {"train.computation_time": written})


def test_steps_and_preprocessing_take_at_least_what_is_drawn():
    generate(samples=50)
    uniform = {"type": "uniform", "min": 0.001, "max": 0.005}
    result = run(train={"computation_time": uniform}, reader={"preprocess_time": uniform})
    steps = result["train"]["step_seconds"]
    assert steps["p50"] > 0.002
    assert steps["p99"] > 0.0045
    assert result["io"]["preprocess_seconds"] > 100 * 0.0025
    assert result["workload"]["train"]["computation_time_distribution"] == "uniform"


def test_the_drawn_mean_counts_draws_below_0_as_0():
    assert TimeDistribution(2, 6, "normal").drawn_mean() == pytest.approx(
        2 * norm.cdf(1 / 3) + 6 * norm.pdf(1 / 3), rel=0.005
    )
    assert TimeDistribution(2, 0.1, "normal").drawn_mean() == 2


@pytest.mark.parametrize(
    ("text", "seconds"), [("7ms", 0.007), ("250 us", 0.00025), (".5s", 0.5), ("1.1m", 66), ("1e3", 1000)]
)
def test_a_time_may_have_a_unit(text, seconds):
    assert timing(None, {"train.computation_time": text}).mean == seconds
    assert timing(None, {"train.computation_time": {"type": "uniform", "min": 0, "max": text}}).mean == seconds / 2
    assert dlio.load_workload(None, {"storage.added_latency": text}).storage.added_latency == seconds


@pytest.mark.parametrize("text", ["5MS", "5 parsecs", "ms", "100ns", "1m30s"])
def test_an_unknown_unit_is_refused(text):
    with pytest.raises(UsageError, match=r"for train\.computation_time: .* a time such as"):
        timing(None, {"train.computation_time": text})


def test_a_shape_has_no_unit():
    with pytest.raises(UsageError, match=r"computation_time\.shape"):
        timing(None, {"train.computation_time": {"type": "gamma", "shape": "2ms", "scale": "5ms"}})
