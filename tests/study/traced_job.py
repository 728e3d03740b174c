"""A training job of the standard library alone, to be traced. Its one argument has the settings, in JSON.

It makes nothing: the files are those of the folder `data`.
"""

import json
import os
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SETTINGS = {"epochs": 2, "batch": 4, "step": 0, "threads": 0, "shuffle": True, "sample": 0, "header": 0, "chunk": 0}
SETTINGS |= {"reopens": False, "checkpoint": 0} | json.loads(sys.argv[1])
descriptors = {}


def read_row(path, row):
    size = SETTINGS["sample"]
    if SETTINGS["reopens"]:
        with open(path, "rb", buffering=0) as file:
            file.read(SETTINGS["header"])
            file.seek(row * size)
            return file.read(size)
    return os.pread(descriptors[path], size, row * size)


def samples(folder, order):
    """Yield a function for each sample, which reads it."""
    paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
    if not SETTINGS["sample"]:
        yield from (path.read_bytes for path in order(paths))
    elif SETTINGS["chunk"]:
        for path in order(paths):
            with open(path, "rb", buffering=0) as file:
                while file.read(SETTINGS["chunk"]):
                    yield bytes
    else:
        for path in () if SETTINGS["reopens"] else set(paths) - set(descriptors):
            descriptors[path] = os.open(path, os.O_RDONLY)
        rows = [(path, row) for path in paths for row in range(path.stat().st_size // SETTINGS["sample"])]
        yield from (lambda place=place: read_row(*place) for place in order(rows))


def run_epoch(folder, order, pool):
    reads = []
    for count, read in enumerate(samples(folder, order), 1):
        reads.append(pool.submit(read) if pool else read())
        if not count % SETTINGS["batch"]:
            for future in reads if pool else ():
                future.result()
            reads.clear()
            time.sleep(SETTINGS["step"])


def main():
    generator = random.Random(0)
    order = (lambda items: generator.sample(items, len(items))) if SETTINGS["shuffle"] else list
    pool = ThreadPoolExecutor(SETTINGS["threads"]) if SETTINGS["threads"] else None
    for _ in range(SETTINGS["epochs"]):
        run_epoch("data/train", order, pool)
        if os.path.isdir("data/val"):
            run_epoch("data/val", list, pool)
        if SETTINGS["checkpoint"]:
            with open("state.tmp", "wb") as file:
                file.write(bytes(SETTINGS["checkpoint"]))
                os.fsync(file.fileno())
            os.replace("state.tmp", "state")


main()
