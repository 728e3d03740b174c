"""The class behind `dlio.torch_dataset`. It has a module of its own, so that spawned workers can import it."""

from collections.abc import Iterator

import torch
from torch.utils.data import IterableDataset, get_worker_info

from dlio.library.loader import checked_epoch
from dlio.library.shard_reader import Item, ShardReader


def _as_tensors(item: Item) -> torch.Tensor | dict[str, torch.Tensor]:
    if isinstance(item, dict):
        return {key: torch.from_numpy(array) for key, array in item.items()}
    return torch.from_numpy(item)


class TorchDataset(IterableDataset):  # type: ignore[misc]
    def __init__(self, shard_reader: ShardReader, epoch: int) -> None:
        self._shard_reader = shard_reader
        self.batch_size = shard_reader.batch_size  # None if the items are samples
        # Persistent workers keep their copy of this object, and see a new epoch only through shared memory.
        self._epoch = torch.zeros((), dtype=torch.int64).share_memory_()
        self.set_epoch(epoch)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the passes that begin from now on, and evict the dataset unless `reader.cache=keep`."""
        self._epoch.fill_(checked_epoch(epoch))
        self._shard_reader.evict()

    def __len__(self) -> int:
        return self._shard_reader.count(int(self._epoch))

    def __iter__(self) -> Iterator[torch.Tensor | dict[str, torch.Tensor]]:
        worker = get_worker_info()
        place = (worker.id, worker.num_workers) if worker else (0, 1)
        return map(_as_tensors, self._shard_reader.arrays(int(self._epoch), *place))
