"""What a sweep's file holds, and how it and the command line become one value."""

import difflib
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, ValidationError
from pydantic_core import to_jsonable_python

from dlio.errors import UsageError, gist
from dlio.redaction import remember
from dlio.study.launch.url_files import read_bytes, shown
from dlio.workload import Workload
from dlio.workload.files import is_empty, parse_yaml
from dlio.workload.keys import Section, declare
from dlio.workload.values import Count, Folder, Seconds

_DECLARATION = {"val", "type", "desc", "val_domain", "val_regex", "val_regexp"}


def _once(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    found = {}
    for name, value in pairs:
        if name in found:
            raise ValueError(f"sets {name} twice")
        found[name] = value
    return found


def flat(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return dotted names for nested ones, and the value of a parameter that is declared in DLBS's long form."""

    def pairs() -> Iterator[tuple[str, Any]]:
        for name, value in tree.items():
            if isinstance(value, dict) and "val" in value and value.keys() <= _DECLARATION:
                value = value["val"]
            if isinstance(value, dict) and value and name != "exp.model_opts":
                yield from flat(value, f"{prefix}{name}.").items()
            else:
                yield prefix + name, value

    return _once(pairs())


def _as_lists(variables: dict[str, Any]) -> dict[str, list[Any]]:
    if empty := [name for name, values in variables.items() if values == []]:
        raise ValueError(f"should give {empty[0]} at least one value")
    return {name: values if isinstance(values, list) else [values] for name, values in variables.items()}


Parameters = Annotated[dict[str, Any], BeforeValidator(lambda tree: {} if tree is None else tree), AfterValidator(flat)]
OrEmpty = BeforeValidator(lambda items: () if items in (None, {}) else items)


class Extension(Section):
    """Changes the experiments that meet its condition."""

    condition: Parameters = declare({}, "For each name: a list of values, a regular expression, or a value.")
    parameters: Parameters = declare({}, "What to set in them.")
    cases: Annotated[tuple[Parameters, ...], OrEmpty] = declare((), "Each makes an experiment in their place.")


class Sweep(Section):
    """A sweep's file."""

    workload: str | None = declare(None, "The preset or YAML file that each experiment starts from.")
    parameters: Parameters = declare({}, "Values for all experiments: workload keys, `launch.*`, DLBS's, or labels.")
    variables: Annotated[Parameters, AfterValidator(_as_lists)] = declare(
        {}, "A list of values for each name. Every combination is an experiment."
    )
    experiments: Annotated[tuple[Parameters, ...], OrEmpty] = declare(
        (), "Sets of parameters, each of which is combined with the variables."
    )
    extensions: Annotated[tuple[Extension, ...], OrEmpty] = declare((), "Applied in order.")
    repeats: Count = declare(1, "Runs of each experiment.")
    time_limit: Seconds = declare(86400.0, "Seconds that a run may take. 0 is no limit.")
    output: Folder = declare("sweep", "The sweep's folder.")
    table: str | None = declare(None, "A path or an ftp:// URL for DLI's table.")


def _read(place: str | os.PathLike[str]) -> tuple[Any, list[str]]:
    data = read_bytes(place)
    name = shown(place)
    start = data.decode(json.detect_encoding(data), "replace").lstrip()[:1]
    if not start:
        return None, []
    if start == "<":
        from dlio.study.sweep.dli import read_tests

        return read_tests(data, name)
    if not name.endswith(".json") and (start != "{" or name.endswith((".yaml", ".yml"))):
        return parse_yaml(data, name, "sweep"), []
    try:
        return json.loads(data, object_pairs_hook=_once), []
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise UsageError(f"{name} is not valid JSON: {error}.") from None
    except ValueError as error:
        raise UsageError(f"cannot read {name}: it {error}.") from None


def _checked(tree: Any, where: str) -> Sweep:
    if not isinstance(tree, Mapping):
        raise UsageError(f"{where} is not a sweep: it should hold sections, such as `parameters:` and `variables:`.")
    try:
        return Sweep.model_validate(to_jsonable_python(dict(tree), fallback=list))
    except ValidationError as error:
        problem = error.errors()[0]
    except (ValueError, TypeError, RecursionError) as error:
        raise UsageError(f"{where} should hold only text, numbers, lists and mappings: {gist(error)}.") from None
    place = ".".join(str(part + 1 if isinstance(part, int) else part) for part in problem["loc"])
    if place in Workload.model_fields:
        raise UsageError(f"{where} has the section {place}. Put it under `parameters:`, or name a `workload:`.")
    if problem["type"] == "extra_forbidden":
        known = (Extension if problem["loc"][1:] else Sweep).model_fields
        nearest = difflib.get_close_matches(str(problem["loc"][-1]), known, 1, 0)[0]
        raise UsageError(f"unknown section {place} in {where}. The nearest is {nearest}.")
    wanted = problem["msg"].removeprefix("Value error, ").removeprefix("Input ").split(", unable to")[0]
    wanted = re.sub("valid dictionary.*", "mapping of names to values", wanted.replace("valid tuple", "list"))
    raise UsageError(f"bad {place} in {where}: it {wanted}.")


def load_sweep(source: str | os.PathLike[str] | Mapping[str, Any], **changes: Any) -> tuple[Sweep, list[str]]:
    """Return a sweep and warnings. `changes` are the command line's sections, and None stands for one not given."""
    is_place = isinstance(source, str | os.PathLike)
    tree, warnings = _read(source) if isinstance(source, str | os.PathLike) else (source, [])
    if is_place and is_empty(tree):
        raise UsageError(f"{shown(str(source))} is empty. Restore it, or write a sweep with `dlio init --sweep`.")
    sweep = _checked(tree, shown(str(source)) if is_place else "the configuration")
    new = _checked({name: value for name, value in changes.items() if value is not None}, "the options")

    remember([sweep.model_dump(), new.model_dump()])
    options = {"workload": "workload", "time_limit": "sweep.time_limit"}  # a file may set these as parameters
    given = {key: getattr(new, name) for name, key in options.items() if name in new.model_fields_set} | new.parameters
    if both := [name for name in new.variables if name in given]:
        raise UsageError(f"the options give {both[0]} one value, and also vary it. Remove one of the two.")

    def without(sets: Sequence[dict[str, Any]]) -> tuple[dict[str, Any], ...]:
        return tuple({name: value for name, value in one.items() if name not in given} for one in sets)

    merged = {name: getattr(new, name) for name in new.model_fields_set} | {
        "parameters": sweep.parameters | given,
        "variables": without([sweep.variables])[0] | new.variables,
        "experiments": without(sweep.experiments),
        "extensions": sweep.extensions + new.extensions,
    }
    return sweep.model_copy(update=merged), warnings
