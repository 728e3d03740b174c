"""A shuffling DataLoader with workers, each of which opens the HDF5 files once an epoch.

python hdf5_rows.py make FOLDER
python hdf5_rows.py train FOLDER
"""

import sys
from pathlib import Path

import h5py
import numpy as np
import torch
from training import train_epoch

FILES = 6
ROWS = 160


def make(folder):
    random = np.random.default_rng(0)
    folder.mkdir(parents=True)
    for number in range(FILES):
        with h5py.File(folder / f"scans{number}.h5", "w") as file:
            file["scans"] = random.random((ROWS, 160, 160), np.float32)


class Scans(torch.utils.data.Dataset):
    def __init__(self, folder):
        self.paths = sorted(folder.glob("*.h5"))
        self.arrays = {}

    def __len__(self):
        return FILES * ROWS

    def __getitem__(self, number):
        file, row = divmod(number, ROWS)
        if file not in self.arrays:
            self.arrays[file] = h5py.File(self.paths[file])["scans"]
        return self.arrays[file][row][:32, :32].copy()


def train(folder):
    loader = torch.utils.data.DataLoader(Scans(folder), batch_size=16, shuffle=True, num_workers=3)
    for _ in range(2):
        train_epoch(loader, 0.04)


if __name__ == "__main__":
    {"make": make, "train": train}[sys.argv[1]](Path(sys.argv[2]))
