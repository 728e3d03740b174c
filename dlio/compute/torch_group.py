"""Joins the ranks in PyTorch's default process group."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING

from dlio.compute.rendezvous import listening, on_one_host
from dlio.extras import need

if TYPE_CHECKING:
    from dlio.cluster import Cluster

_RENDEZVOUS_TIMEOUT = timedelta(minutes=5)


@contextmanager
def default_group(cluster: Cluster, backend: str) -> Iterator[None]:
    """Every rank calls this. A group that exists already, as a user's program may have set up, is left as it is."""
    torch = need("torch", "PyTorch on several ranks")
    distributed = torch.distributed
    if distributed.is_initialized():
        yield
        return
    if on_one_host(cluster):  # use loopback, so that the host's name need not resolve
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    listener, address, port = listening(cluster)
    serves: dict[str, int] = {}
    with listener:
        if cluster.rank == 0:
            serves["is_master"] = True
            if torch.__version__ >= "2.1":  # an older one opens the port again itself
                serves["master_listen_fd"] = listener.detach()
    address, port = cluster.gather((address, port))[0]
    store = distributed.TCPStore(address, port, cluster.size, timeout=_RENDEZVOUS_TIMEOUT, **serves)
    distributed.init_process_group(backend, store=store, rank=cluster.rank, world_size=cluster.size)
    try:
        yield
    finally:
        distributed.destroy_process_group()
