"""Starts a worker, keeps what it prints, and sees to it that it never outlives dlio."""

import logging
import os
import re
import signal
import socket
import subprocess
import time
from collections import deque
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

from dlio.compute.lifeline import Lifeline
from dlio.compute.worker.channel import Channel
from dlio.compute.worker.server import STACK_SIGNAL
from dlio.meters.progress import log
from dlio.threads import start_thread

_SCRIPT = Path(__file__).with_name("main.py")
_LAST_LINES = 12
_LONGEST_LINE_BYTES = 500
_LAST_WORDS_SECONDS = 0.5
_EXIT_SECONDS = 2
# Lines that say nothing of the cause: the frames of a native stack, and those of the worker's own loop.
_OWN_FRAME = rf'  File "({re.escape(str(_SCRIPT.parent))}/|<frozen )[^"]*", line \d+ in '
_NOISE = re.compile(rf"[\s^~]*$|\s+@ |\*\*\* Check failure|WARNING: Logging before|Extension modules: |{_OWN_FRAME}")
# Caffe reports bad input by logging such a line with glog, and aborting.
_FATAL = re.compile(r"F\d{4,8} [\d:.]+ +\d+ \S+:\d+\] (.*)")


class WorkerProcess:
    """A running worker and its two channels. What it prints is logged at `log_level`."""

    def __init__(self, python: str, environment: Mapping[str, str], log_level: int = logging.DEBUG) -> None:
        self._log_level = log_level
        self._last_lines = deque[str](maxlen=_LAST_LINES)
        with ExitStack() as ours, ExitStack() as theirs:
            channels = []
            descriptors = []
            for _ in range(2):
                near, far = socket.socketpair()
                theirs.enter_context(far)
                memory = os.memfd_create("dlio-worker")
                channels.append(Channel(near.detach(), memory))
                ours.callback(channels[-1].close)
                descriptors += [far.fileno(), memory]
            self.steps, self.staging = channels
            self._lifeline = Lifeline()
            ours.callback(self._lifeline.close)
            # In a session of its own, the worker does not get the terminal's Ctrl-C, which is dlio's to handle.
            self._process = subprocess.Popen(
                [python, _SCRIPT, *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[*descriptors, self._lifeline.watched],
                env={**environment, "PYTHONUNBUFFERED": "1"},
                start_new_session=True,
            )
            self._lifeline.tie(self._process.pid)
            self._relay = start_thread("worker-output", self._read_output)
            self._descriptors = ours.pop_all()

    def _read_output(self) -> None:
        assert self._process.stdout
        with self._process.stdout as output:
            while data := output.readline(_LONGEST_LINE_BYTES):
                line = data.decode(errors="replace").rstrip()
                log.log(self._log_level, "%s", line)
                if not _NOISE.match(line):
                    self._last_lines.append(line)

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def _wait(self, seconds: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)

    def kill(self) -> None:
        """End the worker and all that it has started. One that is stuck in a driver is not waited for."""
        self._lifeline.close()
        self._wait(_EXIT_SECONDS)
        self._relay.join(_LAST_WORDS_SECONDS)

    def print_stack(self) -> None:
        """Have a worker that hangs say where, as its last words."""
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, STACK_SIGNAL)
        time.sleep(_LAST_WORDS_SECONDS)

    def how_it_ended(self) -> str:
        """Describe the end of a worker that has closed its channel."""
        self._wait(_EXIT_SECONDS)
        status = self._process.returncode
        if status is None:
            return "closed its connection"
        if status == -signal.SIGKILL:
            return "was killed, as the kernel does when memory runs out"
        return f"crashed ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"

    def forget_output(self) -> None:
        """Leave what the worker has printed so far out of its last words."""
        self._last_lines.clear()

    def fatal_error(self) -> str | None:
        """Return the error that the framework logged before it aborted, if it did."""
        return next((match[1] for line in self._last_lines.copy() if (match := _FATAL.match(line))), None)

    def last_words(self) -> str:
        """Return the end of what the worker has printed, to close a message with."""
        lines = "".join(f"\n    {line}" for line in self._last_lines.copy())
        return f"Its last words:{lines}" if lines else "It printed nothing."

    def close(self) -> None:
        """Let the worker end by itself, and then kill whatever is left."""
        self.steps.connection.close()
        self._wait(_EXIT_SECONDS)
        self.kill()
        self._descriptors.close()
