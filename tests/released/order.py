"""`order.py CASES FOLDER` loads each case, and writes this rank's batches of sample ids to FOLDER/<rank>.json."""

import json
import sys
from pathlib import Path

import dlio


def batches(keys, epoch):
    with dlio.Loader(dlio.load_workload(None, keys), epoch=epoch) as loader:
        return [batch.ids.tolist() for batch in loader]


if __name__ == "__main__":
    from mpi4py import MPI  # here, so that a test that imports `batches` does not start MPI

    cases = json.loads(Path(sys.argv[1]).read_text())
    found = [batches(case["keys"], case["epoch"]) for case in cases]
    Path(sys.argv[2], f"{MPI.COMM_WORLD.rank}.json").write_text(json.dumps(found))
