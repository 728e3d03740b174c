"""A shuffling DataLoader with workers, on a folder of JPEG files for each class.

python jpeg_files.py make FOLDER
python jpeg_files.py train FOLDER
"""

import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from training import train_epoch


def make(folder):
    random = np.random.default_rng(0)
    for number in range(960):
        side = int(random.integers(160, 260))
        path = folder / f"class{number % 8}" / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(0, 256, (side, side, 3), np.uint8)).save(path, quality=90)


class Images(torch.utils.data.Dataset):
    def __init__(self, folder):
        self.paths = sorted(folder.glob("*/*.jpg"))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, number):
        with open(self.paths[number], "rb") as file:
            image = Image.open(file).convert("RGB")
        return np.array(image.crop((0, 0, 32, 32))), int(self.paths[number].parent.name[5:])


def train(folder):
    loader = torch.utils.data.DataLoader(Images(folder), batch_size=16, shuffle=True, num_workers=2)
    for _ in range(2):
        train_epoch(loader, 0.04)


if __name__ == "__main__":
    {"make": make, "train": train}[sys.argv[1]](Path(sys.argv[2]))
