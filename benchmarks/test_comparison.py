"""How often `dlio compare` is right on simulated results, with more trials than the tests can afford."""

import pytest

from tests.study.test_comparison import CASES, shares


@pytest.mark.parametrize("case", CASES)
def test_false_alarms_and_detection(benchmark, note, case):
    false, found = benchmark.pedantic(shares, (case, 2000, 1000))
    note(f"{false:12.1%} of equal pairs raise an alarm, and {found:.1%} of those 10% slower", false=false, found=found)
