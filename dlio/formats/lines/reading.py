"""The index that delivers lines."""

import numpy as np

from dlio._native import lines as kernel
from dlio._native.columns import AT, FILE, LENGTH, Bytes, Ints
from dlio._native.paths import Paths
from dlio.formats.base import DecodeTask, Index, Layouts
from dlio.formats.lines.scanning import UTF_8
from dlio.formats.lines.writing import LineStyle
from dlio.formats.recipe import Recipe
from dlio.workload.loader_settings import LoaderSettings


class LineIndex(Index):
    """A piece is a line with its end and the blank lines after it. It is copied only if some file is not UTF-8."""

    def __init__(
        self, style: LineStyle, paths: Paths, file_bytes: Ints, layouts: Layouts, settings: LoaderSettings
    ) -> None:
        super().__init__(paths, file_bytes, layouts, settings)
        self._style = style
        self._encodings = self.column("detail.encoding")
        self._transcodes = bool((self._encodings != UTF_8).any())
        self.copies = self._transcodes

    def decoded_bytes(self) -> float:
        return self._room(np.array([round(self.stored_bytes())])).item() if self.copies else 0

    def _room(self, stored_bytes: Ints) -> Ints:
        """Return the most that the samples of such pieces can take."""
        return stored_bytes * kernel.MOST_GROWTH if self._transcodes else stored_bytes

    def locate(self, samples: Ints) -> Ints:
        pieces = super().locate(samples)
        if self.copies:
            samples[:, LENGTH] = self._room(pieces[:, LENGTH])
        return pieces

    def decode(self, job: DecodeTask) -> None:
        encodings = self._encodings[job.pieces[:, FILE]]
        text = job.raw
        lines = kernel.trimmed(text, job.pieces, encodings)
        if self._transcodes:
            text, lines = kernel.as_utf8(text, lines, encodings)
        self._deliver(job, text, lines)

    def _deliver(self, job: DecodeTask, text: Bytes, lines: Ints) -> None:
        """Make the samples from their lines, which are in UTF-8."""
        if self.copies:
            kernel.copy(text, lines, job.samples, job.out)
        else:
            job.samples[:, AT] = lines[:, AT]
            job.samples[:, LENGTH] = lines[:, LENGTH]

    def _first_difference(self, job: DecodeTask, recipe: Recipe) -> tuple[int, int, int, int] | None:
        strides = self._style.strides(recipe, job.samples[:, FILE])
        return self._style.encoder(recipe).compare(job.raw, job.pieces, job.samples, strides)
