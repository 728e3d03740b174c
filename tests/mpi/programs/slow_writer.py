"""`dlio`, with a last rank that takes half a second more for each file, and checks that nothing shows meanwhile."""

import os
import sys
import time

from mpi4py import MPI

from dlio import cli
from dlio.phases.checkpoint.serializers import RawSerializer

write = RawSerializer.write
restore = RawSerializer.restore


def write_slowly(writer, record, shard, heartbeat):
    time.sleep(0.5)
    assert not os.path.exists(writer.store.path(record.name))
    write(writer, record, shard, heartbeat)


if MPI.COMM_WORLD.rank == MPI.COMM_WORLD.size - 1:
    RawSerializer.write = write_slowly
    RawSerializer.restore = lambda *arguments: restore(*arguments) + 100
sys.exit(cli.main(sys.argv[1:]))
