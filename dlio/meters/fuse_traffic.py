"""The process that serves a FUSE mount, and the bytes that its TCP connections have carried."""

import os
import re
import socket
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

# From <linux/netlink.h>, <linux/inet_diag.h> and <linux/tcp.h>; see sock_diag(7).
_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_DUMP_REQUEST = 0x301
_ESTABLISHED = 1
_INET_DIAG_INFO = 2
_HEADER = struct.Struct("=IHHII")  # nlmsghdr: length, type, flags, sequence number, port
_REQUEST = struct.Struct("=BBBxI48x")  # inet_diag_req_v2: family, protocol, extensions, states
_SOCKET = struct.Struct("=68xI")  # inet_diag_msg: the inode
_ATTRIBUTE = struct.Struct("=HH")  # length, type
_TCP_INFO = struct.Struct("=120xQQ")  # bytes acknowledged, bytes received


def _descriptors(process: int) -> dict[str, str]:
    """Return what each of a process's descriptors names. Only root may ask that of another user's process."""
    targets = {}
    with suppress(OSError):
        for number in os.listdir(f"/proc/{process}/fd"):
            with suppress(FileNotFoundError):
                targets[number] = os.readlink(f"/proc/{process}/fd/{number}")
    return targets


def _serves(process: int, descriptor: str, mount_point: str) -> bool:
    """Recent kernels name a descriptor's mount by its device number. On others the command line has to name it."""
    details = Path(f"/proc/{process}/fdinfo/{descriptor}").read_text()
    if connection := re.search(r"^fuse_connection:\s*(\d+)", details, re.MULTILINE):
        return int(connection[1]) == os.minor(os.stat(mount_point).st_dev)
    words = os.fsdecode(Path(f"/proc/{process}/cmdline").read_bytes()).split("\0")
    return mount_point in (word.rstrip("/") for word in words)


def fuse_daemon(mount_point: str) -> int | None:
    """Return the process that serves a mount, if it can be found, and has no RDMA that would pass by its sockets."""
    for process in psutil.pids():
        targets = _descriptors(process)
        with suppress(OSError):
            if any(target == "/dev/fuse" and _serves(process, fd, mount_point) for fd, target in targets.items()):
                return None if any(target.startswith("/dev/infiniband/") for target in targets.values()) else process
    return None


def socket_inodes(process: int) -> set[int]:
    return {int(target[8:-1]) for target in _descriptors(process).values() if target.startswith("socket:[")}


def _established(family: int) -> Iterator[bytes]:
    """Yield the kernel's description of each TCP connection. Python has no library for sock_diag."""
    request = _REQUEST.pack(family, socket.IPPROTO_TCP, 1 << (_INET_DIAG_INFO - 1), 1 << _ESTABLISHED)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as link:
        link.send(_HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST, 0, 0) + request)
        while True:
            messages = link.recv(1 << 16)
            while messages:
                length, kind, *_ = _HEADER.unpack_from(messages)
                if kind != _SOCK_DIAG_BY_FAMILY:  # the end, or a kernel without this family
                    return
                yield messages[_HEADER.size : length]
                messages = messages[_aligned(length) :]


def _aligned(length: int) -> int:
    return (length + 3) & ~3


def tcp_bytes(inodes: set[int]) -> dict[int, tuple[int, int]]:
    """Return the bytes received and sent by each of these sockets that is a TCP connection."""
    found = {}
    for message in (*_established(socket.AF_INET), *_established(socket.AF_INET6)):
        (inode,) = _SOCKET.unpack_from(message)
        offset = _SOCKET.size
        while inode in inodes and offset < len(message):
            length, kind = _ATTRIBUTE.unpack_from(message, offset)
            if kind == _INET_DIAG_INFO and length >= _ATTRIBUTE.size + _TCP_INFO.size:
                sent, received = _TCP_INFO.unpack_from(message, offset + _ATTRIBUTE.size)
                found[inode] = received, sent
            offset += _aligned(length)
    return found
