"""`stream` access through a real tf.data pipeline: interleave, shuffle, batch, parse and prefetch."""

import re
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np
import tensorflow as tf

from dlio._native import tfrecord as kernel
from dlio._native.columns import Bytes
from dlio.dataset.order import Sampler
from dlio.errors import DlioError
from dlio.formats.base import BLOCK_BYTES, Index
from dlio.pipeline.frameworks.checks import refusal
from dlio.pipeline.frameworks.epoch import Batches, FrameworkBatch
from dlio.pipeline.frameworks.library_readers import LibraryReader, sample_bytes
from dlio.workload.loader_settings import LoaderSettings, resized_bytes

_COMPRESSIONS = {None: "", "gzip": "GZIP", "zlib": "ZLIB"}


class TfData:
    """Builds and runs a tf.data pipeline. It reads through `library`, or with TFRecordDataset if that is None."""

    def __init__(self, index: Index, settings: LoaderSettings, library: LibraryReader | None) -> None:
        self._index = index
        self._reader = settings.reader
        self._library = library
        self._resized = resized_bytes(settings)
        self._failures: list[DlioError] = []
        self._first = next(layout for layout in index.layouts if layout.count)
        for file, layout in enumerate(() if library else index.layouts):
            if layout.stream and layout.stream.codec not in _COMPRESSIONS:
                raise refusal(f"TFRecordDataset has no {layout.stream.codec}, which {index.paths[file]} needs")

    def _records(self, files: list[int]) -> Any:
        """Return the function for `interleave` that maps a position in `files` to that file's records."""
        streams = (self._index.layout(file).stream for file in files)
        compressions = tf.constant([_COMPRESSIONS[stream.codec if stream else None] for stream in streams])
        paths = tf.constant([self._index.paths[file].encode(errors="surrogateescape") for file in files])

        def records(place: Any, file: Any, start: Any, stop: Any) -> Any:
            if self._index.paths.checked:
                stop = tf.reshape(tf.numpy_function(self._checked_stop, [file, stop], tf.int64), ())
            whole = tf.data.TFRecordDataset(paths[place], compressions[place], self._reader.transfer_size)
            return whole.take(stop).skip(start)

        return records

    def _checked_stop(self, file: np.int64, stop: np.int64) -> np.int64:
        """Return `stop`, or 0 if the file has changed. The error is then stored for `_take` to raise."""
        try:
            self._index.paths.check(int(file))
        except DlioError as error:
            self._failures.append(error)
            return np.int64(0)
        return stop

    def _blocks(self, file: int, start: int, stop: int) -> Iterator[Bytes]:
        """Yield the rows of a file in blocks.

        An error is stored for `_take` to raise, because TensorFlow would log one that is raised here, and change its
        type.
        """
        assert self._library
        step = max(1, BLOCK_BYTES // sample_bytes(self._index.layout(int(file))))
        file = int(file)
        try:
            with ExitStack() as stack:
                array = self._library.open(file, stack)
                for row in range(start, stop, step):
                    yield self._library.rows(file, array, row, min(row + step, stop))
        except DlioError as error:
            self._failures.append(error)

    def _rows(self, _place: Any, file: Any, start: Any, stop: Any) -> Any:
        block = tf.TensorSpec((None, None), tf.uint8)
        return tf.data.Dataset.from_generator(self._blocks, args=(file, start, stop), output_signature=block).unbatch()

    def _parse(self, batch: Any) -> tuple[Any, Any, Any]:
        """Return the samples, their count and their bytes."""
        count = batch.nrows() if isinstance(batch, tf.RaggedTensor) else tf.shape(batch, tf.int64)[0]
        key, kind = (b"", kernel.WHOLE_RECORD) if self._library else self._first.detail
        if key:
            name = key.decode()
            numbers = {kernel.FLOATS: tf.float32, kernel.INTEGERS: tf.int64}.get(kind)
            feature = tf.io.RaggedFeature(numbers) if numbers else tf.io.FixedLenFeature((), tf.string)
            batch = tf.io.parse_example(batch, {name: feature})[name]
        if self._resized:
            batch = _cut_or_padded(batch, self._resized)
        if batch.dtype == tf.string:
            size = tf.reduce_sum(tf.cast(tf.strings.length(batch), tf.int64))
        else:
            size = tf.size(batch, out_type=tf.int64) * batch.dtype.size
        if self._reader.preprocess_time:
            count = tf.numpy_function(self._preprocess, [count], tf.int64)
        return batch, count, size

    def _preprocess(self, count: np.int64) -> np.int64:
        time.sleep(float(count * self._reader.preprocess_time))
        return count

    def _pipeline(self, sampler: Sampler) -> Any:
        reader = self._reader
        runs = np.concatenate(list(sampler.runs()))
        files = runs[:, 0]
        firsts = self._index.first_ids(runs[:, 0])
        parts = tf.data.Dataset.from_tensor_slices((np.arange(len(runs)), files, *(runs[:, 1:].T - firsts)))
        width = reader.interleave_files or reader.read_threads
        read = self._rows if self._library else self._records(files.tolist())
        data = parts.interleave(_without_autograph(read), width, num_parallel_calls=min(reader.read_threads, width))
        if sampler.shuffle_key is not None:
            data = data.shuffle(min(reader.shuffle_size, sampler.dealt), sampler.shuffle_key % 2**31)
        data = data.take(sampler.size)
        ragged = self._library and not self._library.uniform
        data = data.ragged_batch(reader.batch_size) if ragged else data.batch(reader.batch_size)
        data = data.map(_without_autograph(self._parse), reader.computation_threads or reader.read_threads)
        options = tf.data.Options()
        options.autotune.enabled = False  # autotuning would override the workload's threads and buffers
        # The default pool has one thread for each core. Emulated preprocessing sleeps, so it needs more threads.
        if reader.preprocess_time:
            options.threading.private_threadpool_size = width + (reader.computation_threads or reader.read_threads)
        return data.prefetch(max(reader.prefetch_size, 1)).with_options(options)

    def load(self, sampler: Sampler) -> Batches:
        """Return an epoch's batches. The pipeline is traced at once, before the epoch's clock starts."""
        return self._take(self._pipeline(sampler) if sampler.size else ())

    def _take(self, pipeline: Any) -> Batches:
        batches = iter(pipeline)
        try:
            for data, count, size in batches:
                if self._failures:
                    break
                yield FrameworkBatch(data, int(count), int(size))
        except tf.errors.OpError as error:
            traceback.clear_frames(error.__traceback__)  # the frames hold the iterator, which keeps its files open
            reason = re.sub(r"\{\{.*?\}\}|\[\[.*?\]\]|\[Op:.*", "", error.message, flags=re.DOTALL)
            raise DlioError(
                f"tf.data failed: {' '.join(reason.split())}. "
                "Without reader.use_framework_loader, dlio names a file that is damaged."
            ) from None
        finally:
            del batches  # stop the reads now, even if a traceback keeps this frame alive
        if self._failures:
            raise self._failures[0]


def _cut_or_padded(batch: Any, size: int) -> Any:
    """Return a batch whose samples have `size` bytes each."""
    if batch.dtype == tf.string:
        return tf.io.decode_raw(batch, tf.uint8, fixed_length=size)
    rows = batch if isinstance(batch, tf.RaggedTensor) else tf.RaggedTensor.from_tensor(batch)
    values = rows.to_tensor(shape=(None, -(-size // batch.dtype.size)))
    return tf.reshape(tf.bitcast(values, tf.uint8), (rows.nrows(), -1))[:, :size]


def _without_autograph(function: Any) -> Any:
    """Exempt a function from AutoGraph. Ours need no rewriting, which is slow and prints warnings when it fails."""
    return tf.autograph.experimental.do_not_convert(function)
