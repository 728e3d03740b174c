"""`dlio compare`."""

import argparse
from collections.abc import Iterator, Sequence
from contextlib import suppress

from dlio.cli.arguments import Parser
from dlio.cli.terminal import Terminal
from dlio.cli.text import columns
from dlio.compat.records import RECORD_TRANSLATOR
from dlio.errors import CheckFailedError
from dlio.meters.progress import log
from dlio.report.discovery import read_records
from dlio.report.formatting import digits, printable, spell
from dlio.report.key_lookup import full_key
from dlio.report.record import Value
from dlio.report.tables import grid
from dlio.study.comparison import (
    COMPARED,
    NOISE_PERCENT,
    SAME_PERCENT,
    Change,
    CheckpointChange,
    Comparison,
    RateChange,
    compare,
    regressions,
)
from dlio.units import named, plural

_CHANGE_WORDS = {"better": "better", "worse": "worse", "same": "the same", "unclear": "cannot tell"}
_WHY_NO_INTERVAL = {"no_repeats": "-", "near_zero": "near 0", "too_noisy": "too noisy"}
VERDICT_SENTENCES = {
    "slower": "B is slower",
    "faster": "B is faster",
    "mixed": "B is slower in some respects, and faster in others",
    "same": f"B is as fast as A, to within {SAME_PERCENT:g}%",
    "unclear": "The data cannot tell whether B is slower or faster",
}


def _percent(text: str) -> float:
    with suppress(ValueError):
        if 0 <= (percent := float(text.removesuffix("%"))) < 100:
            return percent
    raise argparse.ArgumentTypeError(f"{text!r} should be a percentage from 0 to under 100, such as 5")


def main(words: Sequence[str], terminal: Terminal) -> None:
    description = "Show what differs between two sets of runs, and how each figure changed from A to B."
    parser = Parser("dlio compare", description, terminal, keys=False)
    add = parser.add_argument
    add("a", metavar="A", help="the baseline: a result, a folder of repeats, a sweep, or whatever `dlio report` reads")
    add("b", metavar="B", help="what to compare with it")
    add("--fail-if-slower", type=_percent, metavar="PERCENT", help="exit with 3 if a rate fell by more than this")
    noise = "the deviation between runs to assume where there are no repeats (%(default)g)"
    add("--noise", type=_percent, metavar="PERCENT", default=NOISE_PERCENT, help=noise)
    add("--ignore", metavar="KEY", action="append", default=[], help="take runs that differ only in this as repeats")
    options = parser.parse_intermixed_args(words)
    log.setLevel((options.log_level or "info").upper())
    with terminal.cluster.together():
        failure = terminal.cluster.first(lambda: _compare(options, terminal))
    if failure:  # on every rank, so that mpiexec passes on its exit status
        raise CheckFailedError(printable(failure))


def _compare(options: argparse.Namespace, terminal: Terminal) -> str | None:
    """Print the comparison, and return why --fail-if-slower fails, if it does."""
    a, warnings_of_a = read_records([options.a], RECORD_TRANSLATOR)
    b, warnings_of_b = read_records([options.b], RECORD_TRANSLATOR)
    comparison = compare(a, b, [full_key(name, a + b) for name in options.ignore], options.noise)
    failure = None if options.fail_if_slower is None else _failure(comparison, options.fail_if_slower)
    comparison.failure = failure
    comparison.warnings = [*warnings_of_a, *warnings_of_b, *comparison.warnings]
    terminal.answer(comparison, lambda comparison: "\n\n".join(_sections(comparison, options)))
    return failure


def _failure(comparison: Comparison, percent: float) -> str | None:
    fallen, doubtful = regressions(comparison, percent)
    if not comparison.has_statistics():
        comparison.warnings.append("With no repeats and one epoch, --fail-if-slower goes by the bare figures.")
    elif doubtful and not fallen:
        comparison.warnings.append(
            f"The data cannot tell whether a rate fell by over {percent:g}%. More repeats would."
        )
    if fallen:
        return f"B is slower than A by more than {percent:g}%: {named([_describe_rate(rate) for rate in fallen])}."
    if (lost := comparison.only_in.a) and comparison.failed_runs.b:
        return f"B has runs that failed, and no figures for {named(list(map(experiment_name, lost)))}."
    return None


def experiment_name(keys: dict[str, Value] | None) -> str:
    return "all together" if keys is None else " ".join(f"{key}={spell(value)}" for key, value in keys.items())


def _signed(percent: float | None) -> str:
    """Write a change as `+5.0%`, or from 1,000% on as a factor."""
    if percent is None:
        return "-"
    if percent < 999.95:
        return f"{percent:+.1f}%"
    times = 1 + percent / 100
    return f"x{times:,.0f}" if 999.5 <= times < 1e6 else f"x{times:.3g}"


def _durability(change: Change) -> str:
    if not isinstance(change, CheckpointChange):
        return ""
    sides = [side for side, durable in change.durable.items() if durable is False]
    if not sides:
        return ""
    return ", not durable" if sides[1:] else f", not durable in {sides[0]}"


def _describe_rate(rate: RateChange) -> str:
    keys, key, change = rate
    where = f" ({experiment_name(keys)})" if experiment_name(keys) else ""
    return f"{COMPARED[key].title.lower()} {_signed(change.change_percent)}{_durability(change)}{where}"


def figure_row(key: str, change: Change) -> list[str]:
    figure = COMPARED[key]
    interval = change.interval_percent
    return [
        figure.heading + _durability(change),
        *(digits(value and value * figure.scale) for value in (change.a, change.b)),
        _signed(change.change_percent),
        " to ".join(map(_signed, interval)) if interval else _WHY_NO_INTERVAL[change.why_no_interval or "no_repeats"],
        change.basis or "-",
        _CHANGE_WORDS[change.verdict],
    ]


def _figures(comparison: Comparison) -> list[str]:
    """Return the lines of the table. With several experiments it has only the rates."""
    heading = ["Figure", "A", "B", "Change", "Interval", "From", "B is"]
    first, *others = comparison.experiments
    if not others:
        return grid([heading, *(figure_row(*figure) for figure in first.figures.items())], range(1, 5))
    names = list(first.keys)
    rates = sorted(comparison.rates(), key=lambda rate: rate.experiment is None)
    rows = [
        [*(spell(keys[name]) if keys else "all" for name in names), *figure_row(key, change)]
        for keys, key, change in rates
    ]
    return grid([names + heading, *rows], range(len(names) + 1, len(names) + 5))


def verdict_detail(comparison: Comparison) -> str:
    """Return the sentence that follows the verdict: what has moved, or how to get a clear answer. It may be empty."""
    rates = comparison.rates()
    if moved := [_describe_rate(rate) for rate in rates if rate.change.verdict in ("worse", "better")]:
        return f"{named(moved)}."
    if comparison.verdict != "unclear":
        return ""
    if any(change.why_no_interval == "too_noisy" for *_, change in rates):
        return "The runs are too few for how much they differ. Repeat each side more often."
    if not comparison.has_statistics():
        return "An interval takes repeats, or two epochs or more."
    return "More repeats on each side would narrow the intervals."


def _verdict_text(comparison: Comparison) -> str:
    has_moved = any(rate.change.verdict in ("worse", "better") for rate in comparison.rates())
    return f"{VERDICT_SENTENCES[comparison.verdict]}{':' if has_moved else '.'} {verdict_detail(comparison)}".rstrip()


def _sections(comparison: Comparison, options: argparse.Namespace) -> Iterator[str]:
    experiments = comparison.experiments
    rows = []
    for side in "ab":
        runs = plural(sum(getattr(experiment.runs, side) for experiment in experiments), "run")
        of = f" of {len(experiments):,} experiments" if experiments[1:] else ""
        rows.append((side.upper(), f"{getattr(options, side)}: {runs}{of}"))
    if not experiments[1:] and experiments[0].keys:
        rows.append(("Matched", experiment_name(experiments[0].keys)))
    rows += [
        (f"Only in {side}", named(list(map(experiment_name, lone))))
        for side, lone in comparison.only_in.items()
        if lone
    ]
    yield columns([(name, printable(text)) for name, text in [*rows, ("Verdict", _verdict_text(comparison))]])
    for part, keys in vars(comparison.differences).items():
        lines = [
            [key, *(named(list(map(spell, values))) for _, values in sides.items())] for key, sides in keys.items()
        ]
        yield "\n".join(grid([[part.title(), "A", "B"], *lines], ())) if lines else f"No difference in the {part}."
    yield "\n".join(_figures(comparison))
