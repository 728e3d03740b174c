"""Confidence intervals for the ratio of two positive figures. Noise is taken to multiply, so all is in logarithms."""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

_ANGLES = np.pi / 2 * np.linspace(0, 1, 4096)[1:] ** 3


class LogVariance(NamedTuple):
    """The uncertainty of a logarithm: a variance estimated with so many degrees of freedom, and one that is assumed."""

    variance: float
    freedom: float
    assumed_variance: float = 0

    def half_width(self, risk: float) -> float:
        """Return how far the truth may lie to either side, but for a chance of `risk`."""
        return math.hypot(
            t_quantile(risk / 2, self.freedom) * math.sqrt(self.variance),
            NormalDist().inv_cdf(risk / 2) * math.sqrt(self.assumed_variance),
        )


def t_quantile(tail: float, freedom: float) -> float:
    """Return what Student's t exceeds with the chance `tail`, to 0.2%. SciPy would be a large dependency for this.

    Put t = sqrt(freedom) / tan(angle), and the angle's density is sin(angle) ** (freedom - 1), up to a factor.
    """
    density = np.sin(_ANGLES) ** (freedom - 1)
    steps = np.diff(_ANGLES) * (density[1:] + density[:-1]) / 2
    area = np.cumsum(np.append(_ANGLES[0] * density[0] / freedom, steps))
    return math.sqrt(freedom) / math.tan(np.interp(2 * tail * area[-1], area, _ANGLES))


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

    Student's test is the keener, and bears unequal variances where the counts are equal. With a lone value it is the
    only one. Else this is Welch's.
    """
    counts = (len(first), len(second))
    squares = (_squares(first), _squares(second))
    if counts[0] == counts[1] or 1 in counts:
        freedom = sum(counts) - 2
        return LogVariance(sum(squares) / freedom * sum(1 / count for count in counts), freedom)
    return of_sum([of_mean(first), of_mean(second)])
