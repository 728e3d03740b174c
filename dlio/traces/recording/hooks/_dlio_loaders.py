"""The hooks that time a job's batches, in any Python from 3.7 on. They log through the library that is preloaded."""

from __future__ import annotations

import collections
import ctypes
import functools
import itertools
import struct
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

# These are `enum op` and `enum unseen` of the library's recorder.h.
_EPOCH = 17
_WAIT = 18
_STEP = 19
_RANK = 132
_UNSEEN_TF_GRAPH = 8

_UNKNOWN = -1
_MOST_CPU_MICROSECONDS = 2**31 - 1

_library = ctypes.PyDLL(None)  # Its calls keep the GIL, which another thread would be slow to give back.
_is_preloaded = hasattr(_library, "dlio_record_events")
_pack_event = struct.Struct("6q").pack  # `struct loop_event` of processes.c: the op, start, end and three numbers

_loader_numbers: dict[int, dict[object, int]] = {}  # by the id of the loader's dataset, and by how it is sampled
_unused_numbers = itertools.count()


class _ThreadState(threading.local):
    is_in_loader = False  # A loader that another one draws from feeds no step.


_thread = _ThreadState()


def _log(*event: int) -> None:
    _library.dlio_record_events(_pack_event(*event), 1)


def _loader_number(dataset: object, sampling: object = None) -> int:
    """A loader that is made anew for each epoch keeps its number, as long as its dataset lives."""
    if id(dataset) not in _loader_numbers:
        with suppress(TypeError):  # A list has no weak references.
            weakref.finalize(dataset, _loader_numbers.pop, id(dataset), None)
    numbers = _loader_numbers.setdefault(id(dataset), {})
    if sampling not in numbers:
        numbers[sampling] = next(_unused_numbers)
    return numbers[sampling]


def _dataloader_number(loader: Any) -> int:
    """Training and validation may draw from one dataset, each with a sampler of its own."""
    if "_dlio_number" not in vars(loader):
        sampler = getattr(loader, "sampler", None)
        length = None
        with suppress(Exception):  # A sampler may be any object.
            length = len(sampler)  # type: ignore[arg-type]
        vars(loader)["_dlio_number"] = _loader_number(loader.dataset, (type(sampler), length))
    number: int = vars(loader)["_dlio_number"]
    return number


class _Epoch:
    """One pass over a loader."""

    def __init__(self, loader: int, start_ns: int) -> None:
        self._loader = loader
        self._step_start_ns = 0
        self._samples = 0
        self._is_over = False
        _log(_EPOCH, start_ns, time.monotonic_ns(), self._loader, 0, 0)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A copy of an iterator makes its own.

    def take(self, next_batch: Callable[[Any], Any], iterator: Any, count: Callable[[Any, Any], int]) -> Any:
        """Log the step that ends here, and the wait for the next batch. `count` returns 0 for an epoch's end."""
        start_ns = time.monotonic_ns()
        cpu_ns = time.process_time_ns()
        step_start_ns = self._step_start_ns
        step_samples = self._samples
        self._samples = 0  # Another thread may take from this iterator meanwhile.
        samples = 0
        _thread.is_in_loader = True
        try:
            batch = next_batch(iterator)
            try:
                samples = count(iterator, batch)
            except Exception:  # A batch may be any object, and the job must not fail for it.
                samples = _UNKNOWN
            return batch
        finally:
            _thread.is_in_loader = False
            cpu_microseconds = min((time.process_time_ns() - cpu_ns) // 1000, _MOST_CPU_MICROSECONDS)
            end_ns = time.monotonic_ns()
            # A call through ctypes is slow once a batch has passed through the CPU's cache, so one logs both events.
            wait = _pack_event(_WAIT, start_ns, end_ns, self._loader, samples, cpu_microseconds)
            if step_samples:
                step = _pack_event(_STEP, step_start_ns, start_ns, self._loader, step_samples, 0)
                _library.dlio_record_events(step + wait, 2)
            elif samples or not self._is_over:
                _library.dlio_record_events(wait, 1)
            self._step_start_ns = end_ns
            self._samples = samples
            self._is_over = not samples


def _lengths(batch: Any) -> Iterator[int]:
    """Yield the first dimension of each field of a batch: 0 for a scalar, and a list's length if it has no fields."""
    if hasattr(batch, "shape"):
        yield int(batch.shape[0]) if len(batch.shape) else 0
    elif isinstance(batch, Mapping):
        for name, value in batch.items():
            if not (isinstance(name, str) and name.startswith("__")):  # webdataset's keys and URLs
                yield from _field_lengths(value)
    elif isinstance(batch, (tuple, list)):
        for value in batch:
            yield from _field_lengths(value)
    else:
        yield 0


def _field_lengths(field: Any) -> Iterator[int]:
    is_of_strings = isinstance(field, tuple) and all(isinstance(item, (str, bytes)) for item in field)
    if isinstance(field, list) or is_of_strings:  # A DataLoader collates strings as a tuple.
        yield len(field)
    else:
        yield from _lengths(field)


def _samples_in(batch: Any) -> int:
    """Return the first dimension that all of a batch's fields share. Without one, it is a single sample."""
    lengths = set(_lengths(batch))
    return max(1, lengths.pop()) if len(lengths) == 1 else 1


def _install(owner: Any, name: str, method: Callable[..., Any]) -> None:
    """Put a function in a method's place, if this version has that method."""
    if hasattr(owner, name) and _is_preloaded:
        setattr(owner, name, functools.wraps(getattr(owner, name))(method))


def _log_torch_rank() -> None:
    """Ranks that torch.multiprocessing spawned have no launcher's variables."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        _log(_RANK, 0, 0, distributed.get_rank(), 0, 0)


def hook_torch(module: Any) -> None:
    iterator_class = getattr(module, "_BaseDataLoaderIter", None)
    original_begin = module.DataLoader.__iter__
    original_next_index: Any = getattr(iterator_class, "_next_index", None)
    original_reset: Any = getattr(iterator_class, "_reset", None)
    original_take: Any = getattr(iterator_class, "__next__", None)

    def feeds_steps() -> bool:
        return not _thread.is_in_loader and module.get_worker_info() is None

    def begin(loader: Any) -> Any:
        start_ns = time.monotonic_ns()
        iterator = original_begin(loader)
        if feeds_steps() and hasattr(iterator, "__dict__"):
            iterator._dlio_epoch = _Epoch(_dataloader_number(loader), start_ns)
            _log_torch_rank()
        return iterator

    # A batch's indices count its samples, whatever `collate_fn` makes of them. Workers are given them ahead of time.
    def next_index(iterator: Any) -> Any:
        indices = original_next_index(iterator)
        if getattr(iterator, "_auto_collation", False) and hasattr(indices, "__len__"):
            if getattr(iterator, "_dlio_sizes", None) is None:
                iterator._dlio_sizes = collections.deque(maxlen=1 << 16)
                iterator._dlio_is_stream = isinstance(getattr(iterator, "_dataset", None), module.IterableDataset)
            iterator._dlio_sizes.append(len(indices))
        return indices

    def reset(iterator: Any, *arguments: Any, **options: Any) -> Any:
        iterator._dlio_sizes = None
        return original_reset(iterator, *arguments, **options)

    def count(iterator: Any, batch: Any) -> int:
        sizes = getattr(iterator, "_dlio_sizes", None)
        if not sizes:
            return _samples_in(batch)
        size: int = sizes.popleft()
        if not iterator._dlio_is_stream:
            return size
        # A stream's last batch may be short.
        lengths = set(_lengths(batch))
        if len(lengths) == 1 and 0 < min(lengths) <= size:
            return min(lengths)
        return min(len(batch), size) if isinstance(batch, list) and lengths == {0} else size

    def take(iterator: Any) -> Any:
        if not feeds_steps():
            return original_take(iterator)
        if getattr(iterator, "_dlio_epoch", None) is None:  # A subclass of DataLoader has made it.
            iterator._dlio_epoch = _Epoch(_loader_number(getattr(iterator, "_dataset", None)), time.monotonic_ns())
        try:
            return iterator._dlio_epoch.take(original_take, iterator, count)
        except Exception:
            if getattr(iterator, "_dlio_sizes", None):  # The job may go on with the batch after this one.
                iterator._dlio_sizes.popleft()
            raise

    _install(module.DataLoader, "__iter__", begin)
    _install(iterator_class, "_next_index", next_index)
    _install(iterator_class, "_reset", reset)
    _install(iterator_class, "__next__", take)


def hook_tf_data(module: Any) -> None:
    iterator_class = getattr(module, "OwnedIterator", None)
    original_begin: Any = getattr(iterator_class, "__init__", None)

    def begin(iterator: Any, dataset: Any = None, *arguments: Any, **options: Any) -> None:
        start_ns = time.monotonic_ns()
        original_begin(iterator, dataset, *arguments, **options)
        if not module.context.executing_eagerly():
            if dataset is not None:
                _library.dlio_record_unseen(_UNSEEN_TF_GRAPH)
        elif dataset is not None and not _thread.is_in_loader:
            iterator._dlio_epoch = _Epoch(_loader_number(dataset), start_ns)

    def time_batches(name: str, count: Callable[[Any, Any], int]) -> None:
        original_take: Any = getattr(iterator_class, name, None)

        def take(iterator: Any) -> Any:
            epoch = vars(iterator).get("_dlio_epoch")
            if not module.context.executing_eagerly():
                _library.dlio_record_unseen(_UNSEEN_TF_GRAPH)
            elif epoch and not _thread.is_in_loader:
                return epoch.take(original_take, iterator, count)
            return original_take(iterator)

        _install(iterator_class, name, take)

    def count_optional(_: Any, optional: Any) -> int:
        return _samples_in(optional.get_value()) if optional.has_value() else 0

    _install(iterator_class, "__init__", begin)
    time_batches("_next_internal", lambda _, batch: _samples_in(batch))
    time_batches("get_next_as_optional", count_optional)
