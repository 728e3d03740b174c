"""What a thread does with a job's bytes once they have been read: check, decode images, and resize."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from dlio._native.columns import AT, BUFFER, FILE, ID, IMAGE_WIDTH, LENGTH, OFFSET, ROW, SAMPLE, Bytes, Ints
from dlio._native.copying import resize
from dlio._native.decoding import PieceDecoder
from dlio.errors import CorruptDataError, DamagedError, DlioError, damaged
from dlio.formats.base import DecodeTask
from dlio.pipeline.delivery import pipeline_decodes_images
from dlio.pipeline.epoch_context import EpochContext
from dlio.storage.engines.pread import Engine
from dlio.workload.loader_settings import resized_bytes

OnDamage = Callable[[Ints, DlioError], None]  # It is given the ids of damaged samples.

_ASSUMED_EXPANSION = 10  # A decoded photograph is about so many times as large as its JPEG.
_NO_PIXELS = np.empty((0, 0, 3), np.uint8)


def decodes_apart(context: EpochContext, engine: Engine) -> bool:
    """Return whether `computation_threads` do the decoding.

    A checksum alone costs less than handing it to another thread. So the thread that read computes it, unless more than
    `computation_threads` would then do so at once.
    """
    reader = context.settings.reader
    if not reader.computation_threads:
        return False
    checksum_only = not (context.index.copies or context.settings.dataset.decode_images or reader.verify == "content")
    return not checksum_only or reader.computation_threads < engine.threads_at_once()


class JobOutput(NamedTuple):
    """Where the samples of one job go, if they do not stay where the format put them."""

    buffers: dict[int, Bytes]  # of the window, by serial number. A buffer of decoded images is added here.
    serial: int  # for that buffer
    places: Ints | None  # of each sample in `resized`
    resized: Bytes


class JobDecoder:
    """Decodes the jobs of one key, on any thread. Damage is an error, unless there is an `on_damage` to take it."""

    def __init__(self, context: EpochContext, on_damage: OnDamage | None, *, is_first_key: bool) -> None:
        self._index = context.index
        self._pool = context.pool
        self._on_damage = on_damage
        self._damaged_groups = context.damaged_groups
        self._is_first_key = is_first_key
        self._recipe = context.recipe if context.settings.reader.verify == "content" and is_first_key else None
        self.decodes_images = pipeline_decodes_images(context.index, context.settings)
        self.resized_bytes = resized_bytes(context.settings) if is_first_key else 0
        # How many times larger the decoded images were in the latest job. No index knows their sizes.
        self.expansion: float = _ASSUMED_EXPANSION if self.decodes_images and not self.resized_bytes else 0

    def native_decoder(self) -> PieceDecoder | None:
        """Return a kernel that does all of `decode` for sound samples, if there is one."""
        return None if self._recipe or self.resized_bytes or self.decodes_images else self._index.native_decoder()

    def decode(self, job: DecodeTask, output: JobOutput | None) -> None:
        if self._on_damage:
            self._decode_past_damage(job, self._on_damage)
        else:
            try:
                self._decode_by_format(job)
            except CorruptDataError as error:
                raise self._index.blame(job, error) from None
        if output is None:
            return
        data = self._decode_images(job) if self.decodes_images else job.out
        if output.places is not None:
            resize(data, job.samples, output.places, output.resized, self.resized_bytes)
        else:
            output.buffers[output.serial] = data
            job.samples[:, BUFFER] = output.serial

    def _decode_by_format(self, job: DecodeTask) -> None:
        if self._recipe:
            self._index.decode_generated(job, self._recipe)
        else:
            self._index.decode(job)

    def _damage_of_groups(self, pieces: Ints) -> DlioError | None:
        """Return the error of a damaged row group that one of the pieces lies in."""
        for file, groups in list((self._damaged_groups or {}).items()):
            offsets = pieces[pieces[:, FILE] == file, OFFSET]
            for (start, end), error in list(groups.items()):
                if ((start <= offsets) & (offsets < end)).any():
                    return error
        return None

    def _damage_in(self, job: DecodeTask) -> DlioError | None:
        """Decode a job. If it is damaged, leave its table as it was, and return the error."""
        if damage := self._damage_of_groups(job.pieces):
            return damage
        located = job.samples.copy()
        try:
            self._decode_by_format(job)
        except CorruptDataError as error:
            damage = self._index.blame(job, error)
        except DamagedError as error:
            # A checksum of a whole file does not tell which of several samples is damaged.
            if (self._index.counts[job.samples[:, FILE]] != 1).any():
                raise
            damage = error
        else:
            return None
        job.samples[:] = located
        return damage

    def _decode_past_damage(self, job: DecodeTask, on_damage: OnDamage) -> None:
        """Decode a job, and if that fails, each sample by itself. Samples that share a piece stay together."""
        if not self._damage_in(job):
            return
        rows = job.pieces[:, SAMPLE] - job.pieces[0, SAMPLE]
        starts = np.flatnonzero(np.diff(rows, prepend=-1))
        cuts = [*zip(starts.tolist(), rows[starts].tolist(), strict=True), (len(job.pieces), len(job.samples))]
        for (piece, row), (piece_end, row_end) in pairwise(cuts):
            part = job._replace(samples=job.samples[row:row_end], pieces=job.pieces[piece:piece_end])
            if damage := self._damage_in(part):
                on_damage(part.samples[:, ID], damage)
                part.samples[:, AT] = 0
                part.samples[:, LENGTH] = 0

    def _damaged_image(self, job: DecodeTask, number: int, error: CorruptDataError) -> None:
        """Raise the error of one sample, or give it to `on_damage`."""
        sample = job.samples[number].tolist()
        piece = job.pieces[np.searchsorted(job.pieces[:, SAMPLE] - job.pieces[0, SAMPLE], number, "right") - 1]
        reason = f"its sample {sample[ROW]} is no sound image: {error.reason}"
        path = self._index.paths[sample[FILE]]
        damage = damaged(path, int(piece[OFFSET]), reason, decompressed=self._index.stream_compressed)
        if not self._on_damage:
            raise damage from None
        self._on_damage(job.samples[number : number + 1, ID], damage)

    def _pixels(self, job: DecodeTask, number: int, encoded: Bytes) -> Bytes:
        """Return one sample as an image. A further key that holds no image stays bytes."""
        from dlio.formats import pixels

        if not self._is_first_key and not pixels.begins_as_image(encoded):
            return encoded
        try:
            return pixels.decode_image(encoded)
        except CorruptDataError as error:
            self._damaged_image(job, number, error)
        return _NO_PIXELS

    def _decode_images(self, job: DecodeTask) -> Bytes:
        """Return a buffer with the pixels of all the job's samples, and point its table there.

        A JPEG's header gives its size, so it is decoded into that buffer. Any other image is decoded first, and copied.
        """
        from dlio.formats import pixels

        samples = job.samples
        encoded = [job.out[at : at + length] for at, length in samples[:, [AT, LENGTH]].tolist()]
        decoded: dict[int, Bytes] = {}
        shapes: list[tuple[int, ...]] = []
        for number, image in enumerate(encoded):
            shape = pixels.jpeg_shape(image)
            if not shape:
                decoded[number] = self._pixels(job, number, image)
            shapes.append(shape or decoded[number].shape)
        lengths = np.array(list(map(math.prod, shapes)), np.int64)
        starts = np.cumsum(lengths) - lengths
        data = self._pool.take(int(lengths.sum()))
        for number, (start, length) in enumerate(zip(starts.tolist(), lengths.tolist(), strict=True)):
            place = data[start : start + length].reshape(shapes[number])
            if number in decoded:
                place[...] = decoded.pop(number)
                continue
            try:
                pixels.decode_jpeg_into(encoded[number], place)
            except CorruptDataError as error:
                self._damaged_image(job, number, error)
                lengths[number] = 0
        if self.expansion:
            self.expansion = max(1, len(data) / max(1, int(samples[:, LENGTH].sum())))
        samples[:, AT] = starts
        samples[:, LENGTH] = lengths
        samples[:, IMAGE_WIDTH] = [shape[1] if len(shape) == 3 else 0 for shape in shapes]
        return data
