"""Runs a command for as long as standard input is open.

Killing `docker run` or `ssh` does not end what it started, but it does close that command's input. This file imports
only the standard library, since it also runs on hosts that have no dlio yet.
"""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress

_GRACE_SECONDS = 20  # for an interrupted run to write its result


def tethered(line: Sequence[str]) -> int:
    """Return the command's exit status, as a shell gives it."""
    process = subprocess.Popen(line, stdin=subprocess.DEVNULL, start_new_session=True)

    def send(number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, number)

    def end(*_: object) -> None:
        signal.alarm(signal.alarm(0) or _GRACE_SECONDS)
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
    signal.alarm(0)
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    try:
        sys.exit(tethered(sys.argv[1:]))
    except OSError as error:
        sys.exit(f"dlio: error: cannot start {sys.argv[1]}: {error.strerror}.")
