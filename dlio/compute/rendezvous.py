"""Finds the addresses at which the ranks' frameworks connect to each other."""

import socket

from dlio.cluster import Cluster


def on_one_host(cluster: Cluster) -> bool:
    return len(set(cluster.hosts)) == 1


def listening(cluster: Cluster) -> tuple[socket.socket, str, int]:
    """Return a socket on a free port, and the address and port by which the other ranks reach it."""
    local = on_one_host(cluster)
    listener = socket.create_server(("127.0.0.1" if local else "", 0))
    return listener, "127.0.0.1" if local else cluster.hosts[cluster.rank], listener.getsockname()[1]
