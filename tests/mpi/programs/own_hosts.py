"""Runs a command as if the ranks were on the hosts that the first argument numbers, each with its own folder."""

import os
import socket
import sys

from mpi4py import MPI

host = "host" + sys.argv[1].split(",")[MPI.COMM_WORLD.rank]
socket.gethostname = lambda: host
os.makedirs(host, exist_ok=True)
os.chdir(host)

from dlio import cli  # noqa: E402

sys.exit(cli.main(sys.argv[2:]))
