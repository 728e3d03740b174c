"""The folder FILE.parts, which holds a recording until it is packed into FILE.

Under `mpiexec dlio record`, each rank has a recorder of its own. They meet only in this folder, because MPI is the
job's to start. Each leaves a claim as it begins and an ending as it ends, and the last to end packs the trace. Until
then FILE only says that it is unfinished, and reading it reads the folder. So killing a recorder loses nothing.
"""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

from dlio.atomic import create, write_atomically
from dlio.errors import UsageError, failed

UNFINISHED = b"dlio trace 1 unfinished\n"


class Claim(NamedTuple):
    """What a recorder knows as it starts its command."""

    rank: int
    ranks: int
    host: str
    cores: int
    unix_ns: int
    program: str  # the names of the command and its script, without arguments
    executable: str
    is_anonymous: bool


class Ending(NamedTuple):
    """What a recorder knows once its command has ended."""

    rank: int
    unix_ns: int
    status: int  # minus the signal, if one ended it
    left_processes: bool  # some were still running
    kernel_bytes_read: int | None  # by all calls that read, whether files or pipes
    device_bytes_read: int | None


_Document = TypeVar("_Document", Claim, Ending)


class Parts:
    """The parts of the recording that goes to `output`."""

    def __init__(self, output: Path) -> None:
        self.output = Path(os.path.realpath(output))
        self.folder = Path(f"{self.output}.parts")
        self._name = output

    def claim(self, claim: Claim) -> None:
        """Begin a rank's recording, unless that would replace a file or mix two recordings."""
        # A rank that finds FILE without the folder knows that it is not this job's, since the folder is made first.
        if os.path.lexists(self.output) and (claim.ranks == 1 or not self.folder.is_dir()):
            raise UsageError(f"{self._name} exists. Name another file, or remove it.")
        try:
            with suppress(*([FileExistsError] if claim.ranks > 1 else [])):
                self.folder.mkdir(0o700)
            create(self.folder / f"rank-{claim.rank}.claim", json.dumps(claim._asdict()).encode())
            with suppress(FileExistsError):
                create(self.output, UNFINISHED)
        except FileExistsError:
            raise UsageError(f"{self.folder} is of another recording. Name another file, or remove it.") from None
        except OSError as error:
            self.withdraw(claim.rank)
            raise UsageError(str(failed("write", self._name, error))) from None

    def withdraw(self, rank: int) -> None:
        """Take back the claim of a rank whose command did not start. The last to do so leaves nothing behind."""
        with suppress(OSError):
            (self.folder / f"rank-{rank}.claim").unlink(missing_ok=True)
            self.folder.rmdir()
            if self.is_unfinished() or not self.output.stat().st_size:
                self.output.unlink()

    def end(self, ending: Ending, ranks: int) -> bool:
        """End a rank's recording. Return true on the one rank that is to pack the trace."""
        write_atomically(self.folder / f"rank-{ending.rank}.ending", json.dumps(ending._asdict()))
        with suppress(FileExistsError, FileNotFoundError):
            if len(list(self.folder.glob("rank-*.ending"))) >= ranks:
                create(self.folder / "packing", b"")
                return len(list(self.folder.glob("rank-*.ending"))) >= ranks  # unless another has packed and removed
        return False

    def _documents(self, pattern: str, kind: type[_Document]) -> list[_Document]:
        documents = []
        for path in self.folder.glob(pattern):
            with suppress(ValueError, TypeError):  # Its recorder was killed as it wrote.
                documents.append(kind(**json.loads(path.read_bytes())))
        return sorted(documents)

    def claims(self) -> list[Claim]:
        return self._documents("rank-*.claim", Claim)

    def endings(self) -> list[Ending]:
        return self._documents("rank-*.ending", Ending)

    def logs(self) -> list[Path]:
        return sorted(self.folder.glob("*-*-*-*.log"))

    def is_unfinished(self) -> bool:
        """Return whether FILE is still the one that `claim` made."""
        with suppress(OSError), self.output.open("rb") as file:
            return file.read(len(UNFINISHED) + 1) == UNFINISHED
        return False

    def remove(self) -> None:
        """Remove the folder, but nothing in it that a recording did not write."""
        for path in (*self.logs(), *self.folder.glob("rank-*.claim"), *self.folder.glob("rank-*.ending")):
            path.unlink(missing_ok=True)
        with suppress(OSError):
            (self.folder / "packing").unlink(missing_ok=True)
            self.folder.rmdir()
