"""Print the ids that each rank gets, under every combination of access and shuffles."""

import itertools
import json

from mpi4py import MPI

import dlio

SHUFFLES = ("off", "seed", "random")
NAMES = ("reader.access", "reader.file_access", "reader.file_shuffle", "reader.sample_shuffle")

shards = []
for values in itertools.product(("stream", "indexed"), ("multi", "shared"), SHUFFLES, SHUFFLES):
    keys = dict(zip(NAMES, values, strict=True))
    with dlio.Loader(dlio.load_workload(None, keys | {"reader.batch_size": 4}), epoch=1) as loader:
        shards.append(MPI.COMM_WORLD.gather([number for batch in loader for number in batch.ids.tolist()]))
if MPI.COMM_WORLD.rank == 0:
    print(json.dumps(shards))
