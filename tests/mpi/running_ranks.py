"""MPI jobs that run one command after another, since starting the ranks takes longer than most tests' work.

Run as a module, this file is one rank of such a job.
"""

import os
import subprocess
import sys
from contextlib import ExitStack, chdir
from multiprocessing.connection import Client, Listener, wait
from pathlib import Path

from tests.support import launcher, this_process

_ROOT = Path(__file__).parents[2]
_TIMEOUT_SECONDS = 200


class _Job:
    """One mpiexec, with a connection to each of its ranks. What they print outside Python goes to `log_path`."""

    def __init__(self, ranks, log_path):
        with Listener(family="AF_UNIX", backlog=ranks) as listener, log_path.open("w") as log:
            line = [*launcher(ranks), sys.executable, "-m", "tests.mpi.running_ranks", listener.address]
            self._process = subprocess.Popen(line, cwd=_ROOT, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
            self._connections = [listener.accept() for _ in range(ranks)]
        self._log_path = log_path
        self._log_offset = 0

    def _new_output(self):
        output = self._log_path.read_text()[self._log_offset :]
        self._log_offset += len(output)
        return output

    def run(self, path, words):
        """Return the outcome as mpiexec would: the output of all ranks together, and one exit status."""
        for connection in self._connections:
            connection.send((path, words, os.getcwd(), os.environ["XDG_CACHE_HOME"]))
        outcomes = []
        for connection in self._connections:
            assert wait([connection], _TIMEOUT_SECONDS), f"a rank does not answer: {self._new_output()}"
            try:
                outcomes.append(connection.recv())
            except EOFError:
                raise AssertionError(f"a rank has ended: {self._new_output()}") from None
        stdout = "".join(outcome.stdout for outcome in outcomes)
        stderr = "".join(outcome.stderr for outcome in outcomes) + self._new_output()
        statuses = {outcome.returncode for outcome in outcomes}
        assert len(statuses) == 1, f"the ranks ended with {statuses}: {stderr}"
        return subprocess.CompletedProcess(words, statuses.pop(), stdout, stderr)

    def close(self):
        """Let the ranks end, and check that nothing which they ran keeps them from ending well."""
        for connection in self._connections:
            connection.close()
        try:
            assert self._process.wait(30) == 0, self._new_output()
        finally:
            self.abort()

    def abort(self):
        self._process.kill()  # The launcher's helper then ends the ranks.
        self._process.wait()


class RunningRanks:
    """A `via` for `command` and `program` of tests/support.py. It keeps a job for each number of ranks."""

    def __init__(self, log_folder):
        self._log_folder = log_folder
        self._jobs = {}

    def __call__(self, path, words, ranks):
        job = self._jobs.pop(ranks, None) or _Job(ranks, self._log_folder / f"{ranks}-ranks.log")
        try:
            done = job.run(path, words)
        except BaseException:
            job.abort()  # Its ranks may be out of step, so the next test gets new ones.
            raise
        self._jobs[ranks] = job
        return done

    def close(self):
        with ExitStack() as stack:
            for job in self._jobs.values():
                stack.callback(job.close)


def _serve(address):
    with Client(address) as connection:
        while True:
            try:
                path, words, folder, cache_folder = connection.recv()
            except EOFError:
                return
            os.environ["XDG_CACHE_HOME"] = cache_folder
            with chdir(folder):
                done = this_process(path, words)
            connection.send(done)


if __name__ == "__main__":
    _serve(sys.argv[1])
