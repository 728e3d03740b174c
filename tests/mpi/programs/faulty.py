"""`dlio`, with one fault on the last rank, or on the rank that follows the fault's name and a colon."""

import os
import resource
import signal
import sys
import time

import mpi4py

fault, _, rank = sys.argv[1].partition(":")
if fault == "funneled":
    mpi4py.rc.thread_level = "funneled"

from mpi4py import MPI  # noqa: E402

from dlio import cli, runner  # noqa: E402
from dlio.pipeline import collective  # noqa: E402
from dlio.storage.sink import Sink  # noqa: E402


def in_third_step(action):
    make_step = runner.make_step

    def make(*arguments):
        step = make_step(*arguments)
        count = iter(range(10**9))
        return lambda batches: (next(count) == 2 and action()) or step(batches)

    runner.make_step = make


if MPI.COMM_WORLD.rank == int(rank or MPI.COMM_WORLD.size - 1):
    if fault == "exception":
        in_third_step(lambda: 1 / 0)
    elif fault == "frozen":
        in_third_step(lambda: os.kill(os.getpid(), signal.SIGSTOP))
    elif fault == "signalled":
        in_third_step(lambda: os.kill(os.getpid(), signal.SIGTERM))
    elif fault == "full":
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
    elif fault == "no-memory":
        collective.Server._start = lambda *_: bytes(2**60)
    elif fault == "broken-round":
        collective.Server._start = lambda *_: 1 / 0
    elif fault == "stuck-write":
        Sink.write = lambda *_: time.sleep(1000)
sys.exit(cli.main(sys.argv[2:]))
