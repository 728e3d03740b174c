"""For each [keys, variants] in a JSON file, check that every variant gives this rank the batches that the keys give."""

import json
import sys
import zlib
from pathlib import Path

from mpi4py import MPI

import dlio
from dlio.cluster import point_to_point


def batches(keys):
    with dlio.Loader(dlio.load_workload(None, keys | {"reader.cache": "keep"}), epoch=keys["train.epochs"]) as loader:
        found = []
        for batch in loader:
            found.append([(i, x.shape, zlib.crc32(x.tobytes())) for i, x in zip(batch.ids, batch, strict=True)])
        return found


point_to_point.MESSAGE_BYTES = 300_001  # so that a transfer is several messages, as one of gigabytes is
compared = 0
samples = 0
for keys, variants in json.loads(Path(sys.argv[1]).read_text()):
    expected = batches(keys)
    for variant in variants:
        if batches(keys | variant) != expected:
            print(f"rank {MPI.COMM_WORLD.rank} got other batches with {keys | variant}", file=sys.stderr, flush=True)
            MPI.COMM_WORLD.Abort(1)
        compared += 1
    samples += MPI.COMM_WORLD.allreduce(sum(map(len, expected)))
if MPI.COMM_WORLD.rank == 0:
    print(compared, samples)
