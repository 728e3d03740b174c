"""Runs a command for as long as standard input is open.

Killing `docker run` or `ssh` does not end what it started, but it does close that command's input. This file is also
sent to hosts that have no dlio yet, so it imports only the standard library, and Python 3.6 can run it.
"""

import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress

GRACE_SECONDS = 20  # for an interrupted run to write its result
BEGINNING = b"\0dlio\n"  # marks where the command's output starts, since a login script may print before it
_PR_SET_CHILD_SUBREAPER = 36


def _adopt_orphans() -> None:
    with suppress(ImportError):  # a host's Python may have been built without it
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))


def _supervise(*line: str) -> int:
    """Return the command's exit status, as a shell gives it."""
    _adopt_orphans()
    process = subprocess.Popen(line, stdin=subprocess.DEVNULL, start_new_session=True)
    ending = False

    def send(number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, number)

    def end(*_: object) -> None:
        nonlocal ending
        ending = True
        signal.alarm(signal.alarm(0) or GRACE_SECONDS)
        send(signal.SIGTERM)

    def watch() -> None:
        with suppress(OSError):
            while os.read(0, 1 << 16):
                pass
        if process.returncode is None:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    signal.signal(signal.SIGALRM, lambda *_: send(signal.SIGKILL))
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, end)
    threading.Thread(target=watch, daemon=True).start()
    status = process.wait()
    # A prefix such as `time` dies of SIGTERM at once, while the run below it is still ending, or never will.
    with suppress(ChildProcessError):
        while ending:
            os.waitpid(-process.pid, 0)
    signal.alarm(0)
    return status if status >= 0 else 128 - status


def main(*line: str, folder: str = "", reads: bool = False) -> None:
    """Run a command. On another host it runs in `folder`.

    A command that `reads` its input is not supervised, since it ends by itself when the input does.
    """
    try:
        if folder:
            os.makedirs(os.path.expanduser(folder), exist_ok=True)
            os.chdir(os.path.expanduser(folder))
            os.write(1, BEGINNING)
            line = (os.path.expanduser(line[0]), *line[1:])
        if reads:
            os.execvp(line[0], line)
        sys.exit(_supervise(*line))
    except OSError as error:
        sys.exit(f"dlio: error: cannot use {error.filename or line[0]}: {error.strerror}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
