"""From a sweep to its experiments: the product of the variables, the extensions, and each one's workload."""

import difflib
import hashlib
import json
import math
import os
import re
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache, partial, reduce
from itertools import product
from pathlib import Path
from typing import Any

from dlio.errors import UnknownKeyError, UsageError
from dlio.formats.recipe import Recipe
from dlio.phases.train.real_step import resolve_step
from dlio.redaction import redact, redact_text, remember, tagged
from dlio.study.launch.keys import Launch, launch_from
from dlio.study.launch.url_files import is_url, shown
from dlio.study.sweep import dlbs
from dlio.study.sweep.config import Extension, Sweep, flat
from dlio.study.sweep.expressions import matched
from dlio.study.sweep.interpolation import ParameterResolver, as_text
from dlio.units import plural
from dlio.workload import Workload, load_workload
from dlio.workload.evaluation import datasets_of
from dlio.workload.keys import completed
from dlio.workload.keys.storage import CREDENTIALS, SECRET_KEYS
from dlio.workload.schema import declared_keys
from dlio.workload.spellings import OTHER_SECTIONS
from dlio.workload.values import Seconds

Document = dict[str, Any]

MOST_RUNS = 10_000
_MOST_SECONDS = 120
_MOST_CHARACTERS = 1 << 27
_TYPES = dlbs.TYPES | {"sweep.time_limit": Seconds, "workload": str}
_WORKLOAD_KEYS = [key for key, _ in declared_keys()]
_KEYS = [*_WORKLOAD_KEYS, *(f"launch.{name}" for name in Launch.model_fields), "sweep.time_limit"]
_SUBJECTS = ("exp.model", "model.name", "workload", "dli.model")  # for the title of a run in which nothing is varied
# These say whether to run, and not what, so changing one does not make another run of it.
STEERING = ("exp.status", "exp.status_msg", "exp.rerun", "exp.ignore_past_errors", "sweep.time_limit", "sweep.repeat")


@dataclass
class Experiment:
    """One run. With a `status`, it is settled without a process, for the reason in `message`."""

    parameters: Document  # without secrets
    setting: Callable[[str], Any]  # also gives the defaults that `parameters` leaves out
    # Those of the parameters that were written, and that every plan gives the same value. It may hold secrets.
    stated: Document = field(repr=False)
    id: str = ""
    title: str = ""
    status: str | None = None
    message: str | None = None
    log: str | None = None
    workload: Workload = field(default_factory=Workload.model_construct)
    launch: Launch = field(default_factory=Launch.model_construct)
    environment: dict[str, str] = field(default_factory=dict, repr=False)

    @property
    def repeat(self) -> int:
        return int(self.parameters["sweep.repeat"])

    @property
    def keys(self) -> Document:
        """The workload, nested, without its defaults and its secrets."""
        return self.workload.model_dump(mode="json", exclude_defaults=True, exclude_none=True)


@dataclass
class SweepPlan:
    experiments: list[Experiment]
    variables: list[str]
    warnings: list[str]


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:16]


def _is_workload_key(name: str) -> bool:
    section, dot, _ = name.partition(".")
    in_a_section = bool(dot) and section in (*Workload.model_fields, *OTHER_SECTIONS)
    return name in _WORKLOAD_KEYS or (in_a_section and name not in dlbs.DEFAULTS)


def _for_the_id(name: str, value: Any) -> Any:
    """An object store's keys are no part of a run's id, so a sweep resumes after they have been renewed."""
    return value if name not in SECRET_KEYS else "***" if name.endswith(CREDENTIALS) else shown(str(value))


def _too_large(count: int) -> None:
    if count > MOST_RUNS:
        raise UsageError(f"the sweep has over {MOST_RUNS:,} runs, which is the limit. Vary less, or split it.")


class _Planner:
    def __init__(self, sweep: Sweep) -> None:
        self._sweep = sweep
        self._deadline = time.monotonic() + _MOST_SECONDS
        self._size = 0
        self._base = cache(lambda source: load_workload(source).model_dump(mode="json"))
        self.written = dict[str, None]()
        self.used = {name for one in sweep.extensions for name in one.condition}
        # Of the names in conditions, those that some experiment lacked, and those that some had.
        self.missed = dict[str, None]()
        self.had = set[str]()
        self.met = set[int]()  # the numbers of extensions

    def _outside(self, written: Mapping[str, Any], names: ParameterResolver, name: str) -> Any:
        if name in _WORKLOAD_KEYS:
            base = self._base(names["workload"] if "workload" in written else None)
            return reduce(dict.__getitem__, name.split("."), base)
        return Launch.model_fields[name[7:]].default if name.startswith("launch.") else dlbs.default(name, written)

    def _names(self, written: Mapping[str, Any]) -> ParameterResolver:
        if time.monotonic() > self._deadline or self._size > _MOST_CHARACTERS:
            raise UsageError(f"the plan takes over {_MOST_SECONDS} s or 128 MiB to work out. Vary less, or split it.")
        return ParameterResolver(written, _TYPES, partial(self._outside, written), _KEYS)

    def _groups(self, written: Document, condition: Document) -> dict[str, Any] | None:
        """Return what `${__condition.NAME_N}` stands for, or None if the condition is not met."""
        names = self._names(written)
        groups = Document()
        for name, wanted in condition.items():
            try:
                found = [value := names[name]]
                self.had.add(name)
                listed = wanted if isinstance(wanted, list) else [wanted]
                if isinstance(wanted, str) and wanted:
                    match = matched(wanted, as_text(value))
                    found = [value, *match.groups("")] if match else []
                elif value not in listed and as_text(value) not in map(as_text, listed):
                    found = []
            except KeyError:  # as in DLBS, a name that is missing matches
                self.missed[name] = None
                continue
            except (ValueError, TimeoutError) as error:
                raise UsageError(f"cannot match the condition on {name}: {error}.") from None
            if not found:
                return None
            groups |= {f"${{__condition.{name}_{number}}}": text for number, text in enumerate(found)}
        return groups

    def _extended(self, written: Document, number: int, extension: Extension) -> Iterator[Document]:
        def filled(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(filled, value))
            for reference, text in (groups or {}).items():
                value = value.replace(reference, as_text(text)) if isinstance(value, str) else value
            self._size += len(str(value))
            return value

        if (groups := self._groups(written, extension.condition)) is None:
            yield written
            return
        self.met.add(number)
        for case in extension.cases or ({},):
            yield written | {name: filled(value) for name, value in (extension.parameters | case).items()}

    def combinations(self) -> list[Document]:
        sweep = self._sweep
        made = list[Document]()
        starts = sweep.experiments or ({},)
        _too_large(math.prod(map(len, (starts, *sweep.variables.values()))) * sweep.repeats)
        base = {"sweep.time_limit": sweep.time_limit} | ({"workload": sweep.workload} if sweep.workload else {})
        for repeat, start, values in product(range(1, sweep.repeats + 1), starts, product(*sweep.variables.values())):
            try:
                varied = flat(dict(zip(sweep.variables, values, strict=True)))
            except ValueError as error:
                raise UsageError(f"a combination of the variables {error}. Remove one.") from None
            some = [base | sweep.parameters | start | varied | {"sweep.repeat": repeat}]
            for number, extension in enumerate(sweep.extensions, 1):
                earlier = some
                some = []
                for extended in (new for one in earlier for new in self._extended(one, number, extension)):
                    some.append(extended)
                    _too_large(len(made) + len(some))
            made += some
        return made

    def experiment(self, written: Document) -> Experiment:
        names = self._names(written)
        is_dlbs = dlbs.is_dlbs(written)
        values = {name: names[name] for name in (*written, *(dlbs.DEFAULTS if is_dlbs else ()))}
        parameters = dict(values)
        remember(parameters)
        stated = {name: _for_the_id(name, values[name]) for name in written if name not in (*STEERING, *names.random)}
        one = Experiment(parameters, names.__getitem__, stated, log=values.get("exp.log_file") or None)
        self._size += len(str(parameters))
        self.written |= dict.fromkeys(written)
        self.used |= names.referred
        if (status := names["exp.status"]) in ("disabled", "inactive"):
            one.status = "inactive"
        elif (
            reason := names["exp.status_msg"] or "exp.status says so." if status == "skipped" else dlbs.obstacle(names)
        ):
            one.status = "skipped"
            one.message = reason
            parameters["exp.status_msg"] = reason
        else:
            try:
                derived = dlbs.own_keys(names, written)
                keys = derived | {name: values[name] for name in written}
                one.parameters = parameters | {key: value for key, value in derived.items() if key not in written}
                one.launch = launch_from(keys)
                one.environment = dlbs.environment(names, written)
                overrides = {name: value for name, value in keys.items() if _is_workload_key(name)}
                one.workload = load_workload(values.get("workload") or None, overrides)
            except UnknownKeyError:
                raise
            except UsageError as error:
                listed = re.match(r"bad value \[.*: it should be (a valid|')", str(error))
                hint = " To try each value, make it a variable (-V)." if listed else ""
                one.status = "failed"
                one.message = f"{error}{hint}"
        return one


def _refuse_if_mistyped(name: str, where: str = "") -> None:
    bare = re.sub(r"^\+*(workload\.)?", "", name)  # as Hydra's command line has it
    if name in ("repeats", "time_limit", "output", "table"):
        raise UsageError(f"{name} is a section of a sweep, and no key. Set it at the top of the file, or as an option.")
    nearest = [key for key in _KEYS if key == bare or key.endswith(f".{bare}")]
    if nearest := nearest or difflib.get_close_matches(bare, (*_KEYS, *dlbs.DEFAULTS), 1, 0.9):
        raise UnknownKeyError(f"unknown key {name}{where}. The nearest is {' or '.join(nearest)}.")
    if name.startswith("sweep."):
        raise UnknownKeyError(f"unknown key {name}{where}. A sweep can vary sweep.time_limit.")


def _conditions(planner: _Planner, count: int) -> list[str]:
    """Warn of the conditions that choose nothing. `count` is the number of extensions."""
    warnings = []
    if absent := [name for name in planner.missed if name not in planner.had]:
        for name in absent:
            if name not in (*planner.written, *_KEYS, "workload"):
                _refuse_if_mistyped(name, " in a condition")
        warnings.append(f"These have no value, so every experiment meets a condition on them: {', '.join(absent)}.")
    if unmet := [str(number) for number in range(1, count + 1) if number not in planner.met]:
        warnings.append(f"No experiment meets the conditions of these extensions: {', '.join(unmet)}.")
    return warnings


def _labels(planner: _Planner) -> list[str]:
    """Refuse a name that looks like a mistyped key, and warn of the others that change nothing."""
    idle = []
    for name in planner.written:
        known = _is_workload_key(name) or dlbs.is_known(name) or name.startswith(("launch.", "dli."))
        if known or name in (*planner.used, *STEERING, "workload"):
            continue
        _refuse_if_mistyped(name)
        idle.append(name)
    return [f"These are only labels, since they are no keys and nothing refers to them: {', '.join(idle)}."] * bool(
        idle
    )


def _varied(sweep: Sweep, experiments: list[Experiment]) -> list[str]:
    cases = [case for extension in sweep.extensions for case in extension.cases]
    chosen = [flat({name: value}) for name, values in sweep.variables.items() for value in values]
    names = dict.fromkeys(name for one in (*sweep.experiments, *chosen, *cases) for name in one)
    return [name for name in names if len({str(one.parameters.get(name)) for one in experiments}) > 1]


def _mask_secrets(experiments: list[Experiment], variables: list[str]) -> None:
    masked = redact([(one.parameters, one.message) for one in experiments])
    for one, (parameters, message) in zip(experiments, masked, strict=True):
        varied = {name: tagged(parameters[name], one.parameters[name]) for name in variables if name in parameters}
        one.parameters = parameters | varied
        one.message = message


def _keys_in_the_id(one: Experiment) -> Document:
    """Stored ids hold `checkpoint.fsync` only where it is true and counts, whatever the key's default is."""
    keys = one.keys
    checkpoint = keys.pop("checkpoint", {})
    checkpoint.pop("fsync", None)
    if one.workload.checkpoint.fsync and (one.workload.workflow.checkpoint or "checkpoint.fsync" in one.stated):
        checkpoint["fsync"] = True
    return keys | ({"checkpoint": checkpoint} if checkpoint else {})


def _name(experiments: list[Experiment], variables: list[str], repeats: int) -> None:
    """A run's id follows from all that it would do, so a changed configuration never finds an old run."""
    seen = Counter[str]()
    for one in experiments:
        launch = one.launch.model_dump(exclude_defaults=True)
        what = digest(one.stated, _keys_in_the_id(one), launch, one.environment, one.repeat)
        seen[what] += 1
        one.id = digest(what, seen[what])
        words = [f"{name}={as_text(one.parameters[name])}" for name in variables if name in one.stated]
        subjects = [f"{name}={one.parameters[name]}" for name in _SUBJECTS if one.stated.get(name)]
        words = words or subjects[:1] or [one.id]
        one.title = " ".join(words + [f"repeat {one.repeat}"] * (repeats > 1))


def _place_logs(experiments: list[Experiment], folder: str) -> list[str]:
    for one in experiments:
        if one.log and (one.log.endswith("/") or ("/" in one.log and os.path.isdir(os.path.expanduser(one.log)))):
            raise UsageError(f"exp.log_file names a folder, {one.log}. Add a file's name.")

    names = {one.id: one.log for one in experiments if one.log}

    def rename(one: Experiment, mark: str) -> None:
        stem, suffix = os.path.splitext(names[one.id])
        name = os.path.expanduser(stem) + mark + suffix
        names[one.id] = name
        one.parameters["exp.log_file"] = redact_text(name)
        one.log = name if "/" in name else os.path.join(folder, name)

    logged = [one for one in experiments if one.log]
    firsts = {one.log for one in experiments if one.repeat == 1}
    for one in logged:
        rename(one, f"_r{one.repeat}" if one.repeat > 1 and one.log in firsts else "")
    counts = Counter(os.path.abspath(str(one.log)) for one in logged)
    shared = [one for one in logged if counts[os.path.abspath(str(one.log))] > 1]
    for one in shared:
        rename(one, f"_{one.id[:8]}")
    return [f"{len(shared)} runs would share logs, so exp.log_file ends in each one's id."] * bool(shared)


def _place_datasets(experiments: list[Experiment]) -> list[str]:
    """Generation refuses a folder that holds another dataset, so those that would meet get folders of their own."""
    places: dict[str, dict[str, list[Experiment]]] = {}
    for one in experiments:
        if not one.status and one.workload.workflow.generate_data:
            try:
                recipes = [Recipe.of(each.dataset, each.train.seed) for each in datasets_of(one.workload)]
            except UsageError as error:
                one.status = "failed"
                one.message = str(error)
                continue
            name = f"{recipes[0].format}-{digest(*map(vars, recipes))[:8]}"
            places.setdefault(one.workload.dataset.data_folder, {}).setdefault(name, []).append(one)
    crowded = {place: datasets for place, datasets in places.items() if len(datasets) > 1}
    for place, datasets in crowded.items():
        for name, sharing in datasets.items():
            for one in sharing:
                one.workload = completed(one.workload, {"dataset.data_folder": os.path.join(place, name)})
    return [f"{len(each)} datasets are generated in {place}, each in a subfolder." for place, each in crowded.items()]


def _doubtful_steps(experiments: list[Experiment]) -> list[str]:
    """Only warn: a model's file may be made before its run begins. A container has files of its own."""
    faults = Counter[str]()
    for one in experiments:
        if not one.status and not one.launch.container:
            try:
                resolve_step(one.workload)
            except UsageError as error:
                faults[str(error)] += 1
    return [f"As things stand, {plural(count, 'run')} will fail: {message}" for message, count in faults.items()]


def plan(sweep: Sweep) -> SweepPlan:
    """Work out every experiment, and touch nothing."""
    if (table := sweep.table) and (
        not table.startswith("ftp://")
        if is_url(table)
        else table.endswith("/") or os.path.isdir(os.path.expanduser(table))
    ):
        raise UsageError(f"the table should go to a file or an ftp:// URL, and {shown(table)} is neither.")
    if table and Path(table).expanduser().resolve() == Path(sweep.output, "sweep.json").resolve():
        raise UsageError(f"{table} holds the sweep's plan. Give the table another name.")
    planner = _Planner(sweep)
    experiments = [planner.experiment(written) for written in planner.combinations()]
    active = [one for one in experiments if one.status != "inactive"]
    variables = _varied(sweep, experiments)
    _mask_secrets(experiments, variables)
    _name(active, variables, sweep.repeats)
    warnings = _labels(planner) + _conditions(planner, len(sweep.extensions))
    warnings += _place_logs(active, sweep.output) + _place_datasets(active)
    faults = Counter(one.message for one in active if one.status == "failed")
    if faults and all(one.status for one in active):
        raise UsageError(next(iter(faults)))
    warnings += [f"{plural(count, 'run')} will fail: {message}" for message, count in faults.items()]
    warnings += _doubtful_steps(active)
    if any("folder" in one.keys.get("output", ()) for one in active):
        warnings.append(f"output.folder has no effect: each run has its own in {sweep.output}/runs.")
    return SweepPlan(experiments, variables, redact(warnings))
