"""Prints, for each rank, a digest of where it finds all samples, and the inodes of the index's shared memory."""

import hashlib
import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np

import dlio
from dlio.cluster import connect
from dlio.phases.discovery import discover

cluster = connect()
place = "data"
if sys.argv[1] == "two hosts":  # each with a copy of the dataset under one name
    cluster.hosts = tuple(f"host{rank // 2}" for rank in range(cluster.size))
    place = "/proc/self/cwd/data"
    if cluster.rank == 2:
        shutil.copytree("data", "copy/data", copy_function=shutil.copyfile)
        os.chdir("copy")
with cluster.together():
    index = discover(dlio.load_workload(None, {"dataset.data_folder": place}), cluster).index
    for file in range(len(index.paths)):
        index.paths.check(file)
    pieces = index.locate(index.find(np.arange(index.samples)))
    digest = hashlib.sha256(pieces.tobytes() + " ".join(map(os.path.basename, index.paths)).encode()).hexdigest()
    maps = Path("/proc/self/maps").read_text().splitlines()
    found = cluster.gather((digest, sorted(line.split()[4] for line in maps if "dlio-index" in line)))
if cluster.rank == 0:
    print(json.dumps(found))
