"""The command line that repeats a run or a search, from the workload that it stored."""

import json
import shlex
from collections.abc import Iterator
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


def _changed(keys: Json, defaults: Json, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in keys.items():
        default = defaults.get(name)
        if isinstance(value, dict) and (value or isinstance(default, dict)) and prefix.count(".") < 3:
            yield from _changed(value, default if isinstance(default, dict) else {}, f"{prefix}{name}.")
        elif value is not None and value != default:
            yield f"{prefix}{name}", value


def _typed(key: str, value: Any) -> str:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    return exact_bytes(value) if type(value) is int and size_suffix(key) is not None else spell(value)


def _wrapped(words: list[str]) -> str:
    lines = [words[0]]
    for word in map(shlex.quote, words[1:]):
        if len(lines[-1]) + len(word) < _LINE_LETTERS:
            lines[-1] += f" {word}"
        else:
            lines.append(f"    {word}")
    return " \\\n".join(lines)


def _notes(workload: Json, hosts: int, secrets: list[str]) -> Iterator[str]:
    if hosts > 1:
        yield f"Its ranks ran on {plural(hosts, 'host')}. Name as many to mpiexec, as with --hosts a,b in MPICH."
    reads_files = dig(workload, "workflow.train") and dig(workload, "reader.data_loader") != "synthetic"
    if reads_files and not dig(workload, "workflow.generate_data"):
        yield (
            "It reads a dataset that was already there. Without that, add workflow.generate_data=true "
            "and name an empty dataset.data_folder."
        )
    if secrets:
        yield f"Secrets are left out. Set {named(secrets)} in the environment to what they were."


def repeat_of(subcommand: str, workload: Json, ranks: int, hosts: int) -> Repeat:
    """Return the command that sets each key which is not at its default. The `workload` has its secrets masked."""
    keys = dict(_changed(workload, default_keys()))
    # A repeat must not add its result to the original's folder, which may be a sweep's.
    keys = {key: value for key, value in keys.items() if key != "output.folder"}
    if keys.get("reader.interleave_files") == dig(workload, "reader.read_threads"):
        keys.pop("reader.interleave_files", None)  # The run filled it in. Left unset, it follows what `--tune` tries.
    words = [f"mpiexec -n {ranks} dlio {subcommand}" if ranks > 1 else f"dlio {subcommand}"]
    secrets: list[str] = []
    for key, value in keys.items():
        text = _typed(key, value)
        while MASK in text:
            secrets.append(f"DLIO_SECRET_{len(secrets) + 1}")
            text = text.replace(MASK, f"${{oc.env:{secrets[-1]}}}", 1)
        words.append(f"{key}={text}")
    return Repeat(_wrapped(words), tuple(_notes(workload, hosts, secrets)))


def repeat_of_run(record: RunRecord) -> Repeat | None:
    """Return None for what `dlio run` did not do, such as another tool's run."""
    result = record.result
    if not isinstance(result, RunResult) or not result.workload:
        return None
    command, notes = repeat_of("run", result.workload, result.ranks, result.hosts)
    if neighbours := record.settings.get("mix.neighbours"):
        notes += (f"This runs it alone. `dlio mix` ran it beside {neighbours}.",)
    if launch := [f"{key}={spell(value)}" for key, value in record.settings.items() if _shapes_launch(key)]:
        notes += (f"Its sweep started it with {named(launch)}.",)
    return Repeat(command, notes)


def _shapes_launch(key: str) -> bool:
    return key.startswith(("launch.", "runtime.")) and key != "launch.ranks"
