"""What each host fetched from a network mount's servers during an epoch or a restore, and whether it was the run's."""

import os
import re
import socket
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from dlio.cluster import Cluster
from dlio.meters.mounts import Mount
from dlio.units import format_bytes

if TYPE_CHECKING:
    from dlio.meters.mount_counters import CounterSnapshot, MountCounter

_MOST_FOREIGN_SHARE = 0.02  # A count is withheld if more than this share of it is not the run's.
_PLAUSIBLE_SHARES = (0.9, 1.15)  # of the bytes read, for a count of all of a host's traffic


@dataclass(eq=False, repr=False)
class NetworkCount:
    """One host's count, which its first rank holds. It is empty on the other ranks, and on a local file system."""

    source: str | None = None
    received_bytes: int = 0
    reply_bytes: float = 0  # about how many of those answered writes
    requested_bytes: int = 0  # by all programs on the host, where the counter knows
    host_wide: bool = False
    doubt: str | None = None  # why there is no count


class NetworkReads(NamedTuple):
    """What a run's reads fetched over the network, or why that is unknown."""

    bytes: int | None = None
    source: str | None = None
    doubt: str | None = None

    def cached_percent(self, bytes_read: int) -> float | None:
        return None if self.bytes is None else max(0.0, 100 * (1 - self.bytes / bytes_read))


class _OtherRunDetector:
    """Lets the runs that read one mount on one host notice each other, through abstract Unix sockets.

    Each listens under a name that has the mount's device number, and sends a byte to those that were there before it.
    """

    def __init__(self, mount: Mount) -> None:
        prefix = f"dlio-reading-{os.stat(mount.point).st_dev}-"
        name = prefix + os.urandom(8).hex()
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self._socket.bind(f"\0{name}")
        others = set(re.findall(rf"@({prefix}\w+)", Path("/proc/net/unix").read_text(errors="replace"))) - {name}
        self._saw_one = bool(others)
        for other in others:
            with suppress(OSError):  # That run has ended, or its socket is full of such bytes already.
                self._socket.sendto(b"!", f"\0{other}")

    def saw_another(self) -> bool:
        with suppress(BlockingIOError):
            return self._saw_one or bool(self._socket.recv(1))
        return False

    def close(self) -> None:
        self._socket.close()


def _compare(
    count: NetworkCount,
    counter: "MountCounter",
    before: "CounterSnapshot | None",
    after: "CounterSnapshot | None",
) -> bool:
    """Fill in `count`, unless the counters were reset or a connection was replaced between the readings."""
    if not before or not after or before.parts != after.parts or after.received < before.received:
        return False
    count.source = counter.name
    count.received_bytes = after.received - before.received
    count.reply_bytes = (after.sent - before.sent) * counter.reply_share
    count.requested_bytes = after.requested - before.requested
    count.host_wide = counter.host_wide
    return True


@contextmanager
def _counting_here(mount: Mount, count: NetworkCount, *, ranks_talk: bool) -> Iterator[None]:
    from dlio.meters.mount_counters import mount_counters_of, take_reading

    counters = [counter for counter in mount_counters_of(mount) if not (counter.host_wide and ranks_talk)]
    try:
        detector = _OtherRunDetector(mount)
    except OSError as error:
        count.doubt = f"other runs on {mount.point} cannot be looked for ({error.strerror})"
        yield
        return
    with closing(detector):
        readings = [(counter, take_reading(counter)) for counter in counters]
        count.doubt = "the run ended early"
        yield
        if detector.saw_another():
            count.doubt = f"another run was reading {mount.point} on the same host, and shared its cache and its link"
        elif any(_compare(count, counter, before, take_reading(counter)) for counter, before in readings):
            count.doubt = None
        else:
            count.doubt = f"no counter that this user can read shows the traffic of {mount.point} ({mount.kind}) alone"


@contextmanager
def counting_network(mount: Mount | None, cluster: Cluster, *, ranks_talk: bool = False) -> Iterator[NetworkCount]:
    """Count from before any rank enters until all have left. Every rank calls this, with its network mount or None."""
    count = NetworkCount()
    if not cluster.sync(bool(mount)):
        yield count
    elif mount and cluster.is_host_leader:
        with _counting_here(mount, count, ranks_talk=ranks_talk):
            cluster.sync()
            yield count
            cluster.sync()
    else:
        count.doubt = None if mount else "the folder is not on a network mount on every host"
        cluster.sync()
        yield count
        cluster.sync()


def _doubt(counts: Sequence[NetworkCount], bytes_read: int, *, exact: bool) -> str | None:
    received = sum(count.received_bytes for count in counts)
    requested = sum(count.requested_bytes for count in counts)
    least, most = (share * bytes_read for share in _PLAUSIBLE_SHARES)
    if exact and requested > (1 + _MOST_FOREIGN_SHARE) * bytes_read:
        return f"other programs read {format_bytes(requested - bytes_read)} from the same mount"
    if sum(count.reply_bytes for count in counts) > _MOST_FOREIGN_SHARE * bytes_read:
        return "the replies to writes, such as checkpoints, cannot be told from what was read"
    if any(count.host_wide for count in counts) and not least <= received <= most:
        cause = "a cache served it, or it came by another way" if received < least else "other traffic is in that"
        return f"the interfaces received {format_bytes(received)} for {format_bytes(bytes_read)} read, so {cause}"
    return None


def fetched(counts: Sequence[NetworkCount], bytes_read: int, *, exact: bool = True) -> NetworkReads:
    """Sum the counts of all ranks over some epochs. `bytes_read` is not `exact` where it is only an estimate."""
    sources = sorted({count.source for count in counts if count.source})
    doubt = next((count.doubt for count in counts if count.doubt), None)
    if not bytes_read or not (sources or doubt):
        return NetworkReads()
    if doubt := doubt or _doubt(counts, bytes_read, exact=exact):
        return NetworkReads(doubt=doubt)
    return NetworkReads(sum(count.received_bytes for count in counts), " and ".join(sources))
