"""Confidence intervals for the ratio of two positive figures. Noise is multiplicative, so this uses logarithms."""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np


class LogVariance(NamedTuple):
    """The uncertainty of a logarithm: a variance estimated with so many degrees of freedom, and one that is assumed."""

    variance: float
    freedom: float
    assumed_variance: float = 0

    def half_width(self, risk: float) -> float:
        """Return half the width of the interval that misses the true value with the probability `risk`."""
        from scipy.special import stdtrit  # the quantile of Student's t; importing it takes 0.45 s

        return math.hypot(
            stdtrit(self.freedom, risk / 2) * math.sqrt(self.variance),
            NormalDist().inv_cdf(risk / 2) * math.sqrt(self.assumed_variance),
        )


def _squares(values: Sequence[float]) -> float:
    return float(np.log(values).var()) * len(values)


def of_mean(values: Sequence[float]) -> LogVariance:
    """Return the error of the geometric mean of two values or more."""
    return LogVariance(_squares(values) / (len(values) - 1) / len(values), len(values) - 1)


def of_sum(parts: Sequence[LogVariance], scale: float = 1) -> LogVariance:
    """Return the error of a scaled sum of independent logarithms, with Satterthwaite's degrees of freedom."""
    variance = sum(part.variance for part in parts)
    weights = sum(part.variance**2 / part.freedom for part in parts)
    return LogVariance(variance * scale**2, variance**2 / weights if weights else 1)


def of_ratio(first: Sequence[float], second: Sequence[float]) -> LogVariance:
    """Return the error of the ratio of two geometric means, as in the t-test.

    Student's test is used where the counts are equal, since it has more power and then tolerates unequal variances.
    It is also the only one that works with a single value on one side. Otherwise this is Welch's test.
    """
    counts = (len(first), len(second))
    squares = (_squares(first), _squares(second))
    if counts[0] == counts[1] or 1 in counts:
        freedom = sum(counts) - 2
        return LogVariance(sum(squares) / freedom * sum(1 / count for count in counts), freedom)
    return of_sum([of_mean(first), of_mean(second)])
