"""`dlio`, with one fault on the last rank, or on the rank that follows the fault's name and a colon."""

import os
import resource
import signal
import sys
import time
from contextlib import ExitStack
from itertools import count
from unittest import mock

import mpi4py

fault, _, rank = sys.argv[1].partition(":")
if fault == "funneled":
    mpi4py.rc.thread_level = "funneled"

from mpi4py import MPI  # noqa: E402

from dlio import cli  # noqa: E402
from dlio.cluster import Cluster  # noqa: E402
from dlio.phases.train import epoch_runner  # noqa: E402
from dlio.pipeline.collective import Aggregator  # noqa: E402
from dlio.storage.file_system.sink import FileSink  # noqa: E402


def in_third_step(action):
    emulated_step = epoch_runner.emulated_step

    def faulty_step(*arguments):
        step = emulated_step(*arguments)
        numbers = count(1)

        def take(batches):
            if next(numbers) == 3:
                action()
            return step(batches)

        return take

    return mock.patch.object(epoch_runner, "emulated_step", faulty_step)


PATCHES = {
    "exception": in_third_step(lambda: 1 / 0),
    "frozen": in_third_step(lambda: os.kill(os.getpid(), signal.SIGSTOP)),
    "signalled": in_third_step(lambda: os.kill(os.getpid(), signal.SIGTERM)),
    "no-memory": mock.patch.object(Aggregator, "_start_round", side_effect=MemoryError),
    "broken-round": mock.patch.object(Aggregator, "_start_round", side_effect=ZeroDivisionError),
    "stuck-write": mock.patch.object(FileSink, "write", side_effect=lambda *_: time.sleep(1000)),
}

with ExitStack() as stack:
    if fault in ("frozen", "stuck-write"):  # The faulty rank never winds down, so there is no point in waiting long.
        stack.enter_context(mock.patch.object(Cluster, "grace_seconds", 1))
    if MPI.COMM_WORLD.rank == int(rank or MPI.COMM_WORLD.size - 1):
        if fault == "full":
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        elif fault in PATCHES:
            stack.enter_context(PATCHES[fault])
    sys.exit(cli.main(sys.argv[2:]))
