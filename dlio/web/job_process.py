"""The process of one job. It waits for the jobs before it, runs the command, and notes what became of it.

It belongs to no server, and imports only the standard library, so that a long queue takes little memory. It inherits
a descriptor that holds its job's lock, and passes that on to the command's supervisor. The lock is free once both
have ended. The command does not get it, or a daemon that it starts would hold up the queue for good.
"""

import ctypes
import fcntl
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

LOCK = ".lock"
STATE = ".state.json"

_PR_SET_CHILD_SUBREAPER = 36


class _Stopped(Exception):
    """The job was stopped before its turn came."""


def _note(folder: Path, state: dict[str, object]) -> None:
    with suppress(OSError):  # A full disk must not keep the job from ending.
        draft = folder / f"{STATE}.new"
        draft.write_text(json.dumps(state))
        draft.replace(folder / STATE)


def _end_orphans(grace_seconds: float) -> None:
    """A supervisor that was killed leaves its command to this process, which ends it as the supervisor would have."""
    children = Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()
    groups = {os.getpgid(int(child)) for child in children} - {os.getpgrp()}

    def send(number: int) -> None:
        for group in groups:
            with suppress(ProcessLookupError):
                os.killpg(group, number)

    signal.signal(signal.SIGALRM, lambda *_: send(signal.SIGKILL))
    signal.setitimer(signal.ITIMER_REAL, grace_seconds)
    send(signal.SIGTERM)
    for group in groups:
        with suppress(ChildProcessError):
            while True:
                os.waitpid(-group, 0)
    signal.alarm(0)


def _work(folder: Path, lock: int, order: dict[str, Any], state: dict[str, object]) -> None:
    def leave_queue(*_: object) -> None:
        raise _Stopped

    signal.signal(signal.SIGTERM, leave_queue)
    _note(folder, state)
    for path in order["earlier"]:
        with suppress(FileNotFoundError), open(path, "rb") as theirs:
            fcntl.flock(theirs, fcntl.LOCK_SH)
    reading, writing = os.pipe()

    def stop(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        state["stopped"] = True
        _note(folder, state)
        # The supervisor ends the command when its input closes, as it also does if this process dies.
        os.close(writing)

    signal.signal(signal.SIGTERM, stop)
    state["started"] = time.time()
    _note(folder, state)
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
    status = subprocess.run(order["line"], stdin=reading, pass_fds=[lock], check=False).returncode
    state["status"] = status
    if status < 0:
        _end_orphans(order["grace_seconds"])


def main(folder: Path, lock: int) -> None:
    """Standard input has the locks to wait for and the command, which may hold a secret."""
    order = json.load(sys.stdin)
    if os.fork():  # The server waits only for the first process, so it is left with no child to reap.
        os._exit(0)
    state: dict[str, object] = {"pid": os.getpid(), "host": os.uname().nodename}
    try:
        _work(folder, lock, order, state)
    except _Stopped:
        state["stopped"] = True
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    _note(folder, state | {"ended": time.time()})


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
