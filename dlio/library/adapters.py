"""dlio's reader pool as a dataset of PyTorch or TensorFlow."""

import itertools
from collections.abc import Iterator
from typing import Any

from dlio.errors import UsageError
from dlio.extras import need
from dlio.library.loader import checked_epoch
from dlio.library.shard_reader import Item, ShardReader
from dlio.pipeline.delivery import SampleType
from dlio.workload import Workload


def torch_dataset(workload: Workload, epoch: int = 0, *, batched: bool = False) -> Any:
    """Return a `torch.utils.data.IterableDataset` of this rank's samples, as tensors that are views of its buffers.

    A DataLoader's workers divide the samples between them. `set_epoch(n)` chooses the epoch of the next pass.
    With `batched`, each item is a stacked batch of `reader.batch_size`. Where `dataset.key` is a list, it is a
    dictionary. Every rank calls this.
    """
    need("torch", "dlio.torch_dataset")
    from dlio.library.torch_dataset import TorchDataset

    return TorchDataset(ShardReader(workload, batched=batched), epoch)


def _tensor_spec(tf: Any, sample_type: SampleType, *, batched: bool, is_first: bool) -> Any:
    """Return what is known in advance of one key's tensors."""
    if sample_type.is_decoded:  # A further key may hold images, or other bytes.
        return tf.TensorSpec((None,) * batched + (None, None, 3) if is_first else None, tf.uint8)
    layouts = {(layout.dtype, layout.shape) for layout in sample_type.index.layouts if layout.count}
    kinds = {(dtype.newbyteorder("="), 0 if sample_type.shapes_vary else len(shape)) for dtype, shape in layouts}
    if len(kinds) > 1:
        found = " and ".join(sorted(f"{dtype} with {axes} axes" for dtype, axes in kinds))
        raise UsageError(f"a tf.data.Dataset has one type of element, and these files have {found}. Use dlio.Loader.")
    dtype = tf.as_dtype(kinds.pop()[0].type)
    if sample_type.shapes_vary:
        return tf.TensorSpec(None, dtype)
    axes = map(set, zip(*(shape for _, shape in layouts), strict=True))
    shape = [min(lengths) if len(lengths) == 1 and -1 not in lengths else None for lengths in axes]
    return tf.TensorSpec([None] * batched + shape, dtype)


def tf_dataset(workload: Workload, epoch: int = 0, *, batched: bool = False) -> Any:
    """Return a `tf.data.Dataset` of this rank's samples. Its first pass is `epoch`, and each further one the next.

    With `batched`, each element is a stacked batch of `reader.batch_size`. Where `dataset.key` is a list, it is a
    dictionary. Every rank calls this.
    """
    tf = need("tensorflow", "dlio.tf_dataset")
    epochs = itertools.count(checked_epoch(epoch))
    shard_reader = ShardReader(workload, batched=batched)
    types = shard_reader.sample_types()
    specs = [_tensor_spec(tf, one, batched=batched, is_first=one is types[0]) for one in types]

    def one_pass() -> Iterator[Item]:
        shard_reader.evict()
        return shard_reader.arrays(next(epochs))

    signature = dict(zip(shard_reader.keys, specs, strict=True)) if shard_reader.keys else specs[0]
    dataset = tf.data.Dataset.from_generator(one_pass, output_signature=signature)
    dataset.batch_size = shard_reader.batch_size  # tells `stress` whether the elements are batches
    return dataset
