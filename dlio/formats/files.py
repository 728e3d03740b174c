"""Any files. A file is one sample, and that is its bytes. Nothing is unpickled."""

from concurrent.futures import Executor
from dataclasses import replace

import numpy as np

from dlio._native.columns import FILE, LENGTH, SAMPLE, Ints, table
from dlio._native.containers import ImageChecker
from dlio._native.paths import Paths
from dlio.formats.base import FileLayout, Index, Layouts, packed
from dlio.formats.format import Description, Format
from dlio.formats.recipe import Recipe
from dlio.formats.writer import Writer
from dlio.storage.metered_file import MeteredFile
from dlio.storage.sink import Sink
from dlio.workload.keys.dataset import DatasetKeys
from dlio.workload.loader_settings import LoaderSettings

_GENERATED_SUFFIX = ".raw"


def _scan(source: MeteredFile, keys: DatasetKeys, recipe: Recipe | None) -> FileLayout:
    layout = FileLayout(1, 0, source.size, record_bytes=source.size)
    if recipe:
        layout.dtype = recipe.dtype
        layout.shape = recipe.record_dims or (-1,)
    return layout


def _describe(source: MeteredFile, layout: FileLayout, keys: DatasetKeys) -> Description:
    return Description("a sample a file, as its bytes")


class WholeFileIndex(Index):
    """A sample is a whole file, so one layout can serve files of any sizes."""

    one_a_file = True
    one_range = False

    def __init__(self, paths: Paths, file_bytes: Ints, layouts: Layouts, settings: LoaderSettings) -> None:
        if len(layouts) == 1:
            mean = float(file_bytes.mean())
            layouts = packed([replace(layouts[0], stride=round(mean), record_bytes=mean)])
        super().__init__(paths, file_bytes, layouts, settings)

    def own_bytes(self) -> float:
        return float(self.file_bytes.mean())

    def sample_sizes(self, layout: FileLayout) -> Ints:
        return self.file_bytes if len(self.layouts) == 1 else super().sample_sizes(layout)

    def locate(self, samples: Ints) -> Ints:
        pieces = table(len(samples))
        pieces[:, FILE] = samples[:, FILE]
        pieces[:, SAMPLE] = np.arange(len(samples))
        pieces[:, LENGTH] = self.file_bytes[samples[:, FILE]]
        return pieces


def _index(paths: Paths, file_bytes: Ints, layouts: Layouts, settings: LoaderSettings) -> Index:
    """Among pictures of several kinds, a JPEG or a PNG is checked as it is among its like."""
    index = WholeFileIndex(paths, file_bytes, layouts, settings)
    if index.verify and not paths[0].endswith(_GENERATED_SUFFIX):  # Random bytes may begin as a JPEG does.
        index.piece_decoder = ImageChecker(checksums=True, any_file=True)
    return index


class _Writer(Writer):
    """Writes each sample as a file, with nothing around it."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self.suffix = _GENERATED_SUFFIX

    def file_bytes(self, record_bytes: float) -> float:
        return record_bytes

    def write(self, sink: Sink, file: int, rows: range, pool: Executor | None) -> int:
        for block in self.blocks(file, rows):
            sink.write(block)
        return 0


FORMAT = Format("a folder of files", "indexed", (), _scan, _index, _Writer, _describe, scans_one=lambda _: True)
