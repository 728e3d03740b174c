"""TFRecord files of tf.Example or any other payload: plain, gzip or zlib."""

from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import suppress
from itertools import islice

import numpy as np

from dlio._native import tfrecord as kernel
from dlio._native.columns import AT, ID, LENGTH, Bytes, Ints, table
from dlio._native.paths import Paths
from dlio.errors import AmbiguousArrayError, CorruptDataError, UsageError, damaged
from dlio.formats import codecs
from dlio.formats.base import BLOCK_BYTES, DecodeTask, FileLayout, Index, Layouts, examples
from dlio.formats.choosing import USUAL_KEYS
from dlio.formats.format import Description, Format
from dlio.formats.recipe import Recipe
from dlio.formats.writer import Writer
from dlio.storage.metered_file import MeteredFile
from dlio.storage.sink import Sink
from dlio.workload.keys.dataset import DatasetKeys
from dlio.workload.loader_settings import LoaderSettings

_HEAD_BYTES = 12
_HOP_BYTES = 32 << 10  # for larger records, reading only their heads is cheaper than reading the whole file
_SIZES_AT_ONCE = 1 << 16
_USUAL_IMAGES = ("image", "image/encoded")  # as TensorFlow Datasets and TensorFlow's models name them
_MOST_FEATURES_TRIED = 1000
_TYPES = {kernel.WHOLE_RECORD: "u1", kernel.BYTES: "u1", kernel.FLOATS: "<f4", kernel.INTEGERS: "<i8"}


def _stream_of(source: MeteredFile) -> codecs.CompressedRange | None:
    """Return the compressed range of a file, or None if the file is plain."""
    head = source.read_at(0, _HEAD_BYTES).tobytes()
    try:
        kernel.scan(head, 0)
    except CorruptDataError:
        is_zlib = head[0] & 0x8F == 8 and int.from_bytes(head[:2], "big") % 31 == 0
        return codecs.sniff(head) or (codecs.CompressedRange("zlib") if is_zlib else None)
    return codecs.CompressedRange("zlib") if head[:1] == b"x" and len(head) < _HEAD_BYTES else None


def _record_bounds(data: MeteredFile | codecs.Inflated, first_end: int) -> Ints:
    """Return the bounds of all records, given the end of the first."""
    ends = [np.array([0, first_end])]
    at = first_end
    last_record_bytes = first_end
    while True:
        found = ends[0][:0]
        if last_record_bytes > _HOP_BYTES and isinstance(data, MeteredFile):
            data.progress()
            found = kernel.hop(data.reader, data.meter, data.file, at, data.size, _HOP_BYTES)
        if not len(found):
            block = data.read_at(at, BLOCK_BYTES)
            if not len(block):
                break
            found = kernel.scan(block, at)
        if not len(found):
            raise CorruptDataError(at, "the file ends inside the head of the record there")
        ends.append(found)
        last_record_bytes = int(found[-1] - (found[-2] if len(found) > 1 else at))
        at = int(found[-1])
    if at > data.size:
        raise CorruptDataError(
            at - last_record_bytes,
            f"the record there needs {last_record_bytes} bytes, and the file ends at {data.size}",
        )
    return np.concatenate(ends)


def _first_record(data: MeteredFile | codecs.Inflated) -> Bytes:
    head = data.read_at(0, _HEAD_BYTES)
    if not len(head):
        return head
    ends = kernel.scan(head, 0)
    record = data.read_at(0, int(ends[0])) if len(ends) else head
    if not len(ends) or len(record) < ends[0]:
        raise CorruptDataError(0, f"the file ends at {data.size}, inside the record there")
    return record


def _image_feature(record: Bytes, kinds: dict[str, int], path: str) -> str:
    """Return the feature of a record that holds an encoded image."""
    from dlio.formats.pixels import begins_as_image

    pieces = table(1)
    pieces[0, LENGTH] = len(record)
    images = []
    for name in islice((name for name in kinds if kinds[name] == kernel.BYTES), _MOST_FEATURES_TRIED):
        samples = table(1)
        with suppress(CorruptDataError):  # A feature of several values is no image.
            kernel.Parser(name.encode(), kernel.BYTES, False).decode(samples, pieces, record, record)
            if begins_as_image(record[samples[0, AT] :][: samples[0, LENGTH]]):
                images.append(name)
    # A damaged first image must not hide a feature whose name leaves no doubt.
    for name in _USUAL_IMAGES:
        if name in images or (not images and kinds.get(name) == kernel.BYTES):
            return name
    if len(images) == 1:
        return images[0]
    kernel.Parser(b"", kernel.WHOLE_RECORD, True).decode(table(1), pieces, record, record)
    names = tuple(sorted(images or kinds))
    raise AmbiguousArrayError(
        f"dataset.decode_images is set, and the first record of {path} has {'several images' if images else 'no image'}"
        f". Set dataset.key to one of: {', '.join(names)}.",
        names,
    )


def _choose_feature(layout: FileLayout, record: Bytes, path: str, keys: DatasetKeys) -> int:
    """Choose the feature from a file's first record. Return the bytes of the record that are not the sample."""
    pieces = table(1)
    samples = table(1)
    pieces[0, LENGTH] = len(record)
    kinds = kernel.features(record[_HEAD_BYTES:-4])
    wanted = keys.first_key
    if wanted is None and keys.decode_images and kinds:
        wanted = _image_feature(record, kinds, path)
    key = next((name for name in (USUAL_KEYS if wanted is None else (wanted,)) if name in kinds), None)
    if key is None:
        # Damage may be what hides the feature.
        kernel.Parser(b"", kernel.WHOLE_RECORD, True).decode(samples, pieces, record, record)
        if wanted is not None:
            choices = f"Set dataset.key to one of: {', '.join(sorted(kinds))}" if kinds else "Leave dataset.key unset"
            raise UsageError(f"the first record of {path} has no feature named {wanted}. {choices}.")
    kind = kernel.WHOLE_RECORD if key is None else kinds[key]
    layout.key = key
    layout.detail = ((key or "").encode(), kind)
    layout.dtype = np.dtype(_TYPES[kind])
    out = np.empty(8 * len(record), np.uint8) if kind == kernel.INTEGERS else record
    layout.decoded_bytes = len(out)
    kernel.Parser((key or "").encode(), kind, False).decode(samples, pieces, record, out)
    return len(record) - int(samples[0, LENGTH])


def _scan(source: MeteredFile, keys: DatasetKeys, recipe: Recipe | None) -> FileLayout:
    layout = FileLayout(0, stream=_stream_of(source))
    data = codecs.Inflated(source, layout.stream) if layout.stream else source
    try:
        if recipe and keys.first_key in (None, "image"):
            layout.key = "image"
            layout.detail = (b"image", kernel.BYTES)
            layout.dtype = recipe.dtype
            layout.shape = recipe.record_dims or (-1,)
            record_bytes = int(kernel.record_bytes(np.array([recipe.record_length_bytes]))[0])
            overhead = record_bytes - recipe.record_length_bytes
            if not recipe.record_length_bytes_stdev:
                layout.count = recipe.num_samples_per_file
                layout.stride = record_bytes
            elif len(ends := kernel.scan(data.read_at(0, _HEAD_BYTES), 0)):
                layout.place(_record_bounds(data, int(ends[0])))
        elif len(record := _first_record(data)):
            overhead = _choose_feature(layout, record, source.path, keys)
            layout.place(_record_bounds(data, len(record)))
    except CorruptDataError as damage:
        raise damaged(source.path, damage.offset, damage.reason, decompressed=bool(layout.stream)) from None
    if layout.count:
        layout.record_bytes = layout.stored_bytes / layout.count - overhead
    return layout


def _describe(source: MeteredFile, layout: FileLayout, keys: DatasetKeys) -> Description:
    record = _first_record(codecs.Inflated(source, layout.stream) if layout.stream else source)
    names = tuple(sorted(kernel.features(record[_HEAD_BYTES:-4])))
    key = layout.detail[0].decode() or None
    words = f"{'tf.Example' if names else 'opaque'} records; a sample is {'a feature' if key else 'a whole record'}"
    return Description(words, layout.stream.codec if layout.stream else "none", key, names)


class _Index(Index):
    """The index of TFRecord files. A kernel checks each record's checksums and finds the feature in it."""

    def __init__(self, paths: Paths, file_bytes: Ints, layouts: Layouts, settings: LoaderSettings) -> None:
        super().__init__(paths, file_bytes, layouts, settings)
        choices: dict[tuple[bytes, int], int] = examples(layouts, lambda layout: layout.detail)
        if len(choices) > 1:
            first, second = choices.values()
            raise UsageError(
                f"{paths[first]} and {paths[second]} hold their samples in different features or types. "
                "Set dataset.key to one that is alike in both, or keep them in different folders."
            )
        key, kind = next(iter(choices), (b"", kernel.WHOLE_RECORD))
        self.copies = kind == kernel.INTEGERS
        self.piece_decoder = kernel.Parser(key, kind, self.verify)

    def locate(self, samples: Ints) -> Ints:
        pieces = super().locate(samples)
        if self.copies:
            samples[:, LENGTH] = 8 * pieces[:, LENGTH]
        return pieces

    def _first_difference(self, job: DecodeTask, recipe: Recipe) -> tuple[int, int, int, int] | None:
        return kernel.compare(recipe.content, job.raw, job.pieces, job.samples, recipe.sizes(job.samples[:, ID]))


class _Writer(Writer):
    """Writes each sample as a tf.Example with the features `image` and `size`."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        if recipe.record_length_bytes > 2**31 - 128:
            raise UsageError(
                "a tf.Example holds less than 2 GiB. Lower dataset.record_length_bytes, or use npz or hdf5."
            )

    def file_bytes(self, record_bytes: float) -> float:
        return self.recipe.num_samples_per_file * int(kernel.record_bytes(np.array([round(record_bytes)]))[0])

    def _sizes(self, file: int, rows: range) -> Iterator[tuple[int, Ints]]:
        base = file * self.recipe.num_samples_per_file
        for first in range(base + rows.start, base + rows.stop, _SIZES_AT_ONCE):
            yield first, self.recipe.sizes(np.arange(first, min(first + _SIZES_AT_ONCE, base + rows.stop)))

    def blocks(self, file: int, rows: range) -> Iterator[Bytes]:
        scratch = np.empty(BLOCK_BYTES, np.uint8)
        for first, sizes in self._sizes(file, rows):
            encoder = kernel.RecordEncoder(self.recipe.content, first, sizes)
            while length := encoder.pack(scratch):
                yield scratch[:length]

    def write(self, sink: Sink, file: int, rows: range, pool: Executor | None) -> int:
        recipe = self.recipe
        if recipe.compression != "none":
            codecs.write_compressed(sink, self.blocks(file, rows), recipe.compression, recipe.compression_level, pool)
            return 0
        sink.seek(sum(int(kernel.record_bytes(sizes).sum()) for _, sizes in self._sizes(file, range(rows.start))))
        for block in self.blocks(file, rows):
            sink.write(block)
        return 0


FORMAT = Format("TFRecord", "stream", ("gzip", "zlib"), _scan, _Index, _Writer, _describe, keys_share_pieces=True)
