"""The queue. A job is a folder below `.dlio-jobs/` and a process of its own, so it needs no server."""

import fcntl
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

import psutil

from dlio.atomic import json_text, write_atomically
from dlio.documents import Json, Model, means
from dlio.errors import DlioError, UsageError
from dlio.redaction import redact
from dlio.study.launch import supervisor
from dlio.web import job_process
from dlio.web.folder import inside
from dlio.workload.keys.run import OutputKeys

JobKind = Literal["run", "capacity", "mix", "sweep"]
Phase = Literal["waiting", "running", "stopping", "done", "failed", "stopped", "cancelled", "lost"]

LOG = "log.txt"
_FOLDER = ".dlio-jobs"  # Hidden, since the served folder may be a dataset's, whose runs would find the logs.
_NAME = re.compile(r"(\d{4,})-[\w.-]*")


class Job(Model):
    """`job.json`: what was asked for."""

    version: int = means("Of this format.", default=1)
    id: str = means("The name of its folder.", default="")
    kind: JobKind = means("Its command.")
    title: str = means("The file or the workloads that it runs.")
    command: str = means("What is run, in the served folder, without secrets.", default="")
    output: str = means("The folder of its results.")
    live: str | None = means("Its `output.live`. A sweep's runs each have their own.", default=None)
    queued: float = means("When it was added, in seconds since 1970.", default=0)


class JobState(Model):
    """What the job's process notes as it goes."""

    pid: int | None = means("Of that process.", default=None)
    host: str | None = means("On which it runs.", default=None)
    started: float | None = means("When its turn came.", default=None)
    ended: float | None = means("When its command had ended.", default=None)
    status: int | None = means("The command's exit status.", default=None)
    stopped: bool = means("Whether the user asked it to stop.", default=False)


def _is_held(lock: Path) -> bool:
    try:
        with lock.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


def _phase(state: JobState, *, is_alive: bool) -> Phase:
    if state.ended is None and is_alive:
        return "stopping" if state.stopped else "running" if state.started else "waiting"
    if state.ended is None:
        return "lost"
    if state.status == 0:
        return "done"
    if state.stopped:
        return "stopped" if state.started else "cancelled"
    return "failed"


def summary(job: Job, state: JobState, phase: Phase) -> Json:
    seconds = (state.ended or time.time()) - state.started if state.started and phase != "lost" else None
    return job.to_json() | {"phase": phase, "seconds": seconds}


class Jobs:
    """The jobs of one served folder."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def folder(self, job_id: str) -> Path:
        if not _NAME.fullmatch(job_id):
            raise UsageError(f"there is no job {job_id}.")
        return inside(self._root, f"{_FOLDER}/{job_id}")

    def _ids(self) -> list[str]:
        """Return the ids, the newest first."""
        top = inside(self._root, _FOLDER)
        matches = filter(None, map(_NAME.fullmatch, os.listdir(top) if top.is_dir() else ()))
        return [match[0] for match in sorted(matches, key=lambda match: -int(match[1]))]

    def held_locks(self) -> list[str]:
        """Return the lock of each job that runs or waits."""
        locks = (self._root / _FOLDER / name / job_process.LOCK for name in reversed(self._ids()))
        return [str(lock) for lock in locks if lock.is_file() and _is_held(lock)]

    @contextmanager
    def adding(self, title: str) -> Iterator[Path]:
        """Yield the folder of a new job, which is removed if the block fails. Servers take turns at this."""
        top = inside(self._root, _FOLDER)
        top.mkdir(exist_ok=True)
        with inside(self._root, top / job_process.LOCK).open("ab") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX)
            except OSError as error:
                raise DlioError(f"the queue needs file locks, and {top} has none: {error.strerror}.") from None
            number = 1 + max((int(name.partition("-")[0]) for name in self._ids()), default=0)
            while any((self._root / OutputKeys().folder).glob(f"{number:04}-*")):  # Results may outlive their job.
                number += 1
            folder = top / f"{number:04}-{re.sub(r'[^A-Za-z0-9_.-]+', '-', title)[:60]}"
            folder.mkdir()
            try:
                yield folder
            except BaseException:
                shutil.rmtree(folder)
                raise

    def start(self, folder: Path, job: Job, line: Sequence[str], environment: Mapping[str, str]) -> Job:
        """Start the process of the job whose folder is being added."""
        job.id = folder.name
        job.command = shlex.join(redact(list(line)))
        job.queued = time.time()
        supervised = [sys.executable, "-I", "-S", supervisor.__file__, *line]
        order = {"earlier": self.held_locks(), "line": supervised, "grace_seconds": supervisor.GRACE_SECONDS}
        with (folder / job_process.LOCK).open("xb") as lock, (folder / LOG).open("xb") as log:
            fcntl.flock(lock, fcntl.LOCK_EX)
            write_atomically(folder / "job.json", json_text(job.to_json()))
            subprocess.run(
                [sys.executable, "-I", "-S", job_process.__file__, str(folder), str(lock.fileno())],
                input=json.dumps(order).encode(),
                stdout=log,
                stderr=log,
                cwd=self._root,
                env=environment,
                pass_fds=[lock.fileno()],
                start_new_session=True,
                check=True,
            )
        return job

    def read(self, job_id: str) -> tuple[Job, JobState, Phase]:
        folder = self.folder(job_id)
        try:
            job = Job.from_json(json.loads(inside(self._root, folder / "job.json").read_bytes()))
        except (FileNotFoundError, NotADirectoryError, ValueError):
            raise UsageError(f"there is no job {job_id}.") from None
        job.id = job_id
        is_alive = _is_held(folder / job_process.LOCK)  # asked first, since the state is whole before the lock is free
        state = JobState()
        with suppress(FileNotFoundError, ValueError):
            state = JobState.from_json(json.loads((folder / job_process.STATE).read_bytes()))
        return job, state, _phase(state, is_alive=is_alive)

    def summaries(self) -> list[Json]:
        described = []
        for job_id in self._ids():
            with suppress(UsageError, OSError):  # The folder is someone else's.
                described.append(summary(*self.read(job_id)))
        return described

    def stop(self, job_id: str) -> None:
        """Take a job out of the queue, or interrupt it, after which it writes what it has measured."""
        _, state, phase = self.read(job_id)
        if phase not in ("waiting", "running"):
            return
        if not state.pid:
            raise UsageError("the job is only just starting. Try again.")
        if state.host != os.uname().nodename:
            raise UsageError(f"this job runs on {state.host}. Stop it from a server there.")
        with suppress(psutil.Error):
            process = psutil.Process(state.pid)
            if str(self.folder(job_id)) in process.cmdline():  # Otherwise its id has passed to another process.
                process.terminate()
