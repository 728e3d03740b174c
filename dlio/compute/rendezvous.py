"""Finds the addresses at which the ranks' frameworks connect to each other."""

from __future__ import annotations

import socket
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dlio.cluster import Cluster


def on_one_host(cluster: Cluster) -> bool:
    return len(set(cluster.hosts)) == 1


def listening(cluster: Cluster) -> tuple[socket.socket, str, int]:
    """Return a socket on a free port, and the address and port by which the other ranks reach it."""
    local = on_one_host(cluster)
    listener = socket.socket()
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.bind(("127.0.0.1" if local else "", 0))
    listener.listen()
    return listener, "127.0.0.1" if local else cluster.hosts[cluster.rank], listener.getsockname()[1]
