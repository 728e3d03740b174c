"""Sorts a sweep's names into keys, labels and typing mistakes."""

import difflib
import re
from dataclasses import dataclass, field

from dlio.errors import UnknownKeyError, UsageError
from dlio.study.launch.keys import Launch
from dlio.study.sweep.translators import ParameterTranslator, SweepTranslators
from dlio.workload import Workload
from dlio.workload.schema import declared_keys

WORKLOAD_KEYS = [key for key, _ in declared_keys()]
KEYS = [*WORKLOAD_KEYS, *(f"launch.{name}" for name in Launch.declared), "sweep.time_limit"]


@dataclass
class NameUsage:
    """How the experiments of a plan use names. The dictionaries serve as sets that keep their order."""

    referred: set[str]  # by a `${...}` or in a condition
    written: dict[str, None] = field(default_factory=dict)
    present_in_conditions: set[str] = field(default_factory=set)  # some experiment had a value for these
    absent_in_conditions: dict[str, None] = field(default_factory=dict)  # some experiment had none
    met_extensions: set[int] = field(default_factory=set)  # counted from 1


def policy_names(translator: ParameterTranslator) -> tuple[str, ...]:
    """Return the names that say whether to run and not what, so that changing one does not make a new run."""
    return (*translator.policy_names, "sweep.time_limit", "sweep.repeat")


def is_workload_key(name: str, translators: SweepTranslators) -> bool:
    """Any name in one of the workload's sections counts, so that the loader gets to refuse a mistyped one."""
    section, dot, _ = name.partition(".")
    in_a_section = bool(dot) and section in (*Workload.declared, *translators.workload.section_aliases)
    return name in WORKLOAD_KEYS or (in_a_section and name not in translators.parameters.types)


def _refuse_if_mistyped(name: str, translator: ParameterTranslator, where: str = "") -> None:
    if name in ("repeats", "time_limit", "output", "table"):
        raise UsageError(f"{name} is a section of a sweep, and no key. Set it at the top of the file, or as an option.")
    bare = re.sub(r"^\+*(workload\.)?", "", name)  # a key may have been pasted as ++workload.KEY
    nearest = [key for key in KEYS if key == bare or key.endswith(f".{bare}")]
    if nearest := nearest or difflib.get_close_matches(bare, (*KEYS, *translator.types), 1, 0.9):
        raise UnknownKeyError(f"unknown key {name}{where}. The nearest is {' or '.join(nearest)}.")
    if name.startswith("sweep."):
        raise UnknownKeyError(f"unknown key {name}{where}. A sweep can vary sweep.time_limit.")


def check_labels(usage: NameUsage, translators: SweepTranslators) -> list[str]:
    """Refuse a name that looks like a mistyped key. Return a warning of the other names that change nothing."""
    translator = translators.parameters
    used = {*usage.referred, *policy_names(translator), "workload"}
    labels = []
    for name in usage.written:
        is_key = is_workload_key(name, translators) or name.startswith("launch.") or translator.is_known(name)
        if not is_key and name not in used:
            _refuse_if_mistyped(name, translator)
            labels.append(name)
    if not labels:
        return []
    return [f"These are only labels, since they are no keys and nothing refers to them: {', '.join(labels)}."]


def check_conditions(usage: NameUsage, extension_count: int, translator: ParameterTranslator) -> list[str]:
    """Refuse a mistyped key in a condition. Return warnings of the conditions that select all or nothing."""
    warnings = []
    if absent := [name for name in usage.absent_in_conditions if name not in usage.present_in_conditions]:
        for name in absent:
            if name not in (*usage.written, *KEYS, "workload"):
                _refuse_if_mistyped(name, translator, " in a condition")
        warnings.append(f"These have no value, so every experiment meets a condition on them: {', '.join(absent)}.")
    if unmet := [str(number) for number in range(1, extension_count + 1) if number not in usage.met_extensions]:
        warnings.append(f"No experiment meets the conditions of these extensions: {', '.join(unmet)}.")
    return warnings
