"""Counters, kept by the kernel, of the bytes that a network mount has fetched from its servers."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from dlio.meters.fuse_traffic import fuse_daemon, socket_inodes, tcp_bytes
from dlio.meters.mounts import Mount

_IPOIB = "32"  # the type of an interface whose packets its InfiniBand port counts too


class CounterSnapshot(NamedTuple):
    """One reading of a counter of network bytes."""

    received: int
    sent: int = 0  # where the replies to writes count as received
    requested: int = 0  # by all programs on this host, where the counter tells
    parts: frozenset[object] = frozenset()  # what was summed; two readings compare only if this is the same


class MountCounter(NamedTuple):
    name: str  # as `io.cached_from` gives it
    read: Callable[[], CounterSnapshot | None]
    reply_share: float = 0  # about how many bytes it counts as received for each byte that is written
    host_wide: bool = False  # it counts all of the host's traffic, and may miss the mount's


def nfs_counts(mount: Mount, root: Path) -> CounterSnapshot | None:
    """The `bytes:` line has what programs read and wrote, the same with O_DIRECT, and then what the server sent."""
    escaped = re.sub(r"[ \t\n\\]", lambda match: f"\\{ord(match[0]):03o}", mount.point)
    entries = re.split(r"^(?=device )", os.fsdecode((root / "proc/self/mountstats").read_bytes()), flags=re.MULTILINE)
    for entry in reversed(entries):  # a later mount hides an earlier one
        if f" mounted on {escaped} with fstype nfs" in entry and (line := re.search(r"\n\tbytes:\t(.*)", entry)):
            buffered, _, direct, _, from_server, *_ = map(int, line[1].split())
            return CounterSnapshot(from_server, requested=buffered + direct)
    return None


def lustre_counts(mount: Mount, root: Path) -> CounterSnapshot | None:
    """Sum the bulk reads from each object server and metadata server. Lustre 2.12 moved these files to debugfs."""
    name = mount.source.rpartition(":/")[2].partition("/")[0]
    for folder in (root / "proc/fs/lustre", root / "sys/kernel/debug/lustre"):
        if of_objects := list(folder.glob(f"osc/{name}-OST*/stats")):
            files = [*of_objects, *folder.glob(f"mdc/{name}-MDT*/stats")]
            text = "\n".join(file.read_text() for file in files)
            sums = re.findall(r"^read_bytes +\d+ samples \[bytes] \d+ \d+ (\d+)", text, re.MULTILINE)
            return CounterSnapshot(sum(map(int, sums)), parts=frozenset(files))
    return None


def cifs_counts(mount: Mount, root: Path) -> CounterSnapshot | None:
    r"""Each connection to a share has a block that begins as `1) \\server\share`."""
    share = "\\\\" + "\\".join(re.split(r"[/\\]+", mount.source)[1:3])
    text = os.fsdecode((root / "proc/fs/cifs/Stats").read_bytes())
    counts = [
        int(line[1])
        for block in re.split(r"^\d+\) ", text, flags=re.MULTILINE)
        if re.split(r"[\t\n]", block)[0].lower() == share.lower()
        and (line := re.search(r"^Bytes read: (\d+)", block, re.MULTILINE))
    ]
    return CounterSnapshot(sum(counts)) if counts else None


def connection_counts(daemon: int) -> CounterSnapshot | None:
    """Sum the TCP connections of a FUSE client, which is a process."""
    connections = tcp_bytes(socket_inodes(daemon))
    if not connections:
        return None
    received, sent = map(sum, zip(*connections.values(), strict=True))
    return CounterSnapshot(received, sent, parts=frozenset(connections))


def interface_counts(root: Path) -> CounterSnapshot | None:
    """Sum the interfaces that are devices, and not layers such as a bond, and the RDMA ports."""
    counters = {}
    for interface in (link.parent for link in root.glob("sys/class/net/*/device")):
        if (interface / "type").read_text().strip() != _IPOIB:
            counters[interface] = [int((interface / f"statistics/{way}_bytes").read_text()) for way in ("rx", "tx")]
    for port in root.glob("sys/class/infiniband/*/ports/*/counters"):
        words = [int((port / f"port_{way}_data").read_text()) for way in ("rcv", "xmit")]
        counters[port] = [4 * count for count in words]
    if not counters:
        return None
    received, sent = map(sum, zip(*counters.values(), strict=True))
    return CounterSnapshot(received, sent, parts=frozenset(counters))


def take_reading(mount_counter: MountCounter) -> CounterSnapshot | None:
    """Return None where this kernel lacks the counters, or this user may not read them."""
    with suppress(OSError, ValueError):
        return mount_counter.read()
    return None


def mount_counters_of(mount: Mount, root: Path = Path("/")) -> list[MountCounter]:
    """Return those that may know of a mount, the best first. /proc and /sys lie in `root`."""
    found = []
    if mount.kind in ("nfs", "nfs4"):
        found.append(MountCounter("nfs", partial(nfs_counts, mount, root)))
    elif mount.kind == "lustre":
        found.append(MountCounter("lustre", partial(lustre_counts, mount, root)))
    elif mount.kind in ("cifs", "smb3"):
        found.append(MountCounter("cifs", partial(cifs_counts, mount, root)))
    elif mount.is_fuse and (daemon := fuse_daemon(mount.point)):
        found.append(MountCounter("connections", partial(connection_counts, daemon), reply_share=0.0025))
    return [*found, MountCounter("interfaces", partial(interface_counts, root), reply_share=0.02, host_wide=True)]
