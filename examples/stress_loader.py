"""How many workers does this PyTorch DataLoader need to feed a 20 ms step? Run it with `python stress_loader.py`."""

import time

import torch
from torch.utils.data import DataLoader, Dataset

import dlio


class SlowImages(Dataset):
    """Put your own dataset here."""

    def __len__(self):
        return 10_000

    def __getitem__(self, number):
        time.sleep(0.002)  # as a read from a network file system might
        return torch.zeros(3, 32, 32), number % 10


if __name__ == "__main__":
    for workers in (0, 2):
        loader = DataLoader(SlowImages(), batch_size=16, num_workers=workers)
        result = dlio.stress(loader, step_seconds=0.02, steps=25).to_dict()
        train = result["train"]
        print(
            f"{workers} workers: AU {train['au_percent']:.0f}%, {train['samples_per_second']:.0f} samples/s, "
            f"first batch after {train['first_stall_seconds']:.3f} s, "
            f"99th percentile stall {train['step_stall_seconds']['p99']:.3f} s"
        )
        print(f"  {result['verdict']['text']}")
