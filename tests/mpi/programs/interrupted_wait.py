"""Rank 1 fails while it waits in a collective call, and rank 0 comes to that call before it hears of the failure."""

import threading
import time
from unittest import mock

import numpy as np

from dlio.cluster import connect
from dlio.errors import DlioError

cluster = connect()
calls = {
    "gather": lambda: cluster.gather(1),
    "first": lambda: cluster.first(lambda: bytes(1 << 20)),
    "reduce": lambda: cluster.reduce(np.ones(4), "SUM"),
}
for name, call in calls.items():
    try:
        with mock.patch("dlio.cluster.single_process.TICK_SECONDS", 60), cluster.guarded(0, None):
            if cluster.rank:
                threading.Timer(0.05, cluster.fail, [DlioError(name)]).start()
            else:
                time.sleep(0.2)
            call()
    except DlioError as error:
        if cluster.rank == 0:
            print(error)
