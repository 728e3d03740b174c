"""Says how each figure changed from the runs A to the runs B, and whether the data can tell."""

import math
from collections.abc import Collection, Iterator, Sequence
from statistics import fmean, geometric_mean
from typing import Literal, NamedTuple

from dlio.documents import Model, means
from dlio.errors import UsageError
from dlio.report.figure import Figure
from dlio.report.formatting import FIGURES, depends_on_durability
from dlio.report.record import DURABLE, THROUGHPUT, RunRecord, Value, number
from dlio.report.views import VIEWS
from dlio.study.intervals import LogVariance, of_mean, of_ratio, of_sum
from dlio.study.matching import Differences, Pair, Sides, differences, match
from dlio.units import plural

# These decide the verdict. A time among them counts as the rate that is its inverse.
RATES = (
    THROUGHPUT,
    "evaluation.samples_per_second",
    "checkpoint.write_bytes_per_second",
    "checkpoint.read_bytes_per_second",
    *(key for view in VIEWS for key in view.deciding),
)
COMPARED = {key: figure for key, figure in FIGURES.items() if key != "batch_seconds"} | {
    figure.key: figure
    for figure in (
        Figure("evaluation.samples_per_second", "Evaluation", "samples/s"),
        Figure("train.stall_seconds", "Waiting for data", "s", 1, lower_is_better=True),
        Figure("train.sync_seconds", "Waiting for ranks", "s", 1, lower_is_better=True),
        Figure("train.step_seconds.mean", "Step", "ms", 1e3, lower_is_better=True),
        Figure("checkpoint.blocked_seconds", "Held by checkpoints", "s", 1, lower_is_better=True),
        Figure("checkpoint.write_request_seconds.mean", "Checkpoint write", "ms", 1e3, lower_is_better=True),
        Figure("checkpoint.write_request_seconds.p99", "Checkpoint write p99", "ms", 1e3, lower_is_better=True),
        Figure("checkpoint.fsync_seconds.mean", "Checkpoint fsync", "ms", 1e3, lower_is_better=True),
        Figure("checkpoint.fsync_seconds.p99", "Checkpoint fsync p99", "ms", 1e3, lower_is_better=True),
        Figure("checkpoint.read_request_seconds.mean", "Restore read", "ms", 1e3, lower_is_better=True),
        Figure("checkpoint.read_request_seconds.p99", "Restore read p99", "ms", 1e3, lower_is_better=True),
        *(figure for view in VIEWS for figure in view.more_figures),
    )
}
NOISE_PERCENT = 2.0
SAME_PERCENT = 2.0
# The probability of any false alarm among the rates, which decide the verdict, and among the other figures.
# They leave a margin below 5%, since Welch's interval is approximate and noise is not quite log-normal.
_RISK_OF_RATES = 0.03
_RISK_OF_OTHERS = 0.01
# An interval that reaches further than this factor to either side says nothing of use about the size of a change.
_WIDEST_FACTOR = 2.0
# Below this share, of 100% or of the time of training, a figure is near 0, and its ratio to another is mostly noise.
_LEAST_SHARE = 0.01
_WAITS = ("train.stall_seconds", "train.sync_seconds", "checkpoint.blocked_seconds")

Basis = Literal["repeats", "epochs", "experiments"]  # what the noise was estimated from
ChangeVerdict = Literal["better", "worse", "same", "unclear"]
WhyNoInterval = Literal["near_zero", "no_repeats", "too_noisy"]
Verdict = Literal["slower", "faster", "mixed", "same", "unclear"]


class Change(Model):
    """How one figure changed from A to B."""

    a: float | None = means("Its mean in A. It is `null` for all experiments together.")
    b: float | None = means("The same, in B.")
    change_percent: float | None = means("From A to B. It is `null` for a figure near 0.")
    interval_percent: list[float] | None = means("The least and the most that the change may be.")
    why_no_interval: WhyNoInterval | None = means("Why that is `null`.")
    basis: Basis | None = means("What the noise was estimated from.")
    verdict: ChangeVerdict = means("What B is.")


class CheckpointChange(Change):
    """The change of a figure that depends on whether the checkpoints were durable."""

    durable: Sides[bool | None] = means("Whether each side's were.")


Changes = dict[str, CheckpointChange | Change]  # by the figure's key


class ComparedExperiment(Model):
    """An experiment that both sides have."""

    keys: dict[str, Value] = means("The settings that tell it from the others.")
    runs: Sides[int] = means("Its repeats.")
    figures: Changes = means("Each figure that both sides measured.")


class RateChange(NamedTuple):
    """The change of one of `RATES`, in one experiment or in all together."""

    experiment: dict[str, Value] | None  # its keys, or None for all together
    key: str
    change: Change


class Comparison(Model):
    """What `dlio compare --json` prints."""

    schema: int = means("The version of this format.", default=1)
    verdict: Verdict = means("What B is, by its rates.", default="unclear")
    differences: Differences = means("What differs within the experiments.")
    experiments: list[ComparedExperiment] = means("Those that both sides have.")
    overall: Changes = means("The rates of all experiments together, if there are several.")
    only_in: Sides[list[dict[str, Value]]] = means("The keys of the experiments that the other side lacks.")
    failed_runs: Sides[int] = means("Runs that did not end well, and are left out.")
    warnings: list[str] = means("What to know before trusting the verdict.")
    failure: str | None = means("Why `--fail-if-slower` fails, if it does.", default=None)

    def rates(self) -> list[RateChange]:
        tables = [(None, self.overall), *((experiment.keys, experiment.figures) for experiment in self.experiments)]
        return [RateChange(keys, key, figures[key]) for keys, figures in tables for key in RATES if key in figures]

    def has_statistics(self) -> bool:
        """Return whether the noise of any rate could be estimated, however large it turned out."""
        return any(rate.change.basis for rate in self.rates())


class _Estimate(NamedTuple):
    """A figure on both sides, their ratio, and the uncertainty of that ratio."""

    key: str
    a: float | None
    b: float | None
    ratio: float | None = None
    basis: Basis | None = None
    error: LogVariance | None = None
    near_zero: bool = False  # then the ratio gives a direction at most, and no size


def _values_within(record: RunRecord, key: str) -> list[float]:
    """Return the figure for each epoch or checkpoint of a run, if it has several and none is 0."""
    series = record.rate_series.get(key) or [epoch.get(key) for epoch in record.epochs]
    values = [number(value) or 0 for value in series]
    return values if values[1:] and min(values) > 0 else []


def _is_near_zero(record: RunRecord, key: str) -> bool:
    whole = 0.0
    if key.endswith("_percent"):
        whole = 100
    elif key in _WAITS:
        whole = record.figures.get("train.seconds", 0)
    return record.figures[key] <= _LEAST_SHARE * whole


def _estimate(pair: Pair, key: str, noise: float) -> _Estimate | None:
    runs = [[record for record in side if key in record.figures] for side in (pair.a, pair.b)]
    a, b = ([record.figures[key] for record in side] for side in runs)
    if not a or not b or not any(a + b):
        return None
    near_zero = [any(_is_near_zero(record, key) for record in side) for side in runs]
    if all(near_zero) or min(a + b) <= 0:
        return _Estimate(key, fmean(a), fmean(b), near_zero=True)
    first, second = (geometric_mean(side) if side[1:] else side[0] for side in (a, b))
    bare = _Estimate(key, first, second, second / first, near_zero=any(near_zero))
    if len(a + b) > 2:
        return bare._replace(basis="repeats", error=of_ratio(a, b))
    parts = [_values_within(side[0], key) for side in runs]
    if not all(parts):
        return bare
    # The epochs of a run share its placement, caches and neighbours, so the noise between runs has to be assumed.
    error = of_ratio(*parts)._replace(assumed_variance=2 * math.log1p(noise / 100) ** 2)
    return bare._replace(basis="epochs", error=error)


def _overall(estimates: Sequence[_Estimate]) -> Iterator[_Estimate]:
    """Experiments are runs of their own, so a change that they share shows even where none was repeated."""
    for key in RATES:
        each = [
            (estimate.ratio, estimate.error, estimate.basis)
            for estimate in estimates
            if estimate.key == key and estimate.ratio
        ]
        if each[1:]:
            ratios, errors, bases = zip(*each, strict=True)
            basis: Basis = "repeats" if set(bases) == {"repeats"} else "experiments"
            error = of_sum(errors, 1 / len(each)) if basis == "repeats" else of_mean(ratios)
            yield _Estimate(key, None, None, geometric_mean(ratios), basis, error)


def _judged(estimate: _Estimate, risk: float) -> Change:
    """Return a figure's change. Where its interval is too wide to give, the direction may still be certain."""
    key, a, b, ratio, basis, error, near_zero = estimate
    half_width = error.half_width(risk) if error else math.inf
    verdict: ChangeVerdict = "unclear"
    if ratio and abs(math.log(ratio)) > half_width:
        verdict = "better" if (ratio < 1) == COMPARED[key].lower_is_better else "worse"
    interval = None
    why_no_interval: WhyNoInterval | None = None
    if near_zero or not ratio:
        why_no_interval = "near_zero"
    elif not error:
        why_no_interval = "no_repeats"
    elif half_width > math.log(_WIDEST_FACTOR):
        why_no_interval = "too_noisy"
    else:
        interval = [100 * (ratio * math.exp(reach) - 1) for reach in (-half_width, half_width)]
        if max(map(abs, interval)) <= SAME_PERCENT:
            verdict = "same"
    percent = 100 * (ratio - 1) if ratio and not near_zero else None
    return Change(
        a=a,
        b=b,
        change_percent=percent,
        interval_percent=interval,
        why_no_interval=why_no_interval,
        basis=basis,
        verdict=verdict,
    )


def _durable(records: Sequence[RunRecord]) -> bool | None:
    """Return False if any run's checkpoints were not durable, and else None unless all are known to have been."""
    marks = {record.labels.get(DURABLE) for record in records}
    if False in marks:
        return False
    return True if marks == {True} else None


def _mark_durability(figures: Changes, pairs: Sequence[Pair]) -> None:
    for key in [key for key in figures if depends_on_durability(key)]:
        a = _durable([record for pair in pairs for record in pair.a if key in record.figures])
        b = _durable([record for pair in pairs for record in pair.b if key in record.figures])
        figures[key] = figures[key].extended(CheckpointChange, durable=Sides(a=a, b=b))


def _changes(pairs: Sequence[Pair], noise: float) -> tuple[list[Changes], Changes]:
    """Return each pair's figures and the overall rates. Each risk is shared out, as by Bonferroni."""
    each = [[found for key in COMPARED if (found := _estimate(pair, key, noise))] for pair in pairs]
    everything = [estimate for estimates in each for estimate in estimates]
    overall = list(_overall(everything))
    tested = [estimate.key in RATES for estimate in everything if estimate.error]
    share = _RISK_OF_RATES / (2 if overall and any(tested) else 1)
    risk_of_a_rate = share / max(1, tested.count(True))
    risk_of_another = _RISK_OF_OTHERS / max(1, tested.count(False))

    def judged(estimate: _Estimate) -> Change:
        return _judged(estimate, risk_of_a_rate if estimate.key in RATES else risk_of_another)

    figures = [{estimate.key: judged(estimate) for estimate in estimates} for estimates in each]
    return figures, {estimate.key: _judged(estimate, share / len(overall)) for estimate in overall}


def _verdict(comparison: Comparison) -> Verdict:
    verdicts = {rate.change.verdict for rate in comparison.rates()}
    if {"worse", "better"} <= verdicts:
        return "mixed"
    if verdicts & {"worse", "better"}:
        return "slower" if "worse" in verdicts else "faster"
    return "same" if verdicts == {"same"} else "unclear"


def _warnings(pairs: Sequence[Pair], figures: Sequence[Changes], noise: float) -> list[str]:
    warnings = []
    if any(change.basis == "epochs" for table in figures for change in table.values()):
        warnings.append(
            f"Epochs cannot show how runs differ, so their intervals assume {noise:g}% of noise from run to run. "
            "Shared storage often has more: repeat each side three times or more, or set --noise."
        )
    cached = [change for table in figures for key, change in table.items() if key.endswith(".cached_percent")]
    if any(abs((change.a or 0) - (change.b or 0)) > 20 for change in cached):
        warnings.append("One side read far more from the page cache, so the change may not be the storage's.")
    marks = [change.durable for table in figures for change in table.values() if isinstance(change, CheckpointChange)]
    if any({sides.a, sides.b} == {True, False} for sides in marks):
        warnings.append(
            "Only one side's checkpoints were durable, so the change in their figures is not the storage's. "
            "Run both sides with checkpoint.fsync=true, on a storage device."
        )
    if any({run.path for run in pair.a} & {run.path for run in pair.b} for pair in pairs):
        warnings.append("Some runs are on both sides, which hides a change.")
    return warnings


def compare(
    a: Sequence[RunRecord], b: Sequence[RunRecord], ignored: Collection[str] = (), noise: float = NOISE_PERCENT
) -> Comparison:
    """Compare the runs `b` with the baseline `a`.

    `noise` is the standard deviation between runs, in percent, that is assumed where there are no repeats.
    """
    good = []
    failed = []
    warnings = []
    for name, side in (("a", a), ("b", b)):
        good.append([record for record in side if record.status == "ok" and record.figures.keys() & RATES])
        if not good[-1]:
            raise UsageError(
                f"{name.upper()} has no run that ended well and measured a rate. `dlio report` lists them."
            )
        failed.append(sum(record.status not in ("ok", "skipped", "disabled") for record in side))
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
    for pair, table in zip(pairs, figures, strict=True):
        _mark_durability(table, [pair])
    _mark_durability(overall, pairs)
    comparison = Comparison(
        differences=differences(pairs),
        experiments=[
            ComparedExperiment(keys=pair.keys, runs=Sides(a=len(pair.a), b=len(pair.b)), figures=table)
            for pair, table in zip(pairs, figures, strict=True)
        ],
        overall=overall,
        only_in=Sides(
            a=[pair.keys for pair in everything if not pair.b], b=[pair.keys for pair in everything if not pair.a]
        ),
        failed_runs=Sides(a=failed[0], b=failed[1]),
        warnings=warnings + _warnings(pairs, figures, noise),
    )
    if not comparison.rates():
        raise UsageError("A and B have no rate in common, as when one trains and the other only writes checkpoints.")
    comparison.verdict = _verdict(comparison)
    return comparison


def _of_rate(percent: float, is_time: bool) -> float:
    """Return the change of a rate, or of the inverse of a time."""
    return 100 / (1 + percent / 100) - 100 if is_time else percent


def regressions(comparison: Comparison, percent: float) -> tuple[list[RateChange], bool]:
    """Return the rates that fell by more than `percent`, and whether others may have.

    A fall counts if it stands out from the noise. If no noise could be estimated, the bare figures decide.
    """
    bare = not comparison.has_statistics()
    fallen = []
    doubtful = bare
    for rate in comparison.rates():
        change = rate.change
        lower_is_better = COMPARED[rate.key].lower_is_better
        interval = sorted(_of_rate(end, lower_is_better) for end in change.interval_percent or ())
        # A fall that is certain, and so small as to count as the same, still fails a limit that is smaller yet.
        certain = interval[1] < 0 if interval else bare or change.verdict == "worse"
        if certain and _of_rate(change.change_percent or 0, lower_is_better) < -percent:
            fallen.append(rate)
        elif change.verdict != "better":
            doubtful |= not interval or interval[0] < -percent
    return fallen, doubtful
