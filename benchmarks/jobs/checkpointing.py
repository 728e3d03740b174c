"""A DataLoader on NPY files, with an evaluation and a `torch.save` after each epoch.

python checkpointing.py make FOLDER
python checkpointing.py train FOLDER
"""

import sys
import time
from pathlib import Path

import numpy as np
import torch
from training import train_epoch


def make(folder):
    random = np.random.default_rng(0)
    for split, count in (("train", 320), ("val", 48)):
        (folder / split).mkdir(parents=True)
        for number in range(count):
            np.save(folder / split / f"volume{number}.npy", random.random((40, 40, 32), np.float32))


class Volumes(torch.utils.data.Dataset):
    def __init__(self, folder):
        self.paths = sorted(folder.glob("*.npy"))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, number):
        return np.load(self.paths[number])[:8, :8, :8].copy()


def train(folder):
    model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(4)))
    loader = torch.utils.data.DataLoader(Volumes(folder / "train"), batch_size=8, shuffle=True, num_workers=2)
    validation = torch.utils.data.DataLoader(Volumes(folder / "val"), batch_size=12, num_workers=2)
    for epoch in range(3):
        train_epoch(loader, 0.04)
        for _ in validation:
            time.sleep(0.02)
        torch.save(model.state_dict(), folder / f"epoch{epoch}.pt")


if __name__ == "__main__":
    {"make": make, "train": train}[sys.argv[1]](Path(sys.argv[2]))
