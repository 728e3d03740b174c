"""What a run's process prints, on its way to the log. A script or a library may print the secrets that it was given."""

import os
import select
import subprocess
import time

from dlio.meters.logfile import LogFile
from dlio.redaction import redact_text

_POLL_SECONDS = 0.2
_PIECE_BYTES = 1 << 20  # no pipe holds more
_ERROR = "dlio: error: "


class OutputRelay:
    """Copies a process's output to its log, masked. It waits for whole lines, since a secret may arrive in pieces."""

    def __init__(self, log_file: LogFile) -> None:
        self._log_file = log_file
        self._unfinished = bytearray()
        self.error: str | None = None  # the first that dlio printed
        self.last_line = "no output"

    def relay(self, process: "subprocess.Popen[bytes]", seconds: float) -> int | None:
        """Copy until the process ends, and return its exit status, or None once `seconds` have passed.

        Something that the process left behind may keep the pipe open, so its end is not waited for.
        """
        assert process.stdout
        deadline = time.monotonic() + seconds
        poller = select.poll()
        poller.register(process.stdout, select.POLLIN)
        pause = _POLL_SECONDS
        while True:
            status = process.poll()
            if poller.poll(0 if status is not None else 1000 * pause):
                if piece := os.read(process.stdout.fileno(), _PIECE_BYTES):
                    self._take(piece)
                else:  # the process is about to end
                    poller.unregister(process.stdout)
                    pause = _POLL_SECONDS / 20
            if status is not None or time.monotonic() >= deadline:
                return status

    def _take(self, piece: bytes) -> None:
        end = max(piece.rfind(b"\n"), piece.rfind(b"\r")) + 1
        if end:
            self._unfinished += piece[:end]
            self.finish()
        self._unfinished += piece[end:]

    def finish(self) -> None:
        """Write what has arrived."""
        text = redact_text(self._unfinished.decode(errors="replace"), foreign=True)
        self._unfinished.clear()
        self._log_file.write(text)
        for line in filter(str.strip, text.splitlines()):
            self.last_line = line
            if _ERROR in line and not self.error:
                self.error = line.partition(_ERROR)[2]
