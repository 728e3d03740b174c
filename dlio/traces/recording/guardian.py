"""Finishes an anonymous recording whose recorder is killed, since its parts hold the real names."""

import importlib
import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from dlio.traces.recording.parts import Claim, Ending, Parts

_PACKING = b"p"
_DONE = b"d"


def _guard(news: int, parts: Parts, claim: Claim) -> None:
    """Wait until the recorder has closed the pipe, and do what it left undone."""
    # A launcher ends a whole group of processes, and waits for all that have its streams.
    os.setsid()
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    os.closerange(0, news)
    os.closerange(news + 1, os.sysconf("SC_OPEN_MAX"))
    with open(news, "rb") as pipe:
        told = pipe.read()
    if _DONE in told:
        return
    ending = Ending(claim.rank, time.time_ns(), -signal.SIGKILL, False, None, None)
    if _PACKING in told or parts.end(ending, claim.ranks):
        importlib.import_module("dlio.traces.recording.packing").pack(parts)


@contextmanager
def guarded(parts: Parts, claim: Claim) -> Iterator[Callable[[], None]]:
    """Have another process stand by. Give the function that tells it that this rank is the one to pack.

    Enter this before the job starts. The process is no child of this one, so it is not taken for a part of the job.
    """
    news, telling = os.pipe()

    def tell(what: bytes) -> None:
        with suppress(OSError):
            os.write(telling, what)

    if child := os.fork():
        with suppress(ChildProcessError):  # SIGCHLD may be ignored.
            os.waitpid(child, 0)
    else:
        try:
            if not os.fork():
                _guard(news, parts, claim)
        finally:
            os._exit(0)
    os.close(news)
    try:
        yield lambda: tell(_PACKING)
    finally:
        tell(_DONE)
        os.close(telling)
