"""`dlio`, with a last rank that takes half a second more for each file, and checks that nothing shows meanwhile."""

import os
import sys
import time

from mpi4py import MPI

from dlio import cli
from dlio.checkpoint.writers import Stream

write = Stream.write
restore = Stream.restore


def write_slowly(writer, record, shard, pace):
    time.sleep(0.5)
    assert not os.path.exists(writer.shelf.path(record.name))
    write(writer, record, shard, pace)


if MPI.COMM_WORLD.rank == MPI.COMM_WORLD.size - 1:
    Stream.write = write_slowly
    Stream.restore = lambda *arguments: restore(*arguments) + 100
sys.exit(cli.main(sys.argv[1:]))
