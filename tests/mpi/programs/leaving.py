"""Each rank in turn leaves a collective Loader early, by `break` or by an exception, and the others go on."""

from contextlib import suppress

from mpi4py import MPI

import dlio

world = MPI.COMM_WORLD
outcomes = []
workload = dlio.load_workload(None, {"reader.file_access": "collective", "reader.queue_bytes": "1MiB"})
for raises in (False, True):
    for leaver in range(world.size):
        taken = 0
        with suppress(KeyError, dlio.DlioError), dlio.Loader(workload) as loader:
            for _ in loader:
                taken += 1
                if world.rank == leaver and raises:
                    raise KeyError
                if world.rank == leaver:
                    break
        outcomes.append(world.gather(taken))
if world.rank == 0:
    print(outcomes)
