"""Rank 1 alone has slow storage, or slow steps."""

import json
import sys

from mpi4py import MPI

import dlio

keys = {"train.computation_time": 0.01}
if MPI.COMM_WORLD.rank == 1:
    keys["storage.added_latency" if sys.argv[1] == "data" else "train.computation_time"] = 0.08
result = dlio.run(dlio.load_workload(None, keys)).to_dict()
if MPI.COMM_WORLD.rank == 0:
    print(json.dumps(result))
