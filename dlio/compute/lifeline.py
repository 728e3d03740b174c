"""Has the kernel kill a program's processes when dlio ends, even by SIGKILL."""

import fcntl
import os
import signal
import weakref


class Lifeline:
    """A pipe whose writing end only dlio holds. When that end closes, the kernel kills a process group.

    This needs nothing of the processes, which may be stuck, and also reaches the children of a wrapper script. The
    signal is sent only while the reading end is open, so the program must inherit `watched` in case dlio dies, and
    dlio keeps it in case the program ends before its children.
    """

    def __init__(self) -> None:
        self.watched, writing = os.pipe()
        self._reading = os.fdopen(self.watched, "rb", buffering=0)
        self._writing = os.fdopen(writing, "wb", buffering=0)
        _lifelines.add(self)

    def tie(self, group: int) -> None:
        fcntl.fcntl(self.watched, fcntl.F_SETOWN, -group)
        fcntl.fcntl(self.watched, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(self.watched, fcntl.F_SETFL, os.O_ASYNC)

    def close(self) -> None:
        """Kill whatever is left of the group."""
        self._writing.close()
        self._reading.close()


_lifelines = weakref.WeakSet[Lifeline]()


def _drop_lifelines() -> None:
    """A forked process, such as a DataLoader's, would otherwise keep the groups alive after dlio."""
    for lifeline in _lifelines:
        lifeline.close()


os.register_at_fork(after_in_child=_drop_lifelines)
