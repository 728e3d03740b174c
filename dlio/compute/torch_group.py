"""Joins the ranks in PyTorch's default process group."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from dlio.cluster import Cluster
from dlio.compute.rendezvous import listening, on_one_host
from dlio.extras import need

_RENDEZVOUS_TIMEOUT = timedelta(minutes=5)


@contextmanager
def default_group(cluster: Cluster, backend: str) -> Iterator[None]:
    """Every rank calls this. A group that exists already, as a user's program may have set up, is left as it is."""
    distributed = need("torch.distributed", "PyTorch on several ranks")
    if distributed.is_initialized():
        yield
        return
    if on_one_host(cluster):  # use loopback, so that the host's name need not resolve
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    listener, address, port = listening(cluster)
    with listener:
        address, port = cluster.first(lambda: (address, port))
        serves = {"is_master": True, "master_listen_fd": listener.detach()} if cluster.rank == 0 else {}
        store = distributed.TCPStore(address, port, cluster.size, timeout=_RENDEZVOUS_TIMEOUT, **serves)
    distributed.init_process_group(backend, store=store, rank=cluster.rank, world_size=cluster.size)
    try:
        yield
    finally:
        distributed.destroy_process_group()
