"""Makes sure that a signal ends the process. Python runs a handler only when the main thread is between calls."""

import os
import signal
import threading
from collections.abc import Callable

from dlio._native import deadline
from dlio.cluster.single_process import Cluster
from dlio.threads import start_thread

_HANDLER_SECONDS = 2  # a main thread that has not run the handler by then is inside a long call
_STUCK_SECONDS = 4
_TIDYING_SECONDS = 20  # for the result, for other ranks and for removing files, all within a scheduler's usual 30 s
_NO_LIMIT_SECONDS = 10**8  # after Ctrl-C, which can be pressed again


def enforce_signals(current_cluster: Callable[[], Cluster], handled: threading.Event) -> None:
    """The main thread calls this once. Its handler of SIGINT and SIGTERM sets `handled`."""
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    signal.set_wakeup_fd(writing, warn_on_full_buffer=False)
    os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))  # a worker's signals are not this process's

    def watch() -> None:
        number = deadline.start_on_signal(reading, _STUCK_SECONDS)
        if not number:
            return
        in_time = handled.wait(_HANDLER_SECONDS)
        cluster = current_cluster()
        if not in_time:
            if cluster.rank:  # rank 0 writes the result, and ends the job
                cluster.fail(KeyboardInterrupt())
            else:
                cluster.give_up(KeyboardInterrupt())
                handled.wait()
        deadline.allow(_TIDYING_SECONDS if number == signal.SIGTERM or cluster.size > 1 else _NO_LIMIT_SECONDS)

    start_thread("signals", watch)
