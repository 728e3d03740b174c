"""`dlio plan`."""

import argparse
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from dlio.cli.arguments import Parser, source_and_overrides, workload_from
from dlio.cli.checkpoints import plan_rows
from dlio.cli.terminal import Terminal
from dlio.cli.text import columns
from dlio.phases.checkpoint.planning import ranks_needed, ranks_that_fit
from dlio.planner import Hosts, files_by_the_rule, plan
from dlio.resources import usable_memory_bytes
from dlio.results.mlperf import reason_of
from dlio.study.launch.binding import suggested_launcher
from dlio.units import format_bytes, format_seconds, parse_bytes, plural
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
    count = 1 if options.hosts is None else options.hosts
    workload = workload_from(options, terminal)
    ranks = options.ranks
    if ranks is None:
        ranks = max(terminal.cluster.size, count) if terminal.cluster.size > 1 else ranks_needed(workload, count)
    if not 1 <= ranks <= _MOST_RANKS:
        parser.error(f"--ranks should be from 1 to {_MOST_RANKS}")
    if not 1 <= count <= ranks:
        parser.error(f"--hosts should be from 1 to the number of ranks, which is {ranks}")

    def work() -> dict[str, Any]:
        hosts = Hosts(count, options.host_memory or usable_memory_bytes())
        added = dict[str, Any]()
        launched = ranks_that_fit(workload, ranks)  # a run on any other number would be refused
        if options.hosts or options.host_memory:
            files = files_by_the_rule(workload, launched, hosts)
            stated = source_and_overrides(options.words)[1]
            added = {"dataset.num_files_train": files, "workflow.generate_data": True, "metric.size_rule": "mlperf"}
            added = {
                key: value for key, value in added.items() if key not in stated and value != value_of(workload, key)
            }
        command = _command(options.words, added, launched)
        return plan(completed(workload, added), ranks, hosts) | {"command": command}

    with terminal.cluster.together():
        document = terminal.cluster.first(work)
    terminal.answer(document, _describe)


def _without_secrets(key: str, value: Any) -> Iterator[str]:
    """Yield an override, a word for each key. A secret is unset, so that the AWS variables count, and not a file's."""
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _without_secrets(f"{key}.{name}", inner)
    else:  # an endpoint that has loaded holds no password, and without it the line would reach another server
        hidden = value is None or (key in SECRET_KEYS and not key.endswith(".endpoint_url"))
        yield f"{key}={'null' if hidden else value}"


def _shown(word: str) -> Iterable[str]:
    key, equals, text = word.partition("=")
    holds_secrets = equals and any(f"{secret}.".startswith(f"{key}.") for secret in SECRET_KEYS)
    return _without_secrets(key, value_from_text(key, text)) if holds_secrets else [word]


def _command(words: Sequence[str], added: dict[str, Any], ranks: int) -> str:
    """Return the line that does what was planned. It leaves out secrets, which the AWS variables can give."""
    shown = (part for word in words for part in _shown(word))
    launcher = suggested_launcher(ranks)
    return shlex.join(
        [*launcher, "dlio", "run", *shown, *(f"{key}={str(value).lower()}" for key, value in added.items())]
    )


def _describe(planned: dict[str, Any]) -> str:
    rows = (_dataset_rows(planned) if planned["dataset"] else []) + plan_rows(planned)
    if rule := planned["size_rule"]:
        least = f"at least {plural(rule['least_files'], 'file')}, for {reason_of(rule)}"
        verdict = "This is a trial, too small" if rule["too_small"] else "This is large enough"
        rows.append(("MLPerf Storage", f"{least}. {verdict}. Only MLCommons' own code gives official results."))
    return (columns(rows) + "\n\n" if rows else "") + str(planned["command"])


def _dataset_rows(planned: dict[str, Any]) -> list[tuple[str, str]]:
    keys = planned["workload"]
    dataset = planned["dataset"]
    train = planned["train"]
    memory = planned["memory"]
    reader = keys["reader"]
    rate = planned["io"]["bytes_per_second_needed"]
    parts = {"queue": "queue", "batch in use": "batch", "shuffle buffer": "shuffle", "samples kept": "kept"}
    parts["as its group's reader"] = "collective"
    held = (f"{name} {format_bytes(size)}" for name, part in parts.items() if (size := memory[f"{part}_bytes"]))
    rows = [
        (
            "Dataset",
            f"{plural(dataset['files'], keys['dataset']['format'] + ' file')}, {plural(dataset['samples'], 'sample')}, "
            f"{format_bytes(dataset['bytes'])}, in {keys['dataset']['data_folder']}",
        ),
        ("Access", f"{reader['access']}, {reader['file_access']}, on {plural(planned['ranks'], 'rank')}"),
        (
            "Steps",
            f"{plural(train['epochs'], 'epoch')} of {plural(train['steps_per_epoch'], 'step')} of "
            f"{plural(reader['batch_size'], 'sample')} on {plural(planned['accelerators'], 'accelerator')}; "
            + (
                "a real step"
                if train["compute_seconds"] is None
                else f"{format_seconds(train['compute_seconds'])} of compute"
            ),
        ),
        (
            "Read",
            f"at least {format_bytes(planned['io']['bytes_read'])}"
            + (f", at {format_bytes(rate)}/s to keep the accelerators busy" if rate else ""),
        ),
        ("Memory a rank", f"about {format_bytes(memory['bytes_per_rank'])}: {', '.join(held)}"),
    ]
    if evaluation := planned["evaluation"]:
        files = plural(evaluation["dataset"]["files"], "file")
        steps = plural(evaluation["steps_per_epoch"], "step")
        size = format_bytes(evaluation["dataset"]["bytes"])
        times = plural(evaluation["epochs"], "time")
        rows.append(("Evaluation", f"{files}, {size}, in valid/; {steps}, {times}"))
    return rows
