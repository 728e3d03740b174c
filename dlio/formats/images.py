"""Code that JPEG and PNG share. A file is one sample: its bytes, or the pixels that are decoded from them."""

import io
import math
from abc import abstractmethod
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import suppress
from functools import partial
from typing import TypeVar

import numpy as np

from dlio._native.columns import AT, FILE, LENGTH, Bytes, Ints
from dlio._native.containers import ImageChecker
from dlio._native.decoding import PieceDecoder
from dlio._native.paths import Paths
from dlio.errors import CorruptDataError, UsageError, damaged
from dlio.formats.base import DecodeTask, FileLayout, Layouts, first_difference
from dlio.formats.files import WholeFileIndex
from dlio.formats.format import Description, Format
from dlio.formats.pixels import decode_into, jpeg_shape, opened, pillow_reason, without_metadata
from dlio.formats.recipe import SMALLEST_IMAGE_BYTES, Recipe
from dlio.formats.writer import Writer
from dlio.storage.metered_file import MeteredFile
from dlio.storage.sink import Sink
from dlio.workload.keys.dataset import DatasetKeys
from dlio.workload.loader_settings import LoaderSettings

T = TypeVar("T")

_LARGEST_BYTES = 1 << 30  # an image is put together in memory
_LONGEST_SIDE = 65_500  # the limit of libjpeg
_HEAD_BYTES = (4 << 10, 128 << 10)  # without and with the metadata of a camera


def _from_head(source: MeteredFile, parse: Callable[[Bytes], T]) -> T:
    """Return what `parse` makes of an image's header. That of most images lies in their first bytes."""
    for length in (*_HEAD_BYTES, source.size):
        head = source.read_at(0, length)
        try:
            return parse(head)
        except Exception as error:  # Pillow raises errors of many types.
            reason = pillow_reason(error)
    raise CorruptDataError(0, reason)


def _dimensions(head: Bytes) -> tuple[int, int, str]:
    """Return an image's height, width and mode."""
    image = opened(io.BytesIO(without_metadata(head.tobytes())))
    return image.height, image.width, image.mode


def _shape(head: Bytes) -> tuple[int, int, int]:
    return jpeg_shape(head) or (*_dimensions(head)[:2], 3)


def _scan(source: MeteredFile, keys: DatasetKeys, recipe: Recipe | None) -> FileLayout:
    layout = FileLayout(1, 0, source.size, record_bytes=source.size)
    if keys.decode_images:
        layout.shape = (0, 0, 3)
        with suppress(CorruptDataError):  # Decoding finds it again, and then stops or skips as reader.on_error says.
            layout.shape = _from_head(source, _shape)
        layout.decoded_bytes = math.prod(layout.shape)
    return layout


def _describe(source: MeteredFile, layout: FileLayout, keys: DatasetKeys) -> Description:
    try:
        height, width, mode = _from_head(source, _dimensions)
    except CorruptDataError as error:
        raise damaged(source.path, error.offset, error.reason) from None
    return Description(f"an image a file; the first has {width} x {height} pixels, in mode {mode}")


class ImageWriter(Writer):
    """Writes images of an exact file size, with as many pixels as fit. The bytes left over become a comment."""

    channels: tuple[int, ...]  # the counts of channels that the format allows

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        dims = recipe.record_dims
        size = recipe.record_length_bytes
        if dims and (len(dims) not in (2, 3) or (*dims, 1)[2] not in self.channels or max(dims) > _LONGEST_SIDE):
            raise UsageError(
                f"dataset.record_dims is {list(dims)}. For {recipe.format}, give [height, width] or [height, width, "
                f"channels], with sides of up to {_LONGEST_SIDE:,} and one of {list(self.channels)} channels."
            )
        if size > _LARGEST_BYTES or (size < SMALLEST_IMAGE_BYTES and not dims):
            raise UsageError(
                f"a generated image has from {SMALLEST_IMAGE_BYTES} bytes to 1 GiB, not {size:,}. "
                "Change dataset.record_length_bytes, or use npy."
            )

    @abstractmethod
    def image(self, file: int) -> Bytes:
        """Return the whole of a file."""

    def noise(self, file: int, size: int) -> Bytes:
        data = np.empty(size, np.uint8)
        self.recipe.content.fill(data, file, 0, size)
        return data

    def file_bytes(self, record_bytes: float) -> float:
        return record_bytes + SMALLEST_IMAGE_BYTES if self.recipe.record_dims else record_bytes

    def write(self, sink: Sink, file: int, rows: range, pool: Executor | None) -> int:
        sink.write(self.image(file))
        return 0


def nearly_square(cells: int, row_overhead: int = 0) -> tuple[int, int]:
    """Return the height and width, from square to about 4:3, that use the most of `cells`.

    Each row takes `row_overhead` cells more than its width.
    """
    side = max(1, math.isqrt(cells) - row_overhead)
    widths = np.arange(side, side + side // 6 + 1)
    width = int(widths[np.argmin(cells % (widths + row_overhead))])
    return cells // (width + row_overhead), width


class _Index(WholeFileIndex):
    """The index of images, which knows the size of each that is to be decoded."""

    decodes_images = True

    def __init__(
        self,
        writer: Callable[[Recipe], ImageWriter],
        paths: Paths,
        file_bytes: Ints,
        layouts: Layouts,
        settings: LoaderSettings,
    ) -> None:
        super().__init__(paths, file_bytes, layouts, settings)
        self._writer = writer
        self.copies = settings.dataset.decode_images
        self._decoded_bytes = self.column("decoded_bytes")
        self.piece_decoder = ImageChecker(self.verify)
        if self.copies:
            self._widths = self.column(lambda layout: layout.shape[1])

    def locate(self, samples: Ints) -> Ints:
        if self.copies:
            samples[:, LENGTH] = self._decoded_bytes[samples[:, FILE]]
        return super().locate(samples)

    def native_decoder(self) -> PieceDecoder | None:
        return None if self.copies else self.piece_decoder

    def decode(self, job: DecodeTask) -> None:
        if not self.copies:
            super().decode(job)
            return
        super().decode(job._replace(samples=job.samples.copy()))
        widths = self._widths[job.samples[:, FILE]].tolist()
        for row, (sample, piece) in enumerate(zip(job.samples.tolist(), job.pieces.tolist(), strict=True)):
            encoded = job.raw[piece[AT] : piece[AT] + piece[LENGTH]]
            pixels = job.out[sample[AT] : sample[AT] + sample[LENGTH]].reshape(-1, max(widths[row], 1), 3)
            try:
                decode_into(encoded, pixels)
            except CorruptDataError as error:
                raise CorruptDataError(0, error.reason, row) from None

    def _first_difference(self, job: DecodeTask, recipe: Recipe) -> tuple[int, int, int, int] | None:
        writer = self._writer(recipe)
        for row, (file, at, length, *_) in enumerate(job.pieces.tolist()):
            if found := first_difference(job.raw[at : at + length], writer.image(file)):
                return row, *found
        return None


def image_format(title: str, writer: Callable[[Recipe], ImageWriter]) -> Format:
    def scans_one(keys: DatasetKeys) -> bool:
        return not keys.decode_images

    return Format(title, "indexed", (), _scan, partial(_Index, writer), writer, _describe, scans_one=scans_one)
