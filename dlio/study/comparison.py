"""Says how each figure changed from the runs A to the runs B, and whether the data can tell."""

import math
from collections.abc import Collection, Iterator, Sequence
from statistics import fmean, geometric_mean
from typing import NamedTuple

from dlio.errors import UsageError
from dlio.report.record import THROUGHPUT, Document, Record, listed, numbers
from dlio.report.words import FIGURES, Figure
from dlio.study.intervals import Error, of_mean, of_ratio, of_sum
from dlio.study.matching import Pair, differences, match
from dlio.units import plural

RATES = (
    THROUGHPUT,
    "evaluation.samples_per_second",
    "checkpoint.write_bytes_per_second",
    "checkpoint.read_bytes_per_second",
)
COMPARED = {key: figure for key, figure in FIGURES.items() if key != "batch_seconds"} | {
    figure.key: figure
    for figure in (
        Figure("evaluation.samples_per_second", "Evaluation", "samples/s"),
        Figure("train.stall_seconds", "Waiting for data", "s", 1, True),
        Figure("train.sync_seconds", "Waiting for ranks", "s", 1, True),
        Figure("train.step_seconds.mean", "Step", "ms", 1e3, True),
        Figure("checkpoint.blocked_seconds", "Held by checkpoints", "s", 1, True),
    )
}
NOISE_PERCENT = 2.0
SAME_PERCENT = 2.0
# The chances of a false alarm among all the rates, which decide, and among all the figures that explain them.
# They leave a margin below 5%, since Welch's interval is approximate and noise is not quite log-normal.
_RISK_OF_RATES, _RISK_OF_OTHERS = 0.03, 0.01
_PARTS = {
    "io.bytes_per_second": ("train.epochs", "samples_per_second"),  # only the spread counts, which is the same
    "evaluation.samples_per_second": ("evaluation.epochs", "samples_per_second"),
    "checkpoint.write_bytes_per_second": ("checkpoint.writes", "bytes_per_second"),
    "checkpoint.read_bytes_per_second": ("checkpoint.reads", "bytes_per_second"),
}


class _Estimate(NamedTuple):
    key: str
    a: float | None
    b: float | None
    ratio: float | None = None
    basis: str | None = None
    error: Error | None = None


def _within(record: Record, key: str) -> list[float]:
    """Return the figure for each epoch or checkpoint of a run, if it has several and none is 0."""
    place, name = _PARTS.get(key, (None, key))
    values = [part.get(name, 0) for part in (map(numbers, listed(record.result, place)) if place else record.epochs)]
    return values if values[1:] and min(values) > 0 else []


def _estimate(pair: Pair, key: str, noise: float) -> _Estimate | None:
    runs = [[record for record in side if key in record.figures] for side in (pair.a, pair.b)]
    a, b = ([record.figures[key] for record in side] for side in runs)
    if not a or not b or not any(a + b):
        return None
    if min(a + b) <= 0:
        return _Estimate(key, fmean(a), fmean(b))
    first, second = (geometric_mean(side) if side[1:] else side[0] for side in (a, b))
    if len(a + b) > 2:
        return _Estimate(key, first, second, second / first, "repeats", of_ratio(a, b))
    parts = [_within(side[0], key) for side in runs]
    if not all(parts):
        return _Estimate(key, first, second, second / first)
    # Epochs share their run's luck with placement, caches and neighbours, which no count of them can show.
    error = of_ratio(*parts)._replace(assumed_variance=2 * math.log1p(noise / 100) ** 2)
    return _Estimate(key, first, second, second / first, "epochs", error)


def _overall(estimates: Sequence[_Estimate]) -> Iterator[_Estimate]:
    """Experiments are runs of their own, so a change that they share shows even where none was repeated."""
    for key in RATES:
        each = [(one.ratio, one.error, one.basis) for one in estimates if one.key == key and one.ratio]
        if each[1:]:
            ratios, errors, bases = zip(*each, strict=True)
            basis = "repeats" if set(bases) == {"repeats"} else "experiments"
            error = of_sum(errors, 1 / len(each)) if basis == "repeats" else of_mean(ratios)
            yield _Estimate(key, None, None, geometric_mean(ratios), basis, error)


def _judged(estimate: _Estimate, risk: float) -> Document:
    key, a, b, ratio, basis, error = estimate
    interval, verdict = None, "unclear"
    if ratio and error:
        factor = math.exp(min(error.half_width(risk), 100))
        low, high = interval = [100 * (ratio / factor - 1), 100 * (ratio * factor - 1)]
        if max(-low, high) <= SAME_PERCENT:
            verdict = "same"
        elif low > 0 or high < 0:
            verdict = "better" if (high < 0) == COMPARED[key].lower_is_better else "worse"
    change = ratio and 100 * (ratio - 1)
    return {"a": a, "b": b, "change_percent": change, "interval_percent": interval, "basis": basis, "verdict": verdict}


def _changes(pairs: Sequence[Pair], noise: float) -> tuple[list[Document], Document]:
    """Return each pair's figures and the overall rates. Each risk is shared out, as by Bonferroni."""
    each = [[found for key in COMPARED if (found := _estimate(pair, key, noise))] for pair in pairs]
    everything = [estimate for estimates in each for estimate in estimates]
    overall, tested = list(_overall(everything)), [one.key in RATES for one in everything if one.error]
    share = _RISK_OF_RATES / (2 if overall and any(tested) else 1)
    risks = {True: share / max(1, sum(tested)), False: _RISK_OF_OTHERS / max(1, tested.count(False))}
    return (
        [{one.key: _judged(one, risks[one.key in RATES]) for one in estimates} for estimates in each],
        {one.key: _judged(one, share / len(overall)) for one in overall},
    )


def rates_of(comparison: Document) -> list[tuple[Document | None, str, Document]]:
    """Return each rate's experiment (None for all together), its key and its change."""
    tables = [(None, comparison["overall"]), *((one["keys"], one["figures"]) for one in comparison["experiments"])]
    return [(keys, key, figures[key]) for keys, figures in tables for key in RATES if key in figures]


def _verdict(comparison: Document) -> str:
    verdicts = {change["verdict"] for *_, change in rates_of(comparison)}
    if {"worse", "better"} <= verdicts:
        return "mixed"
    if verdicts & {"worse", "better"}:
        return "slower" if "worse" in verdicts else "faster"
    return "same" if verdicts == {"same"} else "unclear"


def _cautions(pairs: Sequence[Pair], figures: Sequence[Document], noise: float) -> list[str]:
    warnings = []
    if any(change["basis"] == "epochs" for table in figures for change in table.values()):
        warnings.append(
            f"Epochs cannot show how runs differ, so their intervals assume {noise:g}% of noise from run to run. "
            "Shared storage often has more: repeat each side three times or more, or set --noise."
        )
    cached = [table["io.cached_percent"] for table in figures if "io.cached_percent" in table]
    if any(abs(change["a"] - change["b"]) > 20 for change in cached):
        warnings.append("One side read far more from the page cache, so the change may not be the storage's.")
    if any({one.path for one in pair.a} & {one.path for one in pair.b} for pair in pairs):
        warnings.append("Some runs are on both sides, which hides a change.")
    return warnings


def compare(
    a: Sequence[Record], b: Sequence[Record], ignored: Collection[str] = (), noise: float = NOISE_PERCENT
) -> Document:
    """`noise` is the standard deviation between runs, in percent, that is assumed where there are no repeats."""
    good, failed, warnings = [], {}, []
    for name, side in (("a", a), ("b", b)):
        good.append([record for record in side if record.status == "ok" and record.figures.keys() & RATES])
        if not good[-1]:
            raise UsageError(
                f"{name.upper()} has no run that ended well and measured a rate. `dlio report` lists them."
            )
        failed[name] = sum(record.status not in ("ok", "skipped", "disabled") for record in side)
        if left := len(side) - len(good[-1]):
            warnings.append(f"{name.upper()} has {plural(left, 'run')} with no figures to compare, left out.")
    everything = match(good[0], good[1], ignored)
    pairs = [pair for pair in everything if pair.a and pair.b]
    if not pairs:
        raise UsageError(
            f"no experiment is in both A and B: they are told apart by {', '.join(everything[0].keys)}. "
            "Name one experiment on each side, or use --ignore KEY for a key that does not matter."
        )
    figures, overall = _changes(pairs, noise)
    comparison = {
        "differences": differences(pairs),
        "experiments": [
            {"keys": pair.keys, "runs": {"a": len(pair.a), "b": len(pair.b)}, "figures": table}
            for pair, table in zip(pairs, figures, strict=True)
        ],
        "overall": overall,
        "only_in": {
            "a": [pair.keys for pair in everything if not pair.b],
            "b": [pair.keys for pair in everything if not pair.a],
        },
        "failed_runs": failed,
        "warnings": warnings + _cautions(pairs, figures, noise),
    }
    if not rates_of(comparison):
        raise UsageError("A and B have no rate in common, as when one trains and the other only writes checkpoints.")
    return {"schema": 1, "verdict": _verdict(comparison), **comparison}


def regressions(comparison: Document, percent: float) -> tuple[list[tuple[Document | None, str, Document]], bool]:
    """Return the rates that fell by more than `percent`, and whether others may have.

    A fall counts if its interval lies below 0. If there is no interval at all, the bare figures decide.
    """
    rates = [rate for rate in rates_of(comparison) if rate[2]["change_percent"] is not None]
    bare = not any(change["interval_percent"] for *_, change in rates)
    fallen, doubtful = [], bare
    for rate in rates:
        change = rate[2]["change_percent"]
        low, high = rate[2]["interval_percent"] or ((change, change) if bare else (-100, math.inf))
        if change < -percent and high < 0:
            fallen.append(rate)
        else:
            doubtful |= low < -percent
    return fallen, doubtful
