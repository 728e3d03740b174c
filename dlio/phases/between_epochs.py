"""Runs the command of `train.between_epochs`."""

import os
import signal
import subprocess
import tempfile
from contextlib import suppress
from typing import IO

from dlio.cluster import Cluster
from dlio.cluster.slurm import PMI_PREFIXES
from dlio.errors import DlioError, failed
from dlio.meters.progress import log
from dlio.threads import STUCK_SECONDS, TICK_SECONDS

# With these, an MPI program in the command would take itself for this rank.
_OF_THE_RANK = (*PMI_PREFIXES, "OMPI_COMM_WORLD_", "MV2_COMM_WORLD_", "MPI_LOCAL")
_SHOWN_BYTES = 400


def _last_words(output: IO[bytes]) -> str:
    output.seek(max(0, output.seek(0, os.SEEK_END) - _SHOWN_BYTES))
    words = " ".join(output.read().decode(errors="replace").split())
    return "".join(letter if letter.isprintable() else "?" for letter in words)


def _end(process: subprocess.Popen[bytes]) -> None:
    """End a command that is still running, with all that it has started."""
    with suppress(ProcessLookupError, PermissionError, subprocess.TimeoutExpired):
        os.killpg(process.pid, signal.SIGTERM)
        with suppress(subprocess.TimeoutExpired):
            process.wait(STUCK_SECONDS)
        os.killpg(process.pid, signal.SIGKILL)
        process.wait(STUCK_SECONDS)


def _wait(process: subprocess.Popen[bytes], cluster: Cluster) -> int:
    try:
        with cluster.watchdog.doing("running train.between_epochs"):
            while True:
                cluster.check()
                with suppress(subprocess.TimeoutExpired):
                    return process.wait(TICK_SECONDS)
    except BaseException:
        _end(process)
        raise


def run_command(command: str, rounds_done: int, cluster: Cluster) -> None:
    """Run it in a shell, and raise unless it succeeds. Its output is kept from standard output, which may hold JSON."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_OF_THE_RANK)}
    environment["DLIO_EPOCH"] = str(rounds_done)
    try:
        # A pipe would stay open for as long as anything lives that the command has left in the background.
        with tempfile.TemporaryFile() as output:
            process = subprocess.Popen(
                command,
                shell=True,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
            status = _wait(process, cluster)
            words = _last_words(output)
    except OSError as error:
        raise failed("run", "train.between_epochs", error) from None
    if status:
        ending = f"ended with status {status}" if status > 0 else f"was ended by signal {-status}"
        said = f" It said: {words}" if words else ""
        raise DlioError(f"train.between_epochs {ending} after epoch {rounds_done:,}. Correct the command.{said}")
    log.debug("train.between_epochs has run. %s", words)
