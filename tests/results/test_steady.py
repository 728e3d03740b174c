"""The steady part of made-up runs whose rates are known."""

import numpy as np
import pytest

from dlio._native.meter import Meter
from dlio.meters.history import History
from dlio.meters.tally import RunTotals, Totals
from dlio.meters.ticker import Tick
from dlio.results.steady import steady_section, steady_warnings


def _steady(rates, noise=0.0, seed=0):
    """Each rate is that of a second, in which a read takes a time that is inverse to it."""
    factors = 1 + noise * np.random.default_rng(seed).standard_normal(len(rates))
    history = History()
    meter = Meter()
    samples = 0
    for second, rate in enumerate(rates * factors, 1):
        samples += round(rate)
        meter.reads.add(1 / rate)
        totals = Totals.of([meter], samples=samples, clock_seconds=second)
        history(Tick(second, RunTotals(totals, Totals()), is_last=second == len(rates)))
    assert len(history.moments) <= 129
    return steady_section(history.moments, 1)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("before", [200, 5000])
@pytest.mark.parametrize(("warm_up", "seconds"), [(10, 100), (60, 100), (150, 600)])
def test_a_warm_up_or_a_burst_is_left_out(before, warm_up, seconds, seed):
    steady = _steady(np.array([before] * warm_up + [1000] * (seconds - warm_up)), noise=0.03, seed=seed)
    assert steady.reached
    assert warm_up <= steady.start_seconds <= warm_up + 0.05 * seconds
    assert steady.seconds == seconds - steady.start_seconds
    assert steady.samples_per_second == pytest.approx(1000, rel=0.015)
    assert steady.read_seconds.p99 == pytest.approx(0.001, rel=0.15)
    assert not steady_warnings(steady)


@pytest.mark.parametrize("noise", [0, 0.05])
def test_an_even_rate_is_steady_from_the_start(noise):
    assert _steady(np.full(100, 1000), noise).start_seconds == 0


def test_a_rate_that_keeps_falling_is_not_steady():
    steady = _steady(np.geomspace(10_000, 1000, 100))
    assert not steady.reached
    assert steady.start_seconds == 75
    assert "did not become steady" in steady_warnings(steady)[0]


def test_three_steps_tell_nothing():
    assert _steady(np.full(3, 1000)) is None
    assert "too few steps" in steady_warnings(None)[0]
