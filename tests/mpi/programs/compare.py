"""For each [keys, variants] in a JSON file, check that every variant gives this rank the batches that the keys give."""

import json
import sys
import zlib
from pathlib import Path
from unittest import mock

from mpi4py import MPI

import dlio
from dlio.cluster import point_to_point
from dlio.pipeline import sizing, stream_compressed


def batches(keys):
    with dlio.Loader(dlio.load_workload(None, keys | {"reader.cache": "keep"}), epoch=keys["train.epochs"]) as loader:
        found = []
        for batch in loader:
            found.append([(i, x.shape, zlib.crc32(x.tobytes())) for i, x in zip(batch.ids, batch, strict=True)])
        return found


def a_tenth(module, name):
    return mock.patch.object(module, name, getattr(module, name) // 10)


compared = 0
samples = 0
# With these sizes cut down, a small dataset takes several rounds, jobs and messages, as one of gigabytes does.
with (
    mock.patch.object(point_to_point, "MESSAGE_BYTES", 30_001),
    a_tenth(sizing, "_SMALLEST_ROUND_BYTES"),
    a_tenth(sizing, "_SMALLEST_JOB_BYTES"),
    a_tenth(stream_compressed, "INPUT_BYTES"),
):
    for keys, variants in json.loads(Path(sys.argv[1]).read_text()):
        expected = batches(keys)
        for variant in variants:
            if batches(keys | variant) != expected:
                print(f"rank {MPI.COMM_WORLD.rank} got other batches with {keys | variant}", file=sys.stderr)
            compared += 1
        samples += MPI.COMM_WORLD.allreduce(sum(map(len, expected)))
if MPI.COMM_WORLD.rank == 0:
    print(compared, samples)
