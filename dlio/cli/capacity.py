"""`dlio capacity`."""

import gc
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dlio.cli.arguments import Parser, workload_from
from dlio.cli.terminal import Terminal
from dlio.cli.text import columns
from dlio.study.capacity.driver import Search
from dlio.study.capacity.planning import LONGER
from dlio.study.capacity.trials import au_text, overrides
from dlio.units import format_bytes, format_seconds, plural

_BAR = 20
_ROW = "{:>12}  {:>6}  {:" + str(_BAR) + "}  {:>12}  {:>12}  {:>8}  {}"


def main(words: Sequence[str], terminal: Terminal) -> None:
    parser = Parser("dlio capacity", "Find the most accelerators that keep AU at or above metric.au.", terminal)
    parser.add_workload()
    parser.add_argument(
        "--tune", action="store_true", help="also find the least read threads, transfer size and prefetch that do it"
    )
    options = parser.parse_intermixed_args(words)
    search = Search(workload_from(options, terminal), terminal.cluster, terminal, tunes=options.tune)
    gc.freeze()  # as in a run

    def answer() -> None:
        if search.document:
            terminal.answer(search.document, lambda found: _describe(found, search.written))

    terminal.execute(search.execute, answer)


def _rates(figures: dict[str, Any]) -> list[str]:
    return [f"{format_bytes(figures[f'{name}_bytes_per_second'])}/s" for name in ("needed", "reached")]


def _curve(trials: list[dict[str, Any]]) -> str:
    lines = [_ROW.format("Accelerators", "AU", "", "Needed", "Reached", "Took", "")]
    for trial in sorted(trials, key=lambda trial: trial["accelerators"]):
        au = trial["au_percent"]
        outcome = ("fed" if trial["fed"] else "not fed") + ", long" * trial["long"]
        figures = (
            au_text(au),
            "#" * round(au / 100 * _BAR),
            *_rates(trial),
            format_seconds(trial["seconds"]),
        )
        lines.append(_ROW.format(f"{trial['accelerators']:,}", *figures, outcome))
    return "\n".join(line.rstrip() for line in lines)


def _tuned(found: dict[str, Any]) -> str:
    settings = found["tuning"]["settings"]
    trials = found["tuning"]["trials"]
    if not settings:
        return f"nothing that was tried, in {plural(len(trials), 'more trial')}, was confirmed to feed them"
    words = overrides(settings)
    if found["accelerators"]:
        return f"{words}, found in {plural(len(trials), 'more trial')}"
    return f"{words} feed {plural(trials[-1]['accelerators'], 'accelerator')}. Search again with these."


def _describe(found: dict[str, Any], written: Path | None) -> str:
    count = found["accelerators"]
    ranks = found["ranks"]
    rows = list[tuple[str, str]]()
    if count is not None:
        amount = "at least " * bool(found["lower_bound"] and count) + plural(count, "accelerator")
        amount += f" ({count // ranks:,} for each of {ranks:,} ranks)" * bool(count and ranks > 1)
        sure = f"confirmed on a run {LONGER} times as long" if found["confirmed"] else "not confirmed"
        rows += [
            ("Capacity", f"{amount} at an AU of {100 * found['workload']['metric']['au']:g}% or more, {sure}"),
            ("Bandwidth", "{} needed, {} reached".format(*_rates(found))),
            ("Bound", f"{found['bound'] or 'unknown'}. {found['text']}"),
        ]
    if found["tuning"] and found["status"] == "ok":
        rows.append(("Tuned", _tuned(found)))
    if written:
        rows.append(("Result", str(written)))
    return f"{_curve(found['trials'])}\n\n{columns(rows) if rows else ''}".rstrip() if found["trials"] else ""
