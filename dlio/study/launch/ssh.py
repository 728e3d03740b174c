"""Runs commands on a host with the user's own ssh, so with their keys, their configuration and their host checks."""

import io
import json
import shlex
import subprocess
import tarfile
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import IO

from dlio.errors import DlioError, failed
from dlio.meters.logfile import LogFile
from dlio.meters.progress import log
from dlio.study.launch import supervisor
from dlio.study.launch.hosts import Host

# ssh joins its arguments into a line for the host's shell. So the line is always this one, and what to run follows on
# standard input as JSON. Unbuffered, so that the rest of the input is left for the command.
_LINE = (
    """python3 -c 'import json, sys; code, line, options = json.loads(sys.stdin.buffer.raw.readline()); """
    """names = dict(__name__="supervisor"); exec(code, names); names["main"](*line, **options)'"""
)
# Hosts run side by side, so none may prompt. ssh keeps an option's first value, so the user's own come before these.
_OPTIONS = ("-T", "-oBatchMode=yes", "-oConnectTimeout=30", "-oServerAliveInterval=15", "-oServerAliveCountMax=8")
_SSH_FAILED = 255


def _login(host: Host) -> list[str]:
    return [*(["-l", host.user] if host.user else []), *(["-p", str(host.port)] if host.port else [])]


def ssh_line(client: Sequence[str], host: Host) -> list[str]:
    return [*client, *_OPTIONS, *_login(host), "--", host.address, _LINE]


class SshConnection:
    """Runs commands on one host. What they print on standard error is appended to the file `log_path`."""

    def __init__(self, host: Host, client: Sequence[str], log_path: Path) -> None:
        self.host = host
        self._client = client
        self.log_path = log_path
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        self.ended = False

    def end(self) -> None:
        """From another thread: end the command that is running on the host, and start no more."""
        with self._lock:
            self.ended = True
            if self._process and self._process.stdin and self._process.returncode is None:
                timer = threading.Timer(supervisor.GRACE_SECONDS + 5, self._process.kill)
                timer.daemon = True
                timer.start()
                with suppress(BrokenPipeError):
                    self._process.stdin.close()

    @contextmanager
    def call(
        self,
        folder: str,
        *line: str,
        write_input: Callable[[IO[bytes]], object] | None = None,
        good_statuses: Sequence[int] = (0,),
    ) -> Iterator[IO[bytes]]:
        """Run a command to its end, and yield its standard output. `write_input` writes its standard input."""
        request = [Path(supervisor.__file__).read_text(), line, {"folder": folder, "reads": bool(write_input)}]
        with tempfile.TemporaryFile() as answer, self._start(answer) as process:
            assert process.stdin
            assert process.stderr
            # If ssh has gone, or `end` has closed the pipe, the exit status says so.
            with suppress(BrokenPipeError, ValueError):
                process.stdin.write(f"{json.dumps(request)}\n".encode())
                process.stdin.flush()
                if write_input:
                    write_input(process.stdin)
                    process.stdin.close()
            last = self._relay(process.stderr)
            status = process.wait()
            with suppress(BrokenPipeError):
                process.stdin.close()
            answer.seek(0)
            began = any(row.endswith(supervisor.BEGINNING) for row in answer)
            if status == _SSH_FAILED:
                login_line = shlex.join([*self._client, *_login(self.host), self.host.address])
                raise DlioError(f"{last or 'ssh failed'}. Check that `{login_line}` logs in with no question.")
            if status not in good_statuses or not began:
                with closing(LogFile(self.log_path)) as log_file:
                    log_file.write(answer.read(1 << 20).decode(errors="replace"))
                raise DlioError(f"{last or f'{line[0]} ended with status {status}'}. See {self.log_path}.")
            yield answer

    def _start(self, answer: IO[bytes]) -> "subprocess.Popen[bytes]":
        with self._lock:
            if self.ended:
                raise DlioError("interrupted.")
            try:  # in a session of its own: Ctrl-C would kill ssh before the host had stopped
                self._process = subprocess.Popen(
                    ssh_line(self._client, self.host),
                    stdin=subprocess.PIPE,
                    stdout=answer,
                    stderr=subprocess.PIPE,
                    start_new_session=True,
                )
            except OSError as error:
                raise failed("start", self._client[0], error) from None
            return self._process

    def _relay(self, errors: IO[bytes]) -> str:
        """Show the lines as they come, and return the last."""
        last = ""
        with closing(LogFile(self.log_path)) as log_file:
            for row in errors:
                log_file.write(row.decode(errors="replace"))
                if text := row.decode(errors="replace").strip():
                    log.info("%s: %s", self.host.name, last := text)
        if log_file.failure:
            log.warning("%s", log_file.failure)
        return last.removeprefix("dlio: error: ").rstrip(".?")

    def send(self, folder: str, files: Mapping[str, bytes | Path]) -> None:
        def write_input(pipe: IO[bytes]) -> None:
            with tarfile.open(fileobj=pipe, mode="w|", dereference=True) as archive:
                for name, content in files.items():
                    if isinstance(content, Path):
                        archive.add(content, name)
                    else:
                        entry = tarfile.TarInfo(name)
                        entry.size = len(content)
                        entry.mode = 0o600  # a configuration may hold a secret
                        archive.addfile(entry, io.BytesIO(content))

        with self.call(folder, "tar", "-xmof", "-", write_input=write_input):
            pass

    def files(self, folder: str, names: Sequence[str]) -> Iterator[tuple[PurePosixPath, IO[bytes]]]:
        """Yield the plain files below `names`. No name leads out of `folder`, whatever the host sends."""
        with (
            self.call(folder, "tar", "-cf", "-", "--", *names) as answer,
            tarfile.open(fileobj=answer, mode="r|") as archive,
        ):
            for entry in archive:
                name = PurePosixPath(entry.name)
                if entry.isfile() and not name.is_absolute() and ".." not in name.parts:
                    content = archive.extractfile(entry)
                    assert content
                    yield name, content
