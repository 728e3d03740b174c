"""The ranks' traces as one file. They travel over MPI, since the hosts need not share `profiling.logdir`."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path

from isal import isal_zlib

from dlio.cluster import Cluster
from dlio.errors import failed
from dlio.meters.trace import ENDING, OPENING

_PIECE_BYTES = 4 << 20
_GZIP = 16 + isal_zlib.MAX_WBITS


def _events(path: Path) -> Iterator[bytes | OSError]:
    """Yield what lies between a trace's brackets, or why that cannot be had."""
    try:
        with path.open("rb") as file:
            left = path.stat().st_size - len(file.read(len(OPENING))) - len(ENDING)
            while left > 0 and (piece := file.read(min(left, _PIECE_BYTES))):
                left -= len(piece)
                yield piece
    except OSError as error:
        yield error


def join(own: Path, whole: Path, cluster: Cluster) -> str | None:
    """Every rank calls this with its `own` trace, and rank 0 writes `whole`. Return a warning if it could not."""
    communicator = cluster.private_communicator()

    def everything() -> Iterator[bytes | OSError]:
        yield from _events(own)
        for rank in range(1, cluster.size):
            communicator.send(None, rank)  # one at a time, or all their pieces would pile up in rank 0's memory
            comma = [b",\n"]  # a rank whose disk was full may have no event
            while piece := communicator.recv(source=rank):
                yield from (*comma, piece)
                comma = []

    try:
        if not cluster.rank:
            return _write(whole, everything())
        communicator.recv(source=0)
        for piece in _events(own):
            communicator.ssend(piece, 0)
        communicator.ssend(None, 0)
        return None
    finally:
        communicator.Free()


def _write(whole: Path, pieces: Iterator[bytes | OSError]) -> str | None:
    packer = isal_zlib.compressobj(1, wbits=_GZIP)
    try:
        with whole.open("xb") as out:
            for piece in chain([OPENING], pieces, [ENDING]):
                if isinstance(piece, OSError):
                    raise piece
                out.write(packer.compress(piece))
            out.write(packer.flush())
    except OSError as error:
        for _ in pieces:  # the other ranks wait until theirs are taken
            pass
        with suppress(OSError):
            whole.unlink()
        return f"Each rank's trace stands alone: {failed('join them in', whole, error)}"
    return None
