"""Darshan's count of the dataset's reads, beside ours. `cli/preload.py` loads its library, and leaves it off.

It is started and stopped here by the two functions that its own hooks call. So its log covers the epochs, and not
Python's imports, generation or indexing; and the log exists in time for the result.
"""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dlio._native.paths import Paths
from dlio.cluster import Cluster
from dlio.errors import DlioError, failed, gist
from dlio.extras import need
from dlio.results.models.timeline import DarshanCounts
from dlio.workload.keys.profiling import DARSHAN_VARIABLE

_SPARE_RECORDS = 1024
_MOST_RECORDS = 131_072  # a record is of one file, and takes under 1 KiB
_COUNTERS = {
    "bytes_read": "POSIX_BYTES_READ",
    "reads": "POSIX_READS",
    "opens": "POSIX_OPENS",
    "sequential_reads": "POSIX_SEQ_READS",
    "reading_seconds": "POSIX_F_READ_TIME",
    "metadata_seconds": "POSIX_F_META_TIME",
}


def absence(cluster: Cluster) -> str | None:
    """Return a warning unless every rank has Darshan's library. Every rank calls this."""
    loaded = cluster.gather(hasattr(ctypes.CDLL(None), "darshan_core_initialize"))
    if all(loaded):
        return None
    if any(loaded):
        return (
            f"Darshan does not run: rank {loaded.index(False)} has not loaded its library. "
            f"Every rank needs {DARSHAN_VARIABLE} and that file; Open MPI passes it on with -x {DARSHAN_VARIABLE}."
        )
    if given := os.environ.get(DARSHAN_VARIABLE):
        return (
            f"Darshan does not run: {DARSHAN_VARIABLE} is {given}, and no Darshan is loaded. It should be the path of "
            "darshan-runtime's libdarshan.so. A program that calls dlio.run needs that in LD_PRELOAD."
        )
    return (
        "Darshan does not run, for want of its library. Load your site's module, or build darshan-runtime from "
        f"https://github.com/darshan-hpc/darshan, and set {DARSHAN_VARIABLE}=/path/to/libdarshan.so."
    )


@contextmanager
def _environment(values: dict[str, str | None]) -> Iterator[None]:
    def assign(values: dict[str, str | None]) -> None:
        for name, value in values.items():
            os.environ.pop(name, None) if value is None else os.environ.update({name: value})

    before = {name: os.environ.get(name) for name in values}
    assign(values)
    try:
        yield
    finally:
        assign(before)


class Darshan:
    """Every rank makes one. A library that was built with MPI writes one log for all, and another one for each."""

    def __init__(self, folder: Path, cluster: Cluster, paths: Paths, other_files: int, blind_spot: str | None) -> None:
        self.blind_spot = blind_spot
        self._cluster = cluster
        self._paths = paths
        self._library = ctypes.CDLL(None)
        self._log = folder.absolute() / f"rank{cluster.rank}.darshan"
        records = min(len(paths) + other_files + _SPARE_RECORDS, _MOST_RECORDS)
        settings = self._log.with_suffix(".conf")
        try:  # by default it stops at 1,024 files
            settings.write_text(
                f"MAX_RECORDS {records} POSIX,MPI-IO\nMODMEM {4 + records // 512}\nNAMEMEM {1 + records // 2048}\n"
            )
        except OSError as error:
            raise failed("write", settings, error) from None
        # By default it also leaves out /dev/shm, /var and /opt, where datasets may lie.
        ours = {"DARSHAN_CONFIG_PATH": str(settings), "DARSHAN_EXCLUDE_DIRS": "/proc/,/sys/"}
        cluster.sync()
        self._library.darshan_core_shutdown(1)  # a log that the user's own LD_PRELOAD began is kept
        with _environment(
            {name: os.environ.get(name, value) for name, value in ours.items()} | {"DARSHAN_DISABLE": None}
        ):
            self._library.darshan_core_initialize(0, None)
        settings.unlink()

    def _counts(self) -> dict[str, Any]:
        """Return what this rank's log says of the dataset's files."""
        package = need("darshan", "A summary of Darshan's log")
        counts = dict.fromkeys(_COUNTERS, 0)
        try:
            with package.DarshanReport(str(self._log), read_all=False) as report:
                if "POSIX" not in report.modules:
                    return counts | {"partial": False}
                report.mod_read_all_records("POSIX")
                names = {number: os.path.abspath(name) for number, name in report.name_records.items()}
                ours = set(names.values()).intersection(map(os.path.abspath, self._paths))
                keys = report.counters["POSIX"]
                places = {name: (keys["counters"] + keys["fcounters"]).index(key) for name, key in _COUNTERS.items()}
                for record in report.records["POSIX"].to_numpy():
                    if names[record["id"]] in ours:
                        values = record["counters"].tolist() + record["fcounters"].tolist()
                        counts = {name: count + values[places[name]] for name, count in counts.items()}
                return counts | {"partial": report.modules["POSIX"]["partial_flag"]}
        except Exception as error:
            raise DlioError(f"PyDarshan cannot read {self._log}: {gist(error)}.") from None

    def finish(self, bytes_read: int | None) -> tuple[DarshanCounts, list[str]]:
        """Every rank calls this. Return the result's `profile.darshan`, and warnings."""
        with _environment({"DARSHAN_LOGFILE": str(self._log)}):
            self._library.darshan_core_shutdown(1)
        try:
            own: dict[str, Any] | str | None = self._counts() if self._log.exists() else None
        except DlioError as error:
            own = str(error)
        found = {rank: each for rank, each in enumerate(self._cluster.gather(own)) if each is not None}
        logs = [str(self._log.with_stem(f"rank{rank}")) for rank in found]
        counts = [each for each in found.values() if isinstance(each, dict)]
        if not logs or len(counts) < len(logs):
            reason = next((each for each in found.values() if isinstance(each, str)), "Darshan wrote no log.")
            return DarshanCounts(logs=logs), [reason]
        totals = {name: sum(each[name] for each in counts) for name in _COUNTERS}
        section = DarshanCounts(logs=logs, partial=any(each["partial"] for each in counts), **totals)
        return section, [] if self.blind_spot else _doubts(section, bytes_read)


def _doubts(section: DarshanCounts, bytes_read: int | None) -> list[str]:
    if section.partial:
        return ["Darshan ran out of records, so it counts too little. Raise MAX_RECORDS in a DARSHAN_CONFIG_PATH file."]
    if bytes_read in (None, section.bytes_read):
        return []
    return [f"Darshan counts {section.bytes_read:,} bytes read from the dataset, and dlio {bytes_read:,}."]
