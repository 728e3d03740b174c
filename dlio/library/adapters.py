"""dlio's reader pool as a dataset of PyTorch or TensorFlow."""

import itertools
from collections.abc import Iterator
from typing import Any

from numpy.typing import NDArray

from dlio.errors import UsageError
from dlio.extras import need
from dlio.library.loader import checked_epoch
from dlio.library.shard_reader import ShardReader
from dlio.workload import Workload
from dlio.workload.loader_settings import Resized


def torch_dataset(workload: Workload, epoch: int = 0, *, batched: bool = False) -> Any:
    """Return a `torch.utils.data.IterableDataset` of this rank's samples, as tensors that are views of its buffers.

    A DataLoader's workers divide the samples between them. `set_epoch(n)` chooses the epoch of the next pass.
    With `batched`, each item is a stacked batch of `reader.batch_size`. Every rank calls this.
    """
    need("torch", "dlio.torch_dataset")
    from dlio.library.torch_dataset import TorchDataset

    return TorchDataset(ShardReader(workload, batched=batched), epoch)


def tf_dataset(workload: Workload, epoch: int = 0, *, batched: bool = False) -> Any:
    """Return a `tf.data.Dataset` of this rank's samples. Its first pass is `epoch`, and each further one the next.

    With `batched`, each element is a stacked batch of `reader.batch_size`. Every rank calls this.
    """
    tf = need("tensorflow", "dlio.tf_dataset")
    epochs = itertools.count(checked_epoch(epoch))
    shard_reader = ShardReader(workload, batched=batched)
    layouts = {(layout.dtype, layout.shape) for layout in shard_reader.found.index.layouts if layout.count}
    if resized := Resized.of(shard_reader.found.workload.loader_settings):
        layouts = {(resized.dtype, resized.shape)}
    kinds = {(dtype.newbyteorder("="), len(shape)) for dtype, shape in layouts}
    if len(kinds) > 1:
        found = " and ".join(sorted(f"{dtype} with {axes} axes" for dtype, axes in kinds))
        raise UsageError(f"a tf.data.Dataset has one type of element, and these files have {found}. Use dlio.Loader.")
    axes = map(set, zip(*(shape for _, shape in layouts), strict=True))
    shape = [min(lengths) if len(lengths) == 1 and -1 not in lengths else None for lengths in axes]

    def one_pass() -> Iterator[NDArray[Any]]:
        shard_reader.evict()
        return shard_reader.arrays(next(epochs))

    signature = tf.TensorSpec([None] * batched + shape, tf.as_dtype(kinds.pop()[0].type))
    return tf.data.Dataset.from_generator(one_pass, output_signature=signature)
