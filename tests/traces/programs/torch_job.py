"""A job that knows nothing of dlio. Each loader's batches are hard to count in another way."""

import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset


class Files(Dataset):
    def __init__(self):
        self.paths = sorted(Path("data").iterdir())

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, number):
        return torch.frombuffer(bytearray(self.paths[number].read_bytes()), dtype=torch.uint8)


class Stream(IterableDataset):
    def __iter__(self):
        for batch in DataLoader(range(7), batch_size=2):
            yield from ((torch.zeros(5), str(value)) for value in batch)


if __name__ == "__main__":
    training = DataLoader(Files(), batch_size=4, num_workers=2, collate_fn=torch.cat, persistent_workers=True)
    for epoch in range(2):
        for _ in training:
            time.sleep(0.05)
        torch.save(torch.zeros(1 << 18), f"model-{epoch}.pt")
    for _ in DataLoader(Stream(), batch_size=3):
        pass
    for _ in DataLoader(training.dataset, batch_size=4, sampler=[0, 1]):
        pass
