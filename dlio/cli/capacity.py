"""`dlio capacity`."""

import gc
from collections.abc import Sequence
from pathlib import Path

from dlio.cli.arguments import Parser, workload_from
from dlio.cli.terminal import Terminal
from dlio.cli.text import columns
from dlio.results.models.capacity import CapacityResult, TrialResult, Tuning
from dlio.study.capacity.driver import CapacitySearch
from dlio.study.capacity.planning import LONG_TRIAL_FACTOR
from dlio.study.capacity.trials import as_overrides, au_text
from dlio.units import format_rate, format_seconds, plural
from dlio.workload import Workload

_DESCRIPTION = (
    "Find the most accelerators that keep AU at or above metric.au, "
    "or the most users of a KV cache that keep kv_cache.first_token_target."
)
_BAR_WIDTH = 20
_ROW = "{:>12}  {:>6}  {:" + str(_BAR_WIDTH) + "}  {:>12}  {:>12}  {:>8}  {}"


def main(words: Sequence[str], terminal: Terminal) -> None:
    parser = Parser("dlio capacity", _DESCRIPTION, terminal)
    parser.add_workload()
    parser.add_argument(
        "--tune", action="store_true", help="also find the least read threads, transfer size and prefetch that do it"
    )
    options = parser.parse_intermixed_args(words)
    workload = workload_from(options, terminal)
    if workload.workflow.kv_cache:
        if options.tune:
            parser.error("--tune is for the readers of a training, and this workload serves a KV cache")
        _find_users(workload, terminal)
        return
    search = CapacitySearch(workload, terminal.cluster, terminal, tunes=options.tune)
    gc.freeze()  # A full collection through all that was imported would stop a trial's steps for 30 ms.

    def answer() -> None:
        if search.result:
            terminal.answer(search.result, lambda result: _describe(result, search.written))

    terminal.execute(search.execute, answer)


def _find_users(workload: Workload, terminal: Terminal) -> None:
    from dlio.cli.users_summary import summary
    from dlio.study.capacity.users.driver import UsersSearch

    search = UsersSearch(workload, terminal.cluster, terminal)
    gc.freeze()

    def answer() -> None:
        if search.result:
            terminal.answer(search.result, lambda result: summary(result, search.written))

    terminal.execute(search.execute, answer)


def _curve(trials: Sequence[TrialResult]) -> str:
    lines = [_ROW.format("Accelerators", "AU", "", "Needed", "Reached", "Took", "")]
    for trial in sorted(trials, key=lambda trial: trial.accelerators):
        outcome = "fed" if trial.fed else "not fed"
        line = _ROW.format(
            f"{trial.accelerators:,}",
            au_text(trial.au_percent),
            "#" * round(trial.au_percent / 100 * _BAR_WIDTH),
            format_rate(trial.needed_bytes_per_second),
            format_rate(trial.reached_bytes_per_second),
            format_seconds(trial.seconds),
            f"{outcome}, long" if trial.long else outcome,
        )
        lines.append(line)
    return "\n".join(line.rstrip() for line in lines)


def _tuned(tuning: Tuning, accelerators: int | None) -> str:
    trials = plural(len(tuning.trials), "more trial")
    if not tuning.settings:
        return f"nothing that was tried, in {trials}, was confirmed to feed them"
    overrides = as_overrides(tuning.settings)
    if accelerators:
        return f"{overrides}, found in {trials}"
    return f"{overrides} feed {plural(tuning.trials[-1].accelerators, 'accelerator')}. Search again with these."


def _capacity(result: CapacityResult, count: int) -> str:
    amount = plural(count, "accelerator")
    if count and result.lower_bound:
        amount = f"at least {amount}"
    if count and result.ranks > 1:
        amount += f" ({count // result.ranks:,} for each of {result.ranks:,} ranks)"
    confirmed = f"confirmed on a run {LONG_TRIAL_FACTOR} times as long" if result.confirmed else "not confirmed"
    return f"{amount} at an AU of {100 * result.workload['metric']['au']:g}% or more, {confirmed}"


def _describe(result: CapacityResult, written: Path | None) -> str:
    if not result.trials:
        return ""
    rows = []
    if result.accelerators is not None:
        needed = format_rate(result.needed_bytes_per_second)
        reached = format_rate(result.reached_bytes_per_second)
        rows += [
            ("Capacity", _capacity(result, result.accelerators)),
            ("Bandwidth", f"{needed} needed, {reached} reached"),
            ("Bound", f"{result.bound or 'unknown'}. {result.text}"),
        ]
    if result.tuning and result.status == "ok":
        rows.append(("Tuned", _tuned(result.tuning, result.accelerators)))
    if written:
        rows.append(("Result", str(written)))
    return _curve(result.trials) + (f"\n\n{columns(rows)}" if rows else "")
