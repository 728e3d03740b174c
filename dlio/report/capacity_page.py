"""The page that a vendor hands to a buyer: the answers of capacity searches, and what it takes to trust them."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

from dlio.documents import Json
from dlio.report.amounts import distinct_settings
from dlio.report.checkpoint_tables import checkpoint_tables
from dlio.report.commands import Repeat, repeat_of, repeat_of_mix, repeat_of_run
from dlio.report.differing_keys import DifferingKeys
from dlio.report.formatting import title
from dlio.report.many_runs import many_runs
from dlio.report.record import LABELS, RunRecord, Value
from dlio.report.search_answers import answer_of
from dlio.report.searches import Search
from dlio.report.system_rows import system_rows
from dlio.results.checkpoints import describe_place
from dlio.results.models.capacity import CapacityResult
from dlio.results.models.run import RunResult
from dlio.results.models.system import HostKind
from dlio.results.models.users import UsersResult
from dlio.units import named, natural, plural

_Shared = TypeVar("_Shared", bound=Hashable)

_MOST_KEYS_IN_A_NAME = 3
_OF_ACCELERATORS = (
    "The accelerators were emulated: each waits for the time of a step, and no network was trained. "
    "A real loader's own work, and copies to a GPU, may feed fewer.",
    "A search's trials only read and step. They take no checkpoints and no evaluations.",
)
_OF_USERS = ("The users and the model's compute were emulated. Real traffic may reuse its prefixes more, or less.",)
_OF_ALL = (
    "Each answer is for its workload alone. They do not add up, and other work on the storage would lower them.",
    "Trials are short. They do not show how the storage behaves over hours, when it is full, or while it rebuilds.",
    "dlio sees only the clients. It cannot tell what a server's cache held, or how the servers were set up.",
    "These are not official MLPerf Storage results.",
)


def _workload_name(record: RunRecord) -> str:
    settings = record.settings
    kinds = {
        "kv_cache": "KV cache",
        "model_load": "Model load",
        "replay": "Replay",
        "train": "Training",
        "checkpoint": "Checkpoints",
    }
    kind = next((words for name, words in kinds.items() if settings.get(f"workflow.{name}")), "Workload")
    return str(settings.get("mix.tenant") or settings.get("model.name") or kind)


def _names(records: Sequence[RunRecord]) -> list[str]:
    """Name each by its workload. Namesakes also get the settings that tell them apart."""
    namesakes = defaultdict(list)
    for place, record in enumerate(records):
        namesakes[_workload_name(record)].append(place)
    names = [""] * len(records)
    for name, places in namesakes.items():
        group = DifferingKeys([records[place] for place in places])
        labelled = [key for key in group.differing if key.startswith(LABELS)]
        keys = [*labelled, *group.separating_keys(labelled)][:_MOST_KEYS_IN_A_NAME]
        texts = {key: distinct_settings(key, group.column(key)) for key in keys}
        for place in places:
            flat = records[place].flat
            own = ", ".join(f"{title(key)} {texts[key][flat[key]]}" for key in keys if key in flat)
            names[place] = f"{name} ({own})" if own else name
    return names


def _numbered(names: Sequence[str]) -> Iterator[str]:
    """Number the names that are still alike."""
    for place, name in enumerate(names):
        yield f"{name}, search {names[: place + 1].count(name)}" if names.count(name) > 1 else name


def _shared(pairs: Iterable[tuple[str, _Shared]], everyone: int | None = None) -> list[tuple[str, _Shared]]:
    """Return each thing once, after the names of those that have it. There are no names if `everyone` has."""
    owners: dict[_Shared, dict[str, None]] = defaultdict(dict)
    for name, thing in pairs:
        owners[thing][name] = None
    return [("" if len(names) == everyone else named(list(names)), thing) for thing, names in owners.items()]


def _systems(kinds_by_name: dict[str, list[HostKind]]) -> list[Json]:
    """Describe each kind of host once. A mount that only some of the work used joins the same host's rows."""
    merged: list[tuple[int, dict[str, str], list[str]]] = []
    for name, kinds in kinds_by_name.items():
        for kind in kinds:
            rows = dict(system_rows(kind))
            for _, known, names in merged:
                if all(known.get(key, value) == value for key, value in rows.items()):
                    known.update(rows)
                    names.append(name)
                    break
            else:
                merged.append((len(kind.hosts), rows, [name]))
    return [
        {
            "heading": plural(count, "client host"),
            "used_by": named(names) if len(names) < len(kinds_by_name) else "",
            "rows": list(rows.items()),
        }
        for count, rows, names in merged
    ]


def _labels(records: dict[str, RunRecord]) -> list[tuple[str, str]]:
    pairs = (
        (name, (title(key), str(value)))
        for name, record in records.items()
        for key, value in record.settings.items()
        if key.startswith(LABELS)
    )
    return [
        (f"{label}, of {names}" if names else label, value) for names, (label, value) in _shared(pairs, len(records))
    ]


def _limits(searches: dict[str, Search], checkpointed: dict[str, RunResult]) -> Iterator[tuple[str, str]]:
    """Yield the warnings of the searches and of the checkpoints' runs, and then what holds for any search."""
    results = {name: search.result for name, search in searches.items()}
    warned = [(name, text) for name, result in (results | checkpointed).items() for text in result.warnings]
    warned += [(name, "This search did not record its system.") for name, one in results.items() if not one.system]
    yield from _shared(warned, len(results) + len(checkpointed))
    texts = [] if checkpointed else ["No checkpoints were timed."]
    if any(isinstance(result, CapacityResult) for result in results.values()):
        texts += _OF_ACCELERATORS
    if any(isinstance(result, UsersResult) for result in results.values()):
        texts += _OF_USERS
    yield from (("", text) for text in (*texts, *_OF_ALL))


def _search_command(search: Search) -> Repeat:
    result = search.result
    tunes = isinstance(result, CapacityResult) and result.tuning
    return repeat_of("capacity --tune" if tunes else "capacity", result.workload, result.ranks, result.hosts)


def _run_commands(runs: dict[str, RunRecord]) -> Iterator[tuple[str, Repeat]]:
    mixes = defaultdict(list)
    for record in runs.values():
        mixes[record.labels.get("mix.file")].append(record)
    of_mixes: dict[Value, Repeat | None] = {
        file: repeat_of_mix(records) for file, records in mixes.items() if file is not None
    }
    for name, record in runs.items():
        if repeat := of_mixes.get(record.labels.get("mix.file")) or repeat_of_run(record):
            yield name, repeat


def _checkpoints(results: dict[str, RunResult], workloads: dict[str, str]) -> Iterator[tuple[str, str, Sequence[Json]]]:
    for name, result in results.items():
        assert result.checkpoint
        place = (
            f"{plural(result.ranks, 'rank')} on {plural(result.hosts, 'host')}, in {describe_place(result.checkpoint)}."
        )
        if result.checkpoint.subset:
            place += f" They stand for a part of a job of {plural(result.checkpoint.whole_ranks or 0, 'rank')}."
        if result.status != "ok":
            place += f" The run did not end well: {result.status}."
        yield f"{workloads[name]}, {name}", place, checkpoint_tables(result)


def capacity_page(searches: Sequence[Search], records: Sequence[RunRecord], ignored: Collection[str]) -> Json:
    """Return the variables of the template `capacity.html`."""
    in_order = sorted(
        searches, key=lambda search: (natural(_workload_name(search.record).casefold()), search.result.started)
    )
    by_name = dict(zip(_numbered(_names([search.record for search in in_order])), in_order, strict=True))
    runs = {f"run {number}": record for number, record in enumerate(records, 1)}  # as the table of runs numbers them
    own = {name: record.result for name, record in runs.items() if isinstance(record.result, RunResult)}
    checkpointed = {name: result for name, result in own.items() if checkpoint_tables(result)}
    systems = {name: search.result.system for name, search in by_name.items()}
    systems |= {name: result.system for name, result in own.items()}
    days = sorted({search.result.started[:10] for search in searches})
    counts = [f"{len(searches):,} {'searches' if searches[1:] else 'search'}"] + [plural(len(runs), "run")] * bool(runs)
    return {
        "data": many_runs(records, ignored, each_checkpoint=False)["data"] if records else None,
        "title": "Storage capacity",
        "subtitle": f"{' and '.join(counts)} · {' to '.join(dict.fromkeys((days[0], days[-1])))}",
        "searches": [{"name": name} | answer_of(search) for name, search in by_name.items()],
        "checkpoints": list(_checkpoints(checkpointed, dict(zip(runs, _names(records), strict=True)))),
        "systems": _systems(systems),
        "labels": _labels({name: search.record for name, search in by_name.items()} | runs),
        "limits": list(_limits(by_name, checkpointed)),
        "commands": _shared((name, _search_command(search)) for name, search in by_name.items()),
        "run_commands": _shared(_run_commands(runs)),
    }
