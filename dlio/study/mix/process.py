"""One run of a tenant, as the mix sees it."""

import logging
import os
import shutil
import signal
import subprocess
import time
from contextlib import suppress
from typing import IO

from dlio.documents import Json
from dlio.errors import DlioError, UsageError
from dlio.meters.progress import log
from dlio.study.launch.argv import command_line
from dlio.study.launch.binding import launcher_environment
from dlio.study.launch.keys import Launch
from dlio.study.launch.supervisor import GRACE_SECONDS
from dlio.study.mix import protocol
from dlio.study.mix.protocol import Job, Message
from dlio.threads import STUCK_SECONDS, start_thread

TENANT_FLAG = "--as-tenant"
_ERROR = "dlio: error: "
_WARNING = "warning: "


class TenantProcess:
    """Starts a run, which sets itself up and then waits for the cue. Its log goes on into this process's."""

    def __init__(self, name: str, launch: Launch, job: Job) -> None:
        self.name = name
        self.is_ready = False
        self.ended_at: float | None = None  # of its measured work, by time.monotonic
        self.result: Json | None = None
        self._error: str | None = None
        self._last_line = ""
        level = logging.getLevelName(log.getEffectiveLevel())
        line = command_line(launch, ["mix", TENANT_FLAG, "--json", f"--log-level={level}"], [], {})
        if not shutil.which(line[0]):
            raise UsageError(
                f"{name} needs {line[0]}, which is not installed. Install it, or choose other launch keys."
            )
        pipe = subprocess.PIPE
        environment = launcher_environment(launch, {})
        # In a session of its own it gets no Ctrl-C from the terminal, and the mix ends it in good order.
        self._process = subprocess.Popen(
            line, stdin=pipe, stdout=pipe, stderr=pipe, env=environment, start_new_session=True
        )
        process = self._process
        self._threads = [
            start_thread("tenant-output", lambda: self._read_messages(process.stdout)),
            start_thread("tenant-log", lambda: self._relay_log(process.stderr)),
        ]
        self.send(protocol.JOB, job)

    def _read_messages(self, stream: IO[bytes] | None) -> None:
        assert stream
        with stream:
            for message in filter(None, map(Message.decode, stream)):
                if message.kind == protocol.READY:
                    self.is_ready = True
                elif message.kind == protocol.ENDED:
                    self.ended_at = time.monotonic()
                else:
                    self.result = message.content

    def _relay_log(self, stream: IO[bytes] | None) -> None:
        assert stream
        with stream:
            for data in stream:
                line = data.decode(errors="replace").rstrip()
                self._last_line = line or self._last_line
                if line.startswith(_ERROR):
                    self._error = line.removeprefix(_ERROR)
                elif line.startswith(_WARNING):
                    log.warning("%s: %s", self.name, line.removeprefix(_WARNING))
                elif line and line != "dlio: interrupted":
                    log.info("%s: %s", self.name, line)

    def send(self, kind: str, content: object = None) -> None:
        """A run that has ended is no error here. `check` tells how it ended."""
        assert self._process.stdin
        with suppress(BrokenPipeError):
            self._process.stdin.write(Message(kind, content).encode().encode())
            self._process.stdin.flush()

    @property
    def has_exited(self) -> bool:
        return self._process.poll() is not None

    def _read_to_the_end(self) -> None:
        for thread in self._threads:
            thread.join(STUCK_SECONDS)

    def check(self) -> None:
        """Raise if the run has failed."""
        if not self.has_exited:
            return
        self._read_to_the_end()
        status = self._process.returncode
        if status or not self.result:
            cause = self._error or f"it ended with status {status}. {self._last_line[:300]}".strip()
            raise (UsageError if self._error and status == 2 else DlioError)(f"{self.name}: {cause}")

    def interrupt(self) -> None:
        """Have a run that is still under way stop and clear up."""
        assert self._process.stdin
        with suppress(BrokenPipeError):
            self._process.stdin.close()

    def close(self) -> None:
        self.interrupt()
        for number in (signal.SIGTERM, signal.SIGKILL):
            try:
                self._process.wait(GRACE_SECONDS / 2)
            except subprocess.TimeoutExpired:
                os.killpg(self._process.pid, number)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(STUCK_SECONDS)
        self._read_to_the_end()
