"""`dlio plan`."""

import argparse
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence

from dlio.cli.arguments import Parser, source_and_overrides, workload_from
from dlio.cli.plan_summary import summary
from dlio.cli.terminal import Terminal
from dlio.planner import Hosts, least_files_for_mlperf, plan
from dlio.planner.models import RunPlan
from dlio.planner.ranks import ranks_needed, ranks_that_fit
from dlio.resources import usable_memory_bytes
from dlio.study.launch.binding import suggested_launcher
from dlio.units import parse_bytes
from dlio.workload import Parameters, Workload
from dlio.workload.keys import completed, value_of
from dlio.workload.keys.storage import SECRET_KEYS
from dlio.workload.loading import value_from_text

_MOST_RANKS = 10**6


def _memory_size(text: str) -> int:
    try:
        size = parse_bytes(text)
    except ValueError:
        size = 0
    if size < 2**20:
        raise argparse.ArgumentTypeError(f"expected a size with its unit, such as 512GiB, not {text!r}")
    return size


def main(words: Sequence[str], terminal: Terminal) -> None:
    parser = Parser("dlio plan", "Show the bytes, steps and memory of a run. Nothing is written.", terminal)
    parser.add_workload()
    parser.add_argument("--ranks", type=int, help="default: as launched, else what the model needs, else one a host")
    parser.add_argument("--hosts", type=int, help="size the dataset by MLPerf Storage's rule, for so many hosts")
    parser.add_argument("--host-memory", type=_memory_size, metavar="SIZE", help="the same; default: this host's")
    options = parser.parse_intermixed_args(words)
    host_count = 1 if options.hosts is None else options.hosts
    workload = workload_from(options, terminal)
    ranks = options.ranks
    if ranks is None:
        launched = terminal.cluster.size
        ranks = max(launched, host_count) if launched > 1 else ranks_needed(workload, host_count)
    if not 1 <= ranks <= _MOST_RANKS:
        parser.error(f"--ranks should be from 1 to {_MOST_RANKS}")
    if not 1 <= host_count <= ranks:
        parser.error(f"--hosts should be from 1 to the number of ranks, which is {ranks}")

    def work() -> RunPlan:
        hosts = Hosts(host_count, options.host_memory or usable_memory_bytes())
        to_launch = ranks_that_fit(workload, ranks)  # A run on any other number would be refused.
        added = _mlperf_keys(workload, options.words, to_launch, hosts) if options.hosts or options.host_memory else {}
        planned = plan(completed(workload, added), ranks, hosts)
        planned.command = _command(options.words, added, to_launch)
        return planned

    with terminal.cluster.together():
        planned = terminal.cluster.first(work)
    terminal.answer(planned, summary)


def _mlperf_keys(workload: Workload, words: Sequence[str], ranks: int, hosts: Hosts) -> Parameters:
    """Return the overrides that meet MLPerf Storage's size rule, but for keys that the command line sets."""
    _, stated = source_and_overrides(words)
    wanted = {
        "dataset.num_files_train": least_files_for_mlperf(workload, ranks, hosts),
        "workflow.generate_data": True,
        "metric.size_rule": "mlperf",
    }
    return {key: value for key, value in wanted.items() if key not in stated and value != value_of(workload, key)}


def _without_secrets(key: str, value: object) -> Iterator[str]:
    """Yield an override, a word for each key. A secret becomes null, so that the environment's is used."""
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _without_secrets(f"{key}.{name}", inner)
    else:
        # A valid endpoint holds no password, and without it the command would reach another server.
        hidden = value is None or (key in SECRET_KEYS and not key.endswith(".endpoint_url"))
        yield f"{key}={'null' if hidden else value}"


def _shown(word: str) -> Iterable[str]:
    key, equals, text = word.partition("=")
    holds_secrets = equals and any(f"{secret}.".startswith(f"{key}.") for secret in SECRET_KEYS)
    return _without_secrets(key, value_from_text(key, text)) if holds_secrets else [word]


def _command(words: Sequence[str], added: Parameters, ranks: int) -> str:
    """Return the line that does what was planned. It leaves out secrets, which the AWS variables can give."""
    shown = (part for word in words for part in _shown(word))
    overrides = (f"{key}={str(value).lower()}" for key, value in added.items())
    return shlex.join([*suggested_launcher(ranks), "dlio", "run", *shown, *overrides])
