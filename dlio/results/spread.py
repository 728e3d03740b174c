"""From histograms of times to the figures that a result gives for them."""

from collections.abc import Iterable

from dlio._native.histogram import Histogram
from dlio.meters.stats import merge
from dlio.results.models.steps import HistogramBins, Spread


def spread(histograms: Iterable[Histogram]) -> Spread:
    merged = merge(histograms)
    if not merged.count:
        return Spread()
    return Spread(
        mean=merged.total_ns / merged.count / 1e9,
        p50=merged.quantile(0.5),
        p99=merged.quantile(0.99),
        max=merged.most_ns * 1e-9,
    )


def bins(histograms: Iterable[Histogram]) -> HistogramBins:
    return [(low, high, int(count)) for low, high, count in merge(histograms).bins()]
