"""Runs a command as if dlio were not there: with this process's streams and descriptors, and getting its signals."""

import ctypes
import errno
import os
import re
import resource
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from dlio.errors import DlioError, failed

_SHELL = "/bin/sh"
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_SENDER_SECONDS = 0.05  # for a sender that signals a job's processes one by one, as Slurm does
_HELPERS_SECONDS = 2  # for processes that end only once the command has, such as Python's resource tracker

# The signals of job control stop and continue this process along with the command, and faults are its own.
_OWN_SIGNALS = {"KILL", "STOP", "TSTP", "TTIN", "TTOU", "CONT", "SEGV", "BUS", "FPE", "ILL", "PIPE", "XFSZ"}
_AWAITED = signal.valid_signals() - {signal.Signals[f"SIG{name}"] for name in _OWN_SIGNALS}


class Exit(NamedTuple):
    status: int  # minus the signal, if one ended the command
    left_processes: bool


class CannotStartError(OSError):
    """The command itself could not be started."""


class _Witness:
    """A process beside the command that only collects signals.

    Ctrl-C, `timeout` and launchers signal a whole group of processes. Passing such a signal on would deliver it twice,
    and many jobs take a second one as an order to stop without saving. If the witness has it, so has the command.
    """

    def __init__(self) -> None:
        self._program = shutil.which("cat", path=os.pathsep.join([os.defpath, *os.get_exec_path()])) or "cat"
        try:
            self._process = self._start()
        except OSError as error:
            raise DlioError(f"dlio needs `cat` beside the job, but {failed('run', self._program, error)}") from None

    def _start(self) -> subprocess.Popen[bytes]:
        # It inherits the blocked signals, which therefore stay pending. It ends when its input closes.
        quiet = subprocess.DEVNULL
        return subprocess.Popen([self._program], stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, env={})

    def clear(self) -> None:
        fresh = self._start()
        self.close()
        self._process = fresh

    def has_received(self, number: int) -> bool:
        time.sleep(_SENDER_SECONDS)
        with suppress(OSError):
            pending = re.search(r"ShdPnd:\s*(\w+)", Path(f"/proc/{self._process.pid}/status").read_text())
            return bool(pending and int(pending[1], 16) >> (number - 1) & 1)
        return False

    def close(self) -> None:
        self._process.communicate()


def _reap(command: int) -> tuple[int | None, bool]:
    """Collect the children that have ended. Return the command's status if it is one, and whether any still run."""
    status = None
    try:
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            if child[0] == command:
                status = os.waitstatus_to_exitcode(child[1])
    except ChildProcessError:
        return status, False
    return status, True


def _wait_passing_signals(command: int, witness: _Witness) -> int:
    while (status := _reap(command)[0]) is None:
        number = signal.sigwait(_AWAITED)
        if number == signal.SIGCHLD:
            continue
        is_for_all = witness.has_received(number)
        with suppress(OSError):  # The command may have become another user's.
            if not is_for_all or os.getpgid(command) != os.getpgrp():
                os.kill(command, number)
        if is_for_all:
            signal.sigtimedwait([number], 0)  # `timeout` sends its signal to this process and then to the group.
            with suppress(OSError, MemoryError):
                witness.clear()
    return status


def _start(
    words: Sequence[str], environment: Mapping[str, str], prepare: Callable[[], None]
) -> subprocess.Popen[bytes]:
    try:
        return subprocess.Popen(words, env=environment, close_fds=False, preexec_fn=prepare)
    except OSError as error:
        if error.errno != errno.ENOEXEC or words[0] == _SHELL:
            raise CannotStartError(error.errno, error.strerror) from None
    # A script without a `#!` line is the shell's, as it is for `env` and `timeout`.
    return _start([_SHELL, "-c", 'exec "$@"', "sh", *words], environment, prepare)


def supervise(words: Sequence[str], environment: Mapping[str, str], meanwhile: Callable[[], object]) -> Exit:
    """Run a command to its end, and call `meanwhile` once it has started.

    The command dies with this process. So once it runs, no failure here ends the wait for it, even one of `meanwhile`.
    Signals stay blocked afterwards, so that none interrupts the packing. The caller must have no other thread.
    """
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # The kernel then adds the counts of orphans to this process's.
    blocked_before = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
    on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If that is ignored, no exit status is kept.

    def prepare_command() -> None:
        prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)  # the one signal that cannot be passed on
        signal.signal(signal.SIGCHLD, on_child)
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked_before)

    with closing(_Witness()) as witness:
        command = _start(words, environment, prepare_command)
        with suppress(Exception):
            meanwhile()
        command.returncode = _wait_passing_signals(command.pid, witness)
    deadline = time.monotonic() + _HELPERS_SECONDS
    while (are_running := _reap(command.pid)[1]) and time.monotonic() < deadline:
        signal.sigtimedwait([signal.SIGCHLD], max(0, deadline - time.monotonic()))
    return Exit(command.returncode, are_running)


def end_like(status: int) -> int:
    """Return a command's exit status, or end this process by the signal that ended it."""
    if status >= 0:
        return status
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # The command has left its own core, if any.
    if -status != signal.SIGKILL:
        signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
    signal.raise_signal(-status)
    return 128 - status
