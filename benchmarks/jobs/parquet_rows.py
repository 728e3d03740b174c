"""Hugging Face `datasets`, streaming from Parquet files, in a DataLoader with workers.

python parquet_rows.py make FOLDER
python parquet_rows.py train FOLDER
"""

import sys
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from training import train_epoch


def make(folder):
    random = np.random.default_rng(0)
    folder.mkdir(parents=True)
    for number in range(8):
        images = [random.bytes(random.integers(20_000, 40_000)) for _ in range(320)]
        table = pa.table({"image": images, "label": random.integers(0, 10, len(images))})
        pq.write_table(table, folder / f"train-{number:05}.parquet", row_group_size=40)


def collate(rows):
    return torch.tensor([list(row["image"][:16]) for row in rows]), torch.tensor([row["label"] for row in rows])


def train(folder):
    rows = datasets.load_dataset("parquet", data_files=str(folder / "*.parquet"), split="train", streaming=True)
    loader = torch.utils.data.DataLoader(rows, batch_size=32, num_workers=2, collate_fn=collate)
    for _ in range(2):
        train_epoch(loader, 0.04)


if __name__ == "__main__":
    {"make": make, "train": train}[sys.argv[1]](Path(sys.argv[2]))
