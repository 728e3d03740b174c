"""What a sweep's file holds, and how it and the command line become one value."""

import difflib
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic_core import ValidationError, to_jsonable_python

from dlio.errors import UsageError, gist
from dlio.redaction import remember
from dlio.study.launch.url_files import read_text, shown
from dlio.study.sweep.translators import ParameterTranslator, SweepTranslators
from dlio.workload import Parameters, Workload
from dlio.workload.files import is_empty, parse_yaml
from dlio.workload.section import Section, declare
from dlio.workload.validation import After, AfterWithContext, Before, requirement
from dlio.workload.values import Count, Folder, Seconds


def _unique(pairs: Iterable[tuple[str, Any]]) -> Parameters:
    found = {}
    for name, value in pairs:
        if name in found:
            raise ValueError(f"sets {name} twice")
        found[name] = value
    return found


def flatten(tree: Parameters, translator: ParameterTranslator, prefix: str = "") -> Parameters:
    """Return nested parameters under dotted names. Raise ValueError if a name is set twice."""

    def pairs() -> Iterator[tuple[str, Any]]:
        for name, wrapped in tree.items():
            value = translator.unwrap(wrapped)
            if isinstance(value, dict) and value and not translator.is_opaque(name):
                yield from flatten(value, translator, f"{prefix}{name}.").items()
            else:
                yield prefix + name, value

    return _unique(pairs())


def _as_lists(variables: Parameters) -> dict[str, list[Any]]:
    if empty := [name for name, values in variables.items() if values == []]:
        raise ValueError(f"should give {empty[0]} at least one value")
    return {name: values if isinstance(values, list) else [values] for name, values in variables.items()}


FlatParameters = Annotated[Parameters, Before(lambda tree: {} if tree is None else tree), AfterWithContext(flatten)]
OrEmpty = Before(lambda items: () if items in (None, {}) else items)


class Extension(Section):
    """Changes the experiments that meet its condition."""

    condition: FlatParameters = declare({}, "For each name: a list of values, a regular expression, or a value.")
    parameters: FlatParameters = declare({}, "What to set in them.")
    cases: Annotated[tuple[FlatParameters, ...], OrEmpty] = declare((), "Each makes an experiment in their place.")


class Sweep(Section):
    """A sweep's file."""

    workload: str | None = declare(None, "The preset or YAML file that each experiment starts from.")
    parameters: FlatParameters = declare(
        {}, "Values for all experiments: workload keys, `launch.*`, other parameters, or labels."
    )
    variables: Annotated[FlatParameters, After(_as_lists)] = declare(
        {}, "A list of values for each name. Every combination is an experiment."
    )
    experiments: Annotated[tuple[FlatParameters, ...], OrEmpty] = declare(
        (), "Sets of parameters, each of which is combined with the variables."
    )
    extensions: Annotated[tuple[Extension, ...], OrEmpty] = declare((), "Applied in order.")
    repeats: Count = declare(1, "Runs of each experiment.")
    time_limit: Seconds = declare(86400.0, "Seconds that a run may take. 0 is no limit.")
    output: Folder = declare("sweep", "The sweep's folder.")
    table: str | None = declare(None, "A path or an ftp:// URL for a table with a row for each run.")
    live: bool = declare(False, "Give each run a live file, live.csv. That changes no run's id.")


@dataclass(frozen=True)
class SweepOptions:
    """The sections that a command line gives, as yet unchecked. They override the file's, and None is one not given."""

    workload: str | None = None
    repeats: int | None = None
    time_limit: str | None = None
    output: str | os.PathLike[str] | None = None
    table: str | None = None
    live: bool | None = None
    parameters: Parameters = field(default_factory=dict)
    variables: Parameters = field(default_factory=dict)
    extensions: Sequence[Parameters] = ()


def _read(place: str | os.PathLike[str], translators: SweepTranslators) -> tuple[Any, list[str]]:
    """Return the content of an XML, YAML or JSON file, and warnings."""
    warnings: list[str] = []
    name = shown(place)
    text = read_text(place, warnings)
    start = text.lstrip()[:1]
    if not start:
        return None, warnings
    if start == "<":
        sections, xml_warnings = translators.read_xml_sweep(text, name)
        return sections, warnings + xml_warnings
    if not name.endswith(".json") and (start != "{" or name.endswith((".yaml", ".yml"))):
        return parse_yaml(text.encode(), name, "sweep"), warnings
    try:
        return json.loads(text, object_pairs_hook=_unique), warnings
    except (json.JSONDecodeError, RecursionError) as error:
        raise UsageError(f"{name} is not valid JSON: {error}.") from None
    except ValueError as error:
        raise UsageError(f"cannot read {name}: it {error}.") from None


def _checked(tree: Any, where: str, translator: ParameterTranslator) -> Sweep:
    if not isinstance(tree, Mapping):
        raise UsageError(f"{where} is not a sweep: it should hold sections, such as `parameters:` and `variables:`.")
    try:
        return Sweep.validated(to_jsonable_python(dict(tree), fallback=list), context=translator)
    except ValidationError as error:
        problem = error.errors()[0]
    except (ValueError, TypeError, RecursionError) as error:
        raise UsageError(f"{where} should hold only text, numbers, lists and mappings: {gist(error)}.") from None
    place = ".".join(str(part + 1 if isinstance(part, int) else part) for part in problem["loc"])
    if place in Workload.declared:
        raise UsageError(f"{where} has the section {place}. Put it under `parameters:`, or name a `workload:`.")
    if problem["type"] == "extra_forbidden":
        known = (Extension if problem["loc"][1:] else Sweep).declared
        nearest = difflib.get_close_matches(str(problem["loc"][-1]), known, 1, 0)[0]
        raise UsageError(f"unknown section {place} in {where}. The nearest is {nearest}.")
    wanted = requirement(problem)
    wanted = re.sub("valid dictionary.*", "mapping of names to values", wanted.replace("valid tuple", "list"))
    raise UsageError(f"bad {place} in {where}: it {wanted}.")


def load_sweep(
    source: str | os.PathLike[str] | Mapping[str, Any],
    translators: SweepTranslators,
    options: SweepOptions | None = None,
) -> tuple[Sweep, list[str]]:
    """Return the sweep of a file, or of a mapping of its sections, and warnings."""
    if isinstance(source, str | os.PathLike):
        tree, warnings = _read(source, translators)
        if is_empty(tree):
            raise UsageError(f"{shown(source)} is empty. Restore it, or write a sweep with `dlio init --sweep`.")
        sweep = _checked(tree, shown(source), translators.parameters)
    else:
        warnings = []
        sweep = _checked(source, "the configuration", translators.parameters)
    sections = {name: value for name, value in vars(options or SweepOptions()).items() if value is not None}
    return _overridden(sweep, _checked(sections, "the options", translators.parameters)), warnings


def _overridden(sweep: Sweep, new: Sweep) -> Sweep:
    remember([sweep.to_json(), new.to_json()])
    options = {"workload": "workload", "time_limit": "sweep.time_limit"}  # a file may set these as parameters
    given = {key: getattr(new, name) for name, key in options.items() if name in new.given} | new.parameters
    if both := [name for name in new.variables if name in given]:
        raise UsageError(f"the options give {both[0]} one value, and also vary it. Remove one of the two.")

    def without_given(parameters: Parameters) -> Parameters:
        return {name: value for name, value in parameters.items() if name not in given}

    merged = {name: getattr(new, name) for name in new.given} | {
        "parameters": sweep.parameters | given,
        "variables": without_given(sweep.variables) | new.variables,
        "experiments": tuple(map(without_given, sweep.experiments)),
        "extensions": sweep.extensions + new.extensions,
    }
    return sweep.replaced(**merged)
