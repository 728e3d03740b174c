"""Feeds the readers of a recording's logs and blocks what a fuzzer makes up. docs/development.md says how to run it."""

import sys
from contextlib import suppress

import atheris
from kernel_inputs import exact

from dlio._native.recorded_rows import ROW_BYTES, RowTally
from dlio.traces.model import Events
from dlio.traces.stored import _Reading


def one_input(data: bytes) -> None:
    count = len(data) // ROW_BYTES
    tally = RowTally()
    tids = tally.survey(exact(data), count)[1]
    events = Events.of(count)
    filled = tally.fill(exact(data), 0, dict.fromkeys(tids, 0), events)
    assert events.file[:filled].max(initial=-1) < len(tally.names)
    with suppress(ValueError):
        _Reading(100, 1).add(data)


if __name__ == "__main__":
    atheris.Setup(sys.argv, one_input)
    atheris.Fuzz()
