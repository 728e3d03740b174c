"""Loads the folder `model` with each pattern, and with the calls of the loader that it stands for, under strace.

A change to a folder named after the case marks where its calls begin, and a change back where they end.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir
from pathlib import Path

import safetensors.torch

import dlio
from dlio.phases.model_load.loader import Loader

FOLDER = Path("model").absolute()
PATHS = sorted(FOLDER.glob("*.safetensors"))


def marked(name):
    os.makedirs(f"case-{name}")
    return chdir(f"case-{name}")


def lazy():
    for path in PATHS:
        with safetensors.safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                file.get_tensor(name).clone()


def eager():
    for path in PATHS:
        safetensors.torch.load(path.read_bytes())


def prefetch():
    def read(path):
        with open(path, "rb") as file:
            while file.read(16 << 20):
                pass

    with ThreadPoolExecutor(8) as pool:
        pool.map(read, PATHS)
        lazy()


def ours(name, keys):
    run = Loader._run

    def marked_run(*arguments):
        with marked(name):
            return run(*arguments)

    Loader._run = marked_run
    dlio.run(dlio.load_workload(None, {"workflow.model_load": True, "model_load.folder": FOLDER} | keys))
    Loader._run = run


for loader in (lazy, eager, prefetch):
    with marked(f"real-{loader.__name__}"):
        loader()
for pattern in ("parallel", "mmap", "eager"):
    ours(pattern, {"model_load.pattern": pattern})
ours("prefetch", {"model_load.pattern": "prefetch", "storage.added_latency": 0.02})  # So the prefetch ends first.
