"""Read-only arrays of which each host holds one copy, however many ranks it has.

The copy is an anonymous file in memory. A host's first rank makes it, and the others open it through /proc. Unlike an
MPI window it is freed without a collective call, and unlike a file in /dev/shm it cannot outlive a killed job.
Ranks that are kept from seeing each other's processes, as in containers of their own, count as hosts of their own.
"""

import mmap
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dlio.cluster.single_process import Cluster

_ROUND_BYTES = 1 << 20  # All ranks together send so much to other hosts at a time.
_SMALLEST_PIECE_BYTES = 4 << 10


class _Copy(NamedTuple):
    """A host's file in memory, and the rank that made it."""

    file: BinaryIO
    leader: int


def _open_leaders_copy(process: int, descriptor: int, name: str) -> BinaryIO | None:
    link = f"/proc/{process}/fd/{descriptor}"
    with suppress(OSError):
        if name in os.readlink(link):  # In another container, that number may be an unrelated process's.
            return open(link, "r+b")
    return None


@contextmanager
def _empty_copy(cluster: Cluster) -> Iterator[_Copy]:
    name = f"dlio-index-{os.urandom(8).hex()}"
    leader = cluster.neighbours[0]
    with open(os.memfd_create(name), "r+b") as own:
        address = cluster.gather((os.getpid(), own.fileno(), name))[leader]
        theirs = _open_leaders_copy(*address)
        with theirs or own as file:
            yield _Copy(file, leader if theirs else cluster.rank)


def _write(copy: _Copy, offset: int, data: Any) -> None:
    copy.file.seek(offset)
    copy.file.write(data)
    copy.file.flush()


def _mapped(copy: _Copy, dtype: np.dtype[Any]) -> NDArray[Any]:
    if not os.fstat(copy.file.fileno()).st_size:
        return np.empty(0, dtype)
    return np.frombuffer(mmap.mmap(copy.file.fileno(), 0, prot=mmap.PROT_READ), dtype)


def joined(cluster: Cluster, part: NDArray[Any]) -> NDArray[Any]:
    """Return all ranks' parts end to end. Every rank calls this, with a flat array of the same type."""
    if cluster.size == 1:
        return part
    data = np.ascontiguousarray(part).view(np.uint8)
    with _empty_copy(cluster) as copy:
        lengths, leaders = zip(*cluster.gather((len(data), copy.leader)), strict=True)
        offsets = np.cumsum([0, *lengths]).tolist()
        _write(copy, offsets[cluster.rank], data)
        if len(set(leaders)) > 1:  # Each leader also needs the parts of the ranks on other hosts.
            senders = int(np.count_nonzero(lengths))
            step = max(_ROUND_BYTES // max(1, senders), _SMALLEST_PIECE_BYTES)
            for at in range(0, max(lengths), step):
                for rank, piece in enumerate(cluster.gather(data[at : at + step].tobytes())):
                    if piece and cluster.rank == copy.leader and leaders[rank] != copy.leader:
                        _write(copy, offsets[rank] + at, piece)
        cluster.sync()
        return _mapped(copy, part.dtype)


def from_first_rank(cluster: Cluster, values: NDArray[Any] | None) -> NDArray[Any]:
    """Return rank 0's flat array. Every rank calls this, and what the others give is not used."""
    dtype = cluster.first(lambda: np.asarray(values).dtype)
    return joined(cluster, np.empty(0, dtype) if cluster.rank else np.asarray(values))


def computed(cluster: Cluster, make: Callable[[], NDArray[Any]]) -> NDArray[Any]:
    """Return the flat array that `make` gives on one rank of this host. Every rank calls this."""
    if cluster.size == 1:
        return make()
    with _empty_copy(cluster) as copy:
        dtype = None
        if copy.leader == cluster.rank:
            made = np.ascontiguousarray(make())
            dtype = made.dtype
            _write(copy, 0, made.view(np.uint8))
            del made
        dtype = cluster.gather(dtype)[copy.leader]
        assert dtype is not None
        return _mapped(copy, dtype)
