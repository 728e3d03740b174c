"""`webdataset` on shuffled tar shards, in a DataLoader with workers.

python tar_shards.py make FOLDER
python tar_shards.py train FOLDER
"""

import sys
from pathlib import Path

import numpy as np
import torch
import webdataset
from training import train_epoch


def make(folder):
    random = np.random.default_rng(0)
    folder.mkdir(parents=True)
    with webdataset.ShardWriter(str(folder / "shard-%04d.tar"), maxcount=120, verbose=0) as writer:
        for number in range(960):
            writer.write({"__key__": f"{number:06}", "bin": random.bytes(random.integers(30_000, 70_000)), "cls": 1})


def to_array(sample):
    return np.frombuffer(sample["bin"], np.uint8)[:1024].copy(), int(sample["cls"])


def train(folder):
    shards = sorted(map(str, folder.glob("*.tar")))
    samples = webdataset.WebDataset(shards, shardshuffle=8).map(to_array)
    loader = torch.utils.data.DataLoader(samples, batch_size=16, num_workers=2)
    for _ in range(2):
        train_epoch(loader, 0.04)


if __name__ == "__main__":
    {"make": make, "train": train}[sys.argv[1]](Path(sys.argv[2]))
