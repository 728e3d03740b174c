"""`dlio mix`."""

import argparse
import gc
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from dlio.cli.arguments import Parser, count, load, split_overrides
from dlio.cli.terminal import Terminal
from dlio.compat.dlio_benchmark.workloads import DIALECT
from dlio.errors import UsageError
from dlio.meters.progress import log
from dlio.results.models.mix import MixResult
from dlio.study.mix.process import TENANT_FLAG
from dlio.units import named
from dlio.workload import Parameters, load_workload
from dlio.workload.keys.storage import SECRET_KEYS

_DESCRIPTION = """Run each workload alone, then all at once, and give each one's slowdown.

KEY=VALUE is for all workloads, and NAME:KEY=VALUE for the one of that name or number, as in 2:reader.batch_size=8.
The launch keys of a sweep say how their ranks are started."""


def _options(words: Sequence[str], terminal: Terminal) -> argparse.Namespace:
    parser = Parser("dlio mix", _DESCRIPTION, terminal)
    add = parser.add_argument
    add("words", nargs="*", metavar="WORKLOAD [NAME:]KEY=VALUE", help="two or more presets or YAML files; overrides")
    add("--duration", metavar="TIME", help="of each run, such as 90 or 10m (default: train.duration, or else 30 s)")
    add("--ranks", type=_counts, metavar="N[,N...]", help="the processes of every workload, or of each (default: 1)")
    add(TENANT_FLAG, action="store_true", help=argparse.SUPPRESS)
    return parser.parse_intermixed_args(words)


def _counts(text: str) -> list[int]:
    return [count(part) for part in text.split(",")]


def _sources_and_assignments(words: Sequence[str]) -> tuple[list[str], list[str]]:
    sources: list[str] = []
    assignments: list[str] = []
    follows_secret = False
    for word in words:
        is_source = "=" not in word or os.path.isfile(word)
        if is_source and follows_secret and not os.path.isfile(word):  # It may be the rest of that secret.
            raise UsageError("expected KEY=VALUE after a secret, not a word. Name the workloads first.")
        (sources if is_source else assignments).append(word)
        follows_secret = word.partition("=")[0].endswith(SECRET_KEYS)
    return sources, assignments


def keys_of_each(names: Sequence[str], assignments: Sequence[str], ranks: list[int] | None) -> list[Parameters]:
    """A tenant's own keys override those for all."""
    if ranks and len(ranks) not in (1, len(names)):
        raise UsageError(f"--ranks has {len(ranks)} numbers for {len(names)} workloads. Give one, or one for each.")
    places = {str(place + 1): place for place in range(len(names))} | {name: place for place, name in enumerate(names)}
    for_all = []
    own: list[list[str]] = [[] for _ in names]
    for word in assignments:
        name, colon, _ = word.partition("=")[0].rpartition(":")
        if not colon:
            for_all.append(word)
        elif name in places:
            own[places[name]].append(word.removeprefix(f"{name}:"))
        else:
            raise UsageError(f"no workload is named {name}. They are {named(names)}, or 1 to {len(names)}.")
    launches = [{"launch.ranks": ranks[place % len(ranks)]} if ranks else {} for place in range(len(names))]
    return [launch | split_overrides([*for_all, *words]) for launch, words in zip(launches, own, strict=True)]


def _seconds(text: str | None, stated: Iterable[float | None], default: float) -> float:
    if text is None:
        return max(filter(None, stated), default=default)
    try:
        seconds = load_workload(None, {"train.duration": text}).train.duration
    except UsageError as error:
        raise UsageError(str(error).replace("train.duration", "--duration")) from None
    assert seconds
    return seconds


def main(words: Sequence[str], terminal: Terminal) -> None:
    options = _options(words, terminal)
    if options.as_tenant:
        _run_as_tenant(options, terminal)
        return
    from dlio.study.mix.driver import Mix
    from dlio.study.mix.planning import DEFAULT_SECONDS, MOST_TENANTS, plan_tenant, tenant_names

    log.setLevel((options.log_level or "info").upper())
    if terminal.cluster.size > 1:
        raise UsageError("dlio mix starts each workload's ranks itself. Run it without a launcher, and give --ranks.")
    sources, assignments = _sources_and_assignments(options.words)
    if not 2 <= len(sources) <= MOST_TENANTS:
        raise UsageError(f"dlio mix takes 2 to {MOST_TENANTS} workloads, as in `dlio mix serve.yaml checkpoint.yaml`.")
    names = tenant_names(sources)
    keys = keys_of_each(names, assignments, options.ranks)
    tenants = [plan_tenant(name, source, own, DIALECT) for name, source, own in zip(names, sources, keys, strict=True)]
    seconds = _seconds(options.duration, (tenant.workload.train.duration for tenant in tenants), DEFAULT_SECONDS)
    mix = Mix(tenants, seconds, terminal)
    try:
        mix.execute()
    finally:
        if mix.result:
            terminal.answer(mix.result, lambda result: _describe(result, mix.written))


class _TenantTerminal(Terminal):
    def warn(self, warnings: Iterable[str]) -> None:
        """The mix gives them once, from the results."""


def _run_as_tenant(options: argparse.Namespace, terminal: Terminal) -> None:
    from dlio.runner import Runner
    from dlio.study.mix.cues import StreamCues

    cluster = terminal.cluster
    terminal = _TenantTerminal(cluster, as_json=False, out=terminal.out)
    cues = StreamCues(cluster, terminal.out)
    source, overrides = cluster.first(cues.receive_job)
    runner = Runner(load(source, overrides, options, terminal), cluster, terminal, cues=cues)
    gc.freeze()  # A full collection through all that was imported would stop the steps for 30 ms.

    def answer() -> None:
        if runner.result and terminal.speaks:
            cues.send_result(runner.result.to_json())

    terminal.execute(runner.execute, answer)


def _describe(result: MixResult, written: Path | None) -> str:
    from dlio.report.mixes import slowdown_rows
    from dlio.report.tables import grid

    if result.status != "ok":
        return f"The runs so far are in {written}." if written else ""
    rows = [["Tenant", "", "Alone", "Together", "Slowdown"]]
    for tenant in result.tenants:
        rows += [["" if place else tenant.name, *row] for place, row in enumerate(slowdown_rows(tenant))]
    return "\n".join([*grid(rows, (2, 3, 4)), *([f"\nResult  {written}"] if written else [])])
