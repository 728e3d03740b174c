"""What someone else's loader says of the sizes of its batches."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, repeat
from typing import Any

_BATCHING_STAGES = ("Batch", "GroupByWindow")  # in the names of tf.data's classes


def _is_a(value: Any, package: str, name: str) -> bool:
    """Test a class of a package that may not be imported."""
    return any(kind.__name__ == name and kind.__module__.startswith(package) for kind in type(value).__mro__)


def _makes_batches(dataset: Any) -> bool:
    """Return whether a dataset shows that its items are batches."""
    if isinstance(getattr(dataset, "batch_size", None), int):
        return True
    if _is_a(dataset, "webdataset", "DataPipeline"):
        stages = [getattr(getattr(stage, "f", None), "__name__", "") for stage in dataset.pipeline]
        return [name for name in stages if name.endswith("batched")][-1:] == ["_batched"]
    if not _is_a(dataset, "tensorflow", "DatasetV2") or "Unbatch" in type(dataset).__name__:
        return False
    return any(word in type(dataset).__name__ for word in _BATCHING_STAGES) or any(
        map(_makes_batches, dataset._inputs())
    )


def _may_give_samples(loader: Any) -> bool:
    """Return whether a loader is of a kind that batches only when it is told to, and shows no sign of that."""
    if _is_a(loader, "torch", "DataLoader"):
        gives_lists = _is_a(loader.sampler, "torch", "BatchSampler")
        return loader.batch_sampler is None and not gives_lists and not _makes_batches(loader.dataset)
    if _is_a(loader, "torch", "IterableDataset"):
        return getattr(loader, "batch_size", 1) is None
    if _is_a(loader, "tensorflow", "DatasetV2"):
        return not _makes_batches(loader)
    return _is_a(loader, "torch", "Dataset") or (
        hasattr(type(loader), "num_rows") and hasattr(type(loader), "features")  # Hugging Face's Dataset
    )


def _possible_sizes(loader: Any) -> Iterator[Sequence[int] | None]:
    batches = getattr(loader, "batch_sampler", None)
    size = getattr(batches, "batch_size", None)
    sizes: list[int] = []
    if isinstance(batches, list | tuple):
        sizes = list(map(len, batches))
    elif isinstance(size, int):
        with suppress(TypeError, AttributeError, NotImplementedError):
            whole, rest = divmod(len(loader.batch_sampler.sampler), size)
            if type(batches).__name__ == "BatchSampler" and getattr(loader, "in_order", True):
                return chain(repeat([size], whole), repeat([rest]))
            return repeat((size, rest))
        return repeat(range(1, size + 1))  # Each worker of an IterableDataset may end on a short one.
    elif _may_give_samples(loader):
        return repeat([1])  # A first axis may then be a sample's own, and is not counted.
    return repeat(sorted(set(sizes)) or None)


def stated_batch_sizes(loader: Any) -> Iterator[Sequence[int] | None]:
    """Yield the sizes that each batch of one pass can have, or None where the loader does not say."""
    try:
        return _possible_sizes(loader)
    except Exception:  # The loader may be of any library, and its attributes may raise anything.
        return repeat(None)
