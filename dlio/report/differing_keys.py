"""Which keys tell runs apart. Runs that none tells apart are repeats, and only those are ever averaged."""

import re
from collections.abc import Collection, Sequence

from dlio.report.formatting import TITLES
from dlio.report.record import RunRecord, Value

_DRIFTING_KEYS = re.compile(r"system\..*(size_bytes|memory_)")  # These change by themselves on one machine.
_SCALE_KEYS = {"accelerators", "ranks", "hosts", "launch.ranks"}  # These change together.


class DifferingKeys:
    """The settings and the keys of the system that differ among some runs."""

    def __init__(self, records: Sequence[RunRecord], ignored: Collection[str] = ()) -> None:
        self.records = records
        keys = dict.fromkeys(key for record in records for key in record.settings)
        keys |= dict.fromkeys(key for record in records for key in record.system)
        varied = dict.fromkeys(key for record in records for key in record.varied if key in keys)
        known = [key for key in TITLES if key in keys or key == "device_type"]
        # The order says which key a table prefers: a sweep's variables, then keys with a heading, and the path last.
        ordered = sorted(dict.fromkeys([*known, *varied, *keys]), key=lambda key: (key not in varied, key == "path"))
        ignored = {*ignored, *self._determined_keys(list(varied), ignored)}
        values = {key: self.column(key) for key in ordered if key not in ignored and not _DRIFTING_KEYS.match(key)}
        self.differing = {key: column for key, column in values.items() if len(set(column)) > 1}
        self.varied = [key for key in varied if key in self.differing]

    def _determined_keys(self, varied: Sequence[str], ignored: Collection[str]) -> list[str]:
        """If a sweep's variable is ignored, return the settings that its variables determine, such as data folders.

        Those must be ignored too, or they would still separate the runs that differ only in that variable.
        """
        folders = {record.labels.get("sweep.folder") for record in self.records}
        if len(folders) > 1 or not set(varied) & set(ignored):
            return []
        others = {key for record in self.records for key in record.settings} - {*varied, "host"}
        count = len(set(self._groups(varied)))
        return [key for key in others if len(set(self._groups([*varied, key]))) == count]

    def column(self, key: str) -> list[Value]:
        return [record.flat.get(key) for record in self.records]

    def _groups(self, keys: Sequence[str]) -> list[tuple[Value, ...]]:
        return [tuple(map(record.flat.get, keys)) for record in self.records]

    def separating_keys(self, keys: Sequence[str]) -> list[str]:
        """Return the other keys, in order of preference, that it takes beside `keys` to tell all unlike runs apart."""
        groups = self._groups(keys)
        needed = list[str]()
        for key, column in self.differing.items():
            finer = [(*group, value) for group, value in zip(groups, column, strict=True)]
            if len(set(finer)) > len(set(groups)):
                groups = finer
                needed.append(key)
        return needed

    def confounding_keys(self, rows: Sequence[str], key: str) -> list[str]:
        """Return what else changes along rows in which `key` is meant to be the only change."""
        groups = self._groups(rows)
        own = self.column(key)
        scale_keys = _SCALE_KEYS.union(*(record.scale_keys for record in self.records))
        expected = scale_keys if key in scale_keys else set()
        if "effective_batch" in (*rows, key):
            expected.add("reader.batch_size")
        sweeps = {record.labels.get("sweep.folder") if key in record.varied else None for record in self.records}
        if len(sweeps) == 1 and None not in sweeps:  # Within one sweep, all else follows from its variables.
            expected |= self.differing.keys() - self.varied
        return [
            other
            for other, column in self.differing.items()
            if other not in expected and column != own and len(set(zip(groups, column, strict=True))) > len(set(groups))
        ]
