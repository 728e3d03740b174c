"""One run of any tool, flat, under the names of dlio's own keys and fields."""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from dlio.documents import Model
from dlio.results.loading import StoredResult

Value = str | int | float | bool | None

THROUGHPUT = "train.samples_per_second"
DURABLE = "checkpoint.durable"
LABELS = "output.labels."  # The key of each label that a user gave a run begins so.


@dataclass
class RunRecord:
    """One run as reports see it: flat tables of its settings, its figures and its system."""

    path: str  # of its file; for a row of a table, with the line
    status: str  # `ok`, or what else became of it
    settings: dict[str, Value]  # runs in which these are equal are repeats
    figures: dict[str, float] = field(default_factory=dict)  # without those that were not measured
    labels: dict[str, Value] = field(default_factory=dict)  # what follows from the settings, or changes nothing
    epochs: list[dict[str, float]] = field(default_factory=list)  # the `train.*` figures of each
    # For each other rate, its value in each epoch, evaluation or checkpoint.
    rate_series: dict[str, list[float | None]] = field(default_factory=dict)
    system: dict[str, Value] = field(default_factory=dict)
    varied: list[str] = field(default_factory=list)  # the keys that its sweep varied
    warnings: list[str] = field(default_factory=list)  # about reading it
    slowdowns: list[list[str]] = field(default_factory=list)  # of a tenant beside its neighbours, as rows of a table
    result: StoredResult | None = None  # if dlio ran it
    scale_keys: frozenset[str] = frozenset()  # keys of another tool's that count its accelerators or ranks

    def __post_init__(self) -> None:
        batch = number(self.settings.get("reader.batch_size"))
        count = number(self.settings.get("accelerators"))
        if batch and count:
            self.labels.setdefault("effective_batch", batch * count)
            if rate := self.figures.get(THROUGHPUT):
                self.figures.setdefault("batch_seconds", batch * count / rate)

    @cached_property
    def flat(self) -> dict[str, Value]:
        """All that is known of the run, by the dotted keys that users name in options."""
        return self.figures | self.system | self.labels | self.settings | {"path": self.path, "status": self.status}

    @property
    def measured_warnings(self) -> list[str]:
        """The run's own warnings."""
        return self.result.warnings if self.result else []


def number(value: Any) -> float | None:
    """Return `value` if it is a finite number."""
    return value if type(value) in (int, float) and abs(value) < 1e300 else None


def dig(tree: Any, path: str) -> Any:
    """Return the part of nested dictionaries at a dotted path, or None."""
    for name in path.split("."):
        tree = tree.get(name) if isinstance(tree, dict) else None
    return tree


def _leaves(tree: object, prefix: str) -> Iterator[tuple[str, Any]]:
    fields = vars(tree) if isinstance(tree, Model) else tree
    if not isinstance(fields, Mapping):
        return
    for name, value in fields.items():
        if isinstance(value, Mapping | Model):
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _plain(value: Any) -> Value:
    if isinstance(value, list):
        return ",".join(item if isinstance(item, str) else json.dumps(item, default=str) for item in value) or None
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value if isinstance(value, Value) else str(value)


def flatten(tree: object, prefix: str = "") -> dict[str, Value]:
    """Return the values that are set in a model or in nested dictionaries, by dotted key. A list becomes text."""
    return {key: plain for key, value in _leaves(tree, prefix) if (plain := _plain(value)) not in (None, "")}


def numbers(tree: object, prefix: str = "") -> dict[str, float]:
    """Return the finite numbers in a model or in nested dictionaries, by dotted key."""
    return {key: value for key, value in _leaves(tree, prefix) if number(value) is not None}
