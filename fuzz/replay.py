"""Fuzzes the making of a replay's script from events of any values. It makes no call. Run it as parsers.py is run."""

import sys
from contextlib import suppress

import atheris
import numpy as np

from dlio.errors import UsageError
from dlio.traces.model import Events, Files, JobTrace, Thread

with atheris.instrument_imports(include=["dlio.phases.replay"]):
    from dlio.phases.replay.script import script_of

PATHS = ["/", "/a", "/a/x", "/a/b", "/a/b/x", "/b", "/b/x", "../b/b"]
THREADS = [Thread("host", number // 3, number, number, number ^ 1) for number in range(4)]
NUMBERS = np.array([-(2**63), -2, -1, 0, 1, 2, 3, 5, 7, 64, 66, 578, 4096, 16384, 2**59, 2**63 - 1])
RESULTS = np.array([-(2**31), -39, -22, -17, -2, 0, 0, 0, 0, 0, 1, 7, 64, 4096, 70_000, 2**31 - 1])


def one_input(data: bytes) -> None:
    op, who, sizes, outcome = np.frombuffer(data[: len(data) // 4 * 4], np.uint8).reshape(-1, 4).T
    events = Events.of(
        len(op),
        start_ns=np.arange(len(op)) * 10**6,
        duration_ns=NUMBERS[outcome >> 4],
        op=op % 20,
        thread=who % len(THREADS),
        file=(who >> 2) % (len(PATHS) + 1) - np.int32(1),
        offset=NUMBERS[sizes & 15],
        requested=NUMBERS[sizes >> 4],
        result=RESULTS[outcome & 15],
    )
    files = Files(PATHS, NUMBERS[-len(PATHS) :], np.zeros(len(PATHS), np.int32), np.zeros(len(PATHS), np.uint8))
    with suppress(UsageError):
        script = script_of(JobTrace("dlio", events, files, THREADS))
        waiting = np.repeat(np.arange(len(script.events)), np.diff(script.first_wait))
        assert ((script.waits - 1) // 2 < waiting).all()  # or two lanes could wait for each other
        script.describe()


if __name__ == "__main__":
    atheris.Setup(sys.argv, one_input)
    atheris.Fuzz()
