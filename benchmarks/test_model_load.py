"""A cold load of a model beside other loaders, and beside fio. Each peer is timed after its imports, as dlio is.

The peers are not dependencies: pip install runai-model-streamer fastsafetensors
"""

import json
import os
import random
import shutil
import statistics
import time
from operator import truediv
from pathlib import Path

import pytest

import dlio
from benchmarks.test_hardware import fio

ROUNDS = 9
MIB = 1 << 20
# Llama 3 8B's layers at half of their width, in four files of 1.4 GiB in all.
MODEL = {
    "workflow.model_load": True,
    "model.num_layers": 10,
    "model.model_datatype": "bf16",
    "model.transformer": {"vocab_size": 48_000, "hidden_size": 2048, "ffn_hidden_size": 7168},
    "model_load.shard_bytes": "400MiB",
}


def ours(**keys):
    section = dlio.run(dlio.load_workload(None, MODEL | {"model_load": keys})).to_dict()["model_load"]
    assert section["cached_percent"] < 1
    return section["seconds"]


def paths():
    return sorted(map(str, Path("model").glob("*.safetensors")))


def cold(load):
    """Return the seconds of a loader, after dropping the model from the page cache."""
    for path in paths():
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    began = time.perf_counter()
    load()
    return time.perf_counter() - began


def with_safetensors():
    """vLLM's default. As in dlio, the bytes go to a buffer that is used again."""
    import torch
    from safetensors import safe_open

    buffer = torch.empty(MIB, dtype=torch.bfloat16)
    for path in paths():
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                for piece in file.get_tensor(name).view(-1).split(len(buffer)):
                    buffer[: len(piece)].copy_(piece)


def with_runai():
    from runai_model_streamer import SafetensorsStreamer

    with SafetensorsStreamer() as streamer:
        streamer.stream_files(paths())
        for _ in streamer.get_tensors():
            pass


def with_fastsafetensors():
    from fastsafetensors import fastsafe_open

    with fastsafe_open(filenames=paths(), device="cpu", nogds=True) as files:
        for name in files.keys():  # noqa: SIM118
            files.get_tensor(name)


def fio_seconds():
    """The same files, request size and depth, with O_DIRECT into huge pages."""
    options = ["--readonly", "--rw=read", "--bs=4M", "--direct=1", "--ioengine=libaio", "--iodepth=16"]
    rate = fio("read", f"--filename={':'.join(paths())}", "--file_service_type=sequential", *options, huge_pages=True)
    return json.loads(Path("model/model.safetensors.index.json").read_text())["metadata"]["total_size"] / rate


def ratios(benchmark, timed, peers):
    """Return our median seconds, and the median of our speed over each peer's.

    Each round has another order, since a loader that frees gigabytes slows the next one on a virtual machine.
    """
    loaders = peers | {"dlio": timed}
    seconds = {name: [] for name in loaders}
    shuffler = random.Random(0)

    def one_round():
        for name in shuffler.sample(list(loaders), len(loaders)):
            seconds[name].append(loaders[name]())

    benchmark.pedantic(one_round, rounds=ROUNDS)
    own = seconds.pop("dlio")
    return statistics.median(own), {name: statistics.median(map(truediv, each, own)) for name, each in seconds.items()}


def described(seconds, found):
    size = sum(map(os.path.getsize, paths()))
    beside = ", ".join(f"{ratio:.2f}x {name}" for name, ratio in found.items())
    return f"{size / seconds / MIB:12,.0f} MiB/s   {beside}"


@pytest.mark.skipif(not shutil.which("fio"), reason="needs fio")
def test_parallel_load(benchmark, note, monkeypatch):
    for package in ("torch", "runai_model_streamer", "fastsafetensors"):
        pytest.importorskip(package)
    ours()

    def runai_with_a_limit():
        """It then uses its memory again, as dlio does, and does not fault in a page for every byte."""
        with monkeypatch.context() as patch:
            patch.setenv("RUNAI_STREAMER_MEMORY_LIMIT", str(400 * MIB))
            return cold(with_runai)

    peers = {
        "fio": fio_seconds,
        "safetensors": lambda: cold(with_safetensors),
        "runai": lambda: cold(with_runai),
        "runai with a limit": runai_with_a_limit,
        "fastsafetensors": lambda: cold(with_fastsafetensors),
    }
    seconds, found = ratios(benchmark, ours, peers)
    note(described(seconds, found), ratios=found)


def test_mmap_load(benchmark, note):
    """The pattern should take about as long as the loader that it stands for."""
    pytest.importorskip("torch")
    ours()
    seconds, found = ratios(benchmark, lambda: ours(pattern="mmap"), {"safetensors": lambda: cold(with_safetensors)})
    note(described(seconds, found), ratios=found)
