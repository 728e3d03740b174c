"""Print the size and the last bytes of each rank's samples."""

import json
import sys

from mpi4py import MPI

import dlio

with dlio.Loader(dlio.load_workload(None, json.loads(sys.argv[1]))) as loader:
    tails = [[batch[0].nbytes, int(batch[0][:-4].any()), batch[0][-4:].tobytes().decode()] for batch in loader]
tails = MPI.COMM_WORLD.gather(tails)
if tails:
    print(json.dumps(tails))
