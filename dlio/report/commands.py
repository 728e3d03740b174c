"""The command line that repeats a run or a search, from the workload that it stored."""

import json
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from dlio.documents import Json
from dlio.redaction import MASK
from dlio.report.formatting import spell
from dlio.report.key_types import size_suffix
from dlio.report.record import RunRecord, dig
from dlio.report.results import default_keys
from dlio.results.models.run import RunResult
from dlio.units import exact_bytes, named, plural

_LINE_LETTERS = 110


class Repeat(NamedTuple):
    """A command for a POSIX shell, and what else it takes to repeat the work."""

    command: str
    notes: tuple[str, ...]


def changed_keys(keys: Json, defaults: Json, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each dotted key of a stored workload that is not at its default, with its value."""
    for name, value in keys.items():
        default = defaults.get(name)
        if value == default:
            continue
        is_section = isinstance(value, dict) and prefix.count(".") < 2  # Deeper, it is the value of a plug-in's key.
        if is_section and (value or default is not None):
            yield from changed_keys(value, default if isinstance(default, dict) else {}, f"{prefix}{name}.")
        elif value is not None:
            yield f"{prefix}{name}", value


def _typed(key: str, value: Any) -> str:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    return exact_bytes(value) if type(value) is int and size_suffix(key) is not None else spell(value)


def _data_notes(workload: Json) -> Iterator[str]:
    reads_files = dig(workload, "workflow.train") and dig(workload, "reader.data_loader") != "synthetic"
    if reads_files and not dig(workload, "workflow.generate_data"):
        yield (
            "It reads a dataset that was already there. Without that, add workflow.generate_data=true "
            "and name an empty dataset.data_folder."
        )


def _overrides(workload: Json) -> Iterator[str]:
    """Yield a KEY=VALUE for each key that is not at its default."""
    keys = dict(changed_keys(workload, default_keys()))
    # A repeat must not write among the original's files, such as a sweep's, and a reader's host has no such places.
    for name in ("folder", "live", "log_file"):
        keys.pop(f"output.{name}", None)
    if not keys.get("workflow.checkpoint"):
        keys.pop("checkpoint.fsync", None)  # It has no effect then, and releases differ in its default.
    if keys.get("reader.interleave_files") == dig(workload, "reader.read_threads"):
        keys.pop("reader.interleave_files", None)  # The run filled it in. Left unset, it follows what `--tune` tries.
    return (f"{key}={_typed(key, value)}" for key, value in keys.items())


def _command(start: str, overrides: Iterable[str], notes: Iterable[str]) -> Repeat:
    """Join the words into lines. Each masked secret is taken from a variable of the environment."""
    lines = [start]
    secrets: list[str] = []
    for word in overrides:
        while MASK in word:
            secrets.append(f"DLIO_SECRET_{len(secrets) + 1}")
            word = word.replace(MASK, f"${{oc.env:{secrets[-1]}}}", 1)
        quoted = shlex.quote(word)
        if len(lines[-1]) + len(quoted) < _LINE_LETTERS:
            lines[-1] += f" {quoted}"
        else:
            lines.append(f"    {quoted}")
    if secrets:
        notes = [*notes, f"Secrets are left out. Set {', '.join(secrets)} in the environment to what they were."]
    return Repeat(" \\\n".join(lines), tuple(dict.fromkeys(notes)))


def repeat_of(subcommand: str, workload: Json, ranks: int, hosts: int) -> Repeat:
    """Return the command for a stored workload, whose secrets are masked."""
    start = f"mpiexec -n {ranks} dlio {subcommand}" if ranks > 1 else f"dlio {subcommand}"
    notes = list(_data_notes(workload))
    if hosts > 1:
        notes.append(f"It ran on {plural(hosts, 'host')}. Name as many to mpiexec, as with --hosts a,b in MPICH.")
    return _command(start, _overrides(workload), notes)


def repeat_of_run(record: RunRecord) -> Repeat | None:
    """Return None for what `dlio run` did not do, such as another tool's run."""
    result = record.result
    if not isinstance(result, RunResult) or not result.workload or "mix.neighbours" in record.settings:
        return None
    command, notes = repeat_of("run", result.workload, result.ranks, result.hosts)
    launch = [key for key in record.settings if key.startswith(("launch.", "runtime.")) and key != "launch.ranks"]
    if launch:
        notes += (f"Its sweep started it with {named([f'{key}={spell(record.settings[key])}' for key in launch])}.",)
    return Repeat(command, notes)


def repeat_of_mix(records: Sequence[RunRecord]) -> Repeat | None:
    """Return the command for the runs of one mix. It takes files, so it makes an empty workload for each tenant."""
    tenants = {str(one.settings["mix.tenant"]): one.result for one in records if isinstance(one.result, RunResult)}
    neighbours = {name for one in records for name in str(one.settings.get("mix.neighbours", "")).split(",") if name}
    if not neighbours or not neighbours <= tenants.keys():  # It was cut short, or `--where` left tenants out.
        return None
    names = [re.sub(r"[^\w-]", "_", name, flags=re.ASCII) for name in tenants]
    files = " ".join(f'"$tenants/{name}.yaml"' for name in names)
    ranks = ",".join(str(result.ranks) for result in tenants.values())
    start = f"tenants=$(mktemp -d) && echo {{}} | tee {files} >/dev/null && \\\ndlio mix {files} --ranks {ranks}"
    overrides = [
        f"{place}:{word}" for place, result in enumerate(tenants.values(), 1) for word in _overrides(result.workload)
    ]
    notes = [text for result in tenants.values() for text in _data_notes(result.workload)]
    if len({rank.host for result in tenants.values() for rank in result.per_rank or ()}) > 1:
        notes.append("It ran on several hosts. Give each tenant its own with NUMBER:launch.launcher_args.")
    return _command(start, overrides, notes)
