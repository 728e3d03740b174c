"""`dlio imitate`."""

import argparse
import os
from collections.abc import Callable, Sequence
from typing import Any

from dlio.cli.arguments import Parser, load, split_overrides
from dlio.cli.terminal import Terminal
from dlio.cli.text import columns
from dlio.cli.workload_writer import check_new, commented, write_new
from dlio.compat.dlio_benchmark.workloads import DIALECT
from dlio.errors import CheckFailedError, UsageError
from dlio.meters.progress import log
from dlio.study.job_imitation.check import check, computing_seconds
from dlio.study.job_imitation.models import Check, Imitation, Provenance
from dlio.study.job_imitation.observation import Observation, observe
from dlio.study.job_imitation.overrides import overridden
from dlio.study.job_imitation.workload import draft_of, nested, placed
from dlio.study.launch.binding import suggested_launcher
from dlio.traces.opening import open_trace
from dlio.units import format_bytes, named, plural

_DESCRIPTION = """Write a workload that loads storage as a traced job did.

TRACE is what `dlio record` wrote, DFTracer's .pfw files, Darshan's logs or strace's output, or a folder of them."""
_FIGURES: dict[str, tuple[str, Callable[[Any], str]]] = {
    "bytes_read": ("Bytes read", format_bytes),
    "opens": ("Opens", "{:,}".format),
    "requests": ("Requests", "{:,}".format),
    "median_request_bytes": ("Median request", format_bytes),
    "bulk_request_bytes": ("Median by bytes", format_bytes),
    "sequential_percent": ("Sequential", "{:.0f}%".format),
    "requests_in_flight": ("Requests in flight", "{:.1f}".format),
    "au_percent": ("AU", "{:.1f}%".format),
}
_LONG_CHECK_SECONDS = 60
_TOOLS = {"dlio": "dlio record", "dftracer": "DFTracer", "darshan": "Darshan", "strace": "strace"}


def _share(text: str) -> float:
    try:
        share = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        share = 0
    if not 0 < share <= 1:
        raise argparse.ArgumentTypeError(f"{text!r} should be a share above 0 and up to 1, such as 0.1 for a tenth")
    return share


def _observed(paths: list[str]) -> Observation:
    trace = open_trace(paths)
    try:
        return observe(trace)
    except UsageError as error:
        raise UsageError(f"{named(paths)}: {error}") from None


def main(words: Sequence[str], terminal: Terminal) -> None:
    parser = Parser("dlio imitate", _DESCRIPTION, terminal, keys=False)
    parser.add_argument("words", nargs="+", metavar="TRACE", help="one job's files; then any KEY=VALUE to set")
    parser.add_argument("-o", "--write-workload", metavar="FILE", help="write it to a new YAML file, and not here")
    parser.add_argument("--scale", type=_share, default=1.0, metavar="SHARE", help="shrink the dataset, as with 0.1")
    parser.add_argument("--check", action="store_true", help="run the imitation, and set it beside the trace")
    options = parser.parse_intermixed_args(words)
    traces = [word for word in options.words if "=" not in word or os.path.exists(word)]
    overrides = split_overrides([word for word in options.words if word not in traces])
    if not traces:
        parser.error("name a trace")
    if terminal.cluster.size > 1:
        raise UsageError("`dlio imitate` is one process. Run it without a launcher: --check starts the ranks itself.")
    given = load(None, overrides, options, terminal)  # A mistake is found before the long work.
    if options.write_workload:
        check_new(options.write_workload)

    job = _observed(traces)
    draft = draft_of(job, options.scale)
    values = placed(overridden(draft.values, overrides, given, DIALECT))
    loaded = load(None, nested(values), options, terminal)
    imitation = Imitation(
        workload=nested(values),
        sources={key: Provenance(source=one.source, reason=one.reason) for key, one in values.items()},
        observed=job.summary,
        scale=draft.scale,
        warnings=job.warnings + draft.warnings,
    )
    if path := options.write_workload:
        write_new(path, _as_yaml(imitation), imitation.workload)
        imitation.output = path

    def run_check(_on_fatal: object) -> None:
        if job.files.is_mapped:
            raise UsageError("--check has nothing to compare with, since the trace does not show the reads of maps.")
        terminal.warn(imitation.warnings)
        log.info("Generating the imitation and running it.")
        if (seconds := computing_seconds(loaded, job.ranks)) > _LONG_CHECK_SECONDS:
            log.info("Its steps take %.0f min. --scale or train.computation_time=0 shortens that.", seconds / 60)
        imitation.check, warnings = check(draft._replace(values=values), loaded, imitation.observed)
        imitation.warnings += warnings
        if misses := imitation.check.misses:
            names = " and ".join(_FIGURES[name][0].lower() for name in misses)
            raise CheckFailedError(f"the imitation is too far from the job in its {names}.")

    terminal.execute(run_check if options.check else lambda _: None, lambda: terminal.answer(imitation, _describe))


def _command(imitation: Imitation, path: str) -> str:
    return " ".join([*suggested_launcher(imitation.observed.ranks), "dlio", "run", path])


def _job(imitation: Imitation) -> str:
    seen = imitation.observed
    return f"{plural(seen.ranks, 'rank')} that read {format_bytes(seen.bytes_read)} from {plural(seen.files, 'file')}"


def _as_yaml(imitation: Imitation) -> str:
    seen = imitation.observed
    heading = [
        f"Imitates {_job(imitation)}, as {_TOOLS[seen.trace]} saw them.",
        *(["The trace is cut, so this imitates the job only as far as the trace goes."] if seen.is_cut else []),
        f"Run it with: {_command(imitation, 'FILE')}",
    ]
    comments = {key: f"{one.source}: {one.reason}" for key, one in imitation.sources.items()}
    return "".join(f"# {line}\n" for line in heading) + commented(imitation.workload, comments)


def _comparison(found: Check) -> str:
    lines = [f"{'':20}{'Job':>12}{'Imitation':>12}"]
    for name, (title, spell) in _FIGURES.items():
        figures = (getattr(one, name) for one in (found.job, found.imitation))
        cells = "".join(f"{'unknown' if figure is None else spell(figure):>12}" for figure in figures)
        lines.append(f"{title:20}{cells}{'  too far apart' if name in found.misses else ''}")
    return "\n".join(lines)


def _describe(imitation: Imitation) -> str:
    if imitation.output:
        unknown = [key for key, one in imitation.sources.items() if one.source == "not in this kind of trace"]
        rows = [
            ("Job", _job(imitation)),
            ("Not in the trace", ", ".join(unknown)),
            ("Wrote", f"{imitation.output}. `{_command(imitation, imitation.output)}` generates and runs it."),
        ]
        text = columns(rows)
    else:
        text = _as_yaml(imitation).rstrip()
    return f"{text}\n\n{_comparison(imitation.check)}" if imitation.check else text
