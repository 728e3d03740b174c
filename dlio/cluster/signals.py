"""Takes a SIGINT or SIGTERM that the kernel cannot deliver, because the main thread waits for a silent mount.

No handler runs in that case, not even the one in C. `deadline.py` lists this case beside the others.
"""

import signal
import time

_SIGNALS = {signal.SIGINT, signal.SIGTERM}


class StuckSignals:
    """Lets the thread that creates it poll for such a signal.

    The kernel assigns a signal to the main thread, and keeps it pending for as long as that thread cannot be woken.
    """

    def __init__(self, patience_seconds: float) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)  # `sigpending` shows only what this thread blocks.
        self._patience_seconds = patience_seconds
        self._none_pending_at = time.monotonic()

    def take(self) -> bool:
        """Return whether SIGINT or SIGTERM has been pending for too long. The main thread then never gets it."""
        now = time.monotonic()
        if not _SIGNALS & signal.sigpending():
            self._none_pending_at = now
        if now - self._none_pending_at <= self._patience_seconds:
            return False
        return signal.sigtimedwait(_SIGNALS, 0) is not None
