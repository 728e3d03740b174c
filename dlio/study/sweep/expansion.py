"""Expands a sweep into experiments: the product of its variables, its extensions, and each one's workload."""

import math
import re
import time
from collections.abc import Iterator
from functools import cache, partial, reduce
from itertools import product
from typing import Any

from dlio.errors import UnknownKeyError, UsageError
from dlio.redaction import remember
from dlio.study.launch.keys import Launch, launch_from
from dlio.study.launch.url_files import shown
from dlio.study.sweep.config import Extension, Sweep, flatten
from dlio.study.sweep.experiment import Experiment
from dlio.study.sweep.expressions import matched
from dlio.study.sweep.interpolation import ParameterResolver, as_text
from dlio.study.sweep.names import KEYS, WORKLOAD_KEYS, NameUsage, is_workload_key, policy_names
from dlio.study.sweep.translators import SweepTranslators
from dlio.workload import Parameters, load_workload
from dlio.workload.keys.storage import CREDENTIALS, SECRET_KEYS
from dlio.workload.values import Seconds

_MOST_RUNS = 10_000
_MOST_SECONDS = 120
_MOST_CHARACTERS = 1 << 27


def _value_in_id(name: str, value: Any) -> Any:
    """An object store's keys are no part of a run's id, so a sweep resumes after they have been renewed."""
    if name not in SECRET_KEYS:
        return value
    return "***" if name.endswith(CREDENTIALS) else shown(str(value))


def _check_count(count: int) -> None:
    if count > _MOST_RUNS:
        raise UsageError(f"the sweep has over {_MOST_RUNS:,} runs, which is the limit. Vary less, or split it.")


class Expander:
    """Makes a sweep's experiments, within limits on their number and size and on the time that it takes.

    In its methods, `written` holds the parameters of one experiment before their references are resolved.
    """

    def __init__(self, sweep: Sweep, translators: SweepTranslators) -> None:
        self._sweep = sweep
        self._translators = translators
        self._translator = translators.parameters
        self._types = {**self._translator.types, "sweep.time_limit": Seconds, "workload": str}
        self._deadline = time.monotonic() + _MOST_SECONDS
        self._characters = 0
        self._base_workload = cache(lambda source: load_workload(source, None, translators.workload).to_json())
        self.usage = NameUsage(referred={name for extension in sweep.extensions for name in extension.condition})

    def experiments(self) -> list[Experiment]:
        return [self._experiment(written) for written in self._combinations()]

    def _default(self, written: Parameters, resolver: ParameterResolver, name: str) -> Any:
        if name in WORKLOAD_KEYS:
            base = self._base_workload(resolver["workload"] if "workload" in written else None)
            return reduce(dict.__getitem__, name.split("."), base)
        if name.startswith("launch."):
            return Launch.declared[name.removeprefix("launch.")].default
        return self._translator.default(name, written)

    def _resolver(self, written: Parameters) -> ParameterResolver:
        if time.monotonic() > self._deadline or self._characters > _MOST_CHARACTERS:
            raise UsageError(f"the plan takes over {_MOST_SECONDS} s or 128 MiB to work out. Vary less, or split it.")
        deferred = self._translators.workload.reference_prefixes
        return ParameterResolver(written, self._types, partial(self._default, written), KEYS, deferred)

    def _match(self, written: Parameters, condition: Parameters) -> Parameters | None:
        """Return what each `${__condition.NAME_N}` stands for, or None if the condition is not met."""
        resolver = self._resolver(written)
        references = Parameters()
        for name, wanted in condition.items():
            try:
                value = resolver[name]
                self.usage.present_in_conditions.add(name)
                groups = _groups(value, wanted)
            except KeyError:  # a name that has no value meets any condition
                self.usage.absent_in_conditions[name] = None
                continue
            except (ValueError, TimeoutError) as error:
                raise UsageError(f"cannot match the condition on {name}: {error}.") from None
            if not groups:
                return None
            references |= {f"${{__condition.{name}_{number}}}": text for number, text in enumerate(groups)}
        return references

    def _filled(self, value: Any, references: Parameters) -> Any:
        if isinstance(value, list):
            return [self._filled(item, references) for item in value]
        if isinstance(value, str):
            for reference, text in references.items():
                value = value.replace(reference, as_text(text))
        self._characters += len(str(value))
        return value

    def _extended(self, written: Parameters, number: int, extension: Extension) -> Iterator[Parameters]:
        references = self._match(written, extension.condition)
        if references is None:
            yield written
            return
        self.usage.met_extensions.add(number)
        for case in extension.cases or ({},):
            added = extension.parameters | case
            yield written | {name: self._filled(value, references) for name, value in added.items()}

    def _combinations(self) -> list[Parameters]:
        sweep = self._sweep
        combinations = list[Parameters]()
        starts = sweep.experiments or ({},)
        _check_count(math.prod(map(len, (starts, *sweep.variables.values()))) * sweep.repeats)
        base: Parameters = {"sweep.time_limit": sweep.time_limit}
        if sweep.workload:
            base["workload"] = sweep.workload
        for repeat, start, values in product(range(1, sweep.repeats + 1), starts, product(*sweep.variables.values())):
            try:
                varied = flatten(dict(zip(sweep.variables, values, strict=True)), self._translator)
            except ValueError as error:
                raise UsageError(f"a combination of the variables {error}. Remove one.") from None
            current = [base | sweep.parameters | start | varied | {"sweep.repeat": repeat}]
            for number, extension in enumerate(sweep.extensions, 1):
                earlier = current
                current = []
                for written in earlier:
                    for extended in self._extended(written, number, extension):
                        current.append(extended)
                        _check_count(len(combinations) + len(current))
            combinations += current
        return combinations

    def _experiment(self, written: Parameters) -> Experiment:
        translator = self._translator
        resolver = self._resolver(written)
        values = {name: resolver[name] for name in (*written, *translator.implied_names(written))}
        remember(values)
        self._characters += len(str(values))
        self.usage.written |= dict.fromkeys(written)
        self.usage.referred |= resolver.referred
        left_out = {*policy_names(translator), *resolver.random}
        identifying = {name: _value_in_id(name, values[name]) for name in written if name not in left_out}
        policy = translator.policy(resolver)
        log = values.get(translator.log_name) or None
        experiment = Experiment(values, resolver.__getitem__, identifying, policy, log=log)
        if policy.action == "disable":
            experiment.status = "inactive"
        elif policy.action == "skip":
            experiment.status = "skipped"
            experiment.message = policy.skip_reason
            experiment.parameters[translator.skip_reason_name] = policy.skip_reason
        else:
            try:
                self._load(experiment, resolver, written)
            except UnknownKeyError:
                raise
            except UsageError as error:
                is_list = re.match(r"bad value \[.*: it should be (a valid|')", str(error))
                hint = " To try each value, make it a variable (-V)." if is_list else ""
                experiment.fail(f"{error}{hint}")
        return experiment

    def _load(self, experiment: Experiment, resolver: ParameterResolver, written: Parameters) -> None:
        """Give an experiment its launch keys, its environment and its workload."""
        implied = self._translator.own_keys(resolver, written)
        keys = implied | {name: resolver[name] for name in written}
        experiment.parameters |= {key: value for key, value in implied.items() if key not in written}
        experiment.launch = launch_from(keys)
        experiment.environment = self._translator.environment(resolver, written)
        overrides = {name: value for name, value in keys.items() if is_workload_key(name, self._translators)}
        experiment.workload = load_workload(keys.get("workload") or None, overrides, self._translators.workload)


def _groups(value: Any, wanted: Any) -> list[Any]:
    """If a value meets a condition, return it and the groups of the condition's regular expression. Else nothing."""
    if isinstance(wanted, str) and wanted:
        match = matched(wanted, as_text(value))
        return [value, *match.groups("")] if match else []
    choices = wanted if isinstance(wanted, list) else [wanted]
    return [value] if value in choices or as_text(value) in map(as_text, choices) else []
