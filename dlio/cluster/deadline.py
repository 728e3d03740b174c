"""Ends the command after SIGINT or SIGTERM, even if its main thread is inside a long native call.

Python runs a signal handler only on the main thread, between two bytecodes. Three mechanisms cover the cases in which
that is not enough:

- The signal is delivered, but the main thread stays in a native call, which may even hold the GIL. This module learns
  of the signal through Python's wakeup descriptor, and starts a countdown in C that ends the process without the GIL.
- The signal is never delivered, because the main thread sleeps in the kernel on a mount that does not answer. Nothing
  reaches the wakeup descriptor then, so another thread takes the pending signal with `signals.StuckSignals`.
- The interrupt or a failure is known, but some rank does not stop. The thread of `Cluster.guarded` then writes a result
  and aborts the job. The other two report to it where they can, so that a result is left.
"""

import os
import signal
import threading
from collections.abc import Callable

from dlio._native import deadline
from dlio.cluster.single_process import Cluster
from dlio.threads import start_thread

_HANDLER_SECONDS = 2  # A main thread that has not run the handler by then is inside a long call.
_STUCK_SECONDS = 4  # The countdown starts here, and only a thread that gets the GIL can extend it.
_CLEANUP_SECONDS = 20  # For the result, the other ranks and removing files. A scheduler usually kills after 30 s.
_NO_LIMIT_SECONDS = 10**8  # One process needs no limit after Ctrl-C, because the user can press it again.


def enforce_signals(current_cluster: Callable[[], Cluster], handled: threading.Event) -> None:
    """Start the thread that waits for a signal. Call this once, on the main thread, whose handler sets `handled`."""
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    signal.set_wakeup_fd(writing, warn_on_full_buffer=False)
    # A forked worker would otherwise report its own signals through the same pipe.
    os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))

    def watch() -> None:
        number = deadline.start_on_signal(reading, _STUCK_SECONDS)
        if not number:
            return
        in_time = handled.wait(_HANDLER_SECONDS)
        cluster = current_cluster()
        if not in_time:
            if cluster.rank:  # Rank 0 hears of the failure, writes the result and ends the job.
                cluster.fail(KeyboardInterrupt())
            else:
                cluster.give_up(KeyboardInterrupt())
                handled.wait()
        deadline.allow(_CLEANUP_SECONDS if number == signal.SIGTERM or cluster.size > 1 else _NO_LIMIT_SECONDS)

    start_thread("signals", watch)
