"""NumPy's NPY: one array."""

from dlio._native.columns import Ints
from dlio._native.paths import Paths
from dlio.formats import arrays, codecs
from dlio.formats.base import FileLayout, Index, Layouts
from dlio.formats.format import Description, Format
from dlio.formats.recipe import Recipe
from dlio.formats.sample_axis import with_judged_axis
from dlio.formats.writer import ArrayWriter
from dlio.storage.metered_file import MeteredFile
from dlio.workload.keys.dataset import DatasetKeys
from dlio.workload.loader_settings import LoaderSettings


def _scan(source: MeteredFile, keys: DatasetKeys, recipe: Recipe | None) -> FileLayout:
    array = arrays.read_header(source, codecs.CompressedRange("stored"), "it")
    array = array._replace(axis=arrays.sample_axis(source.path, array.shape, None, keys, bool(recipe)))
    size = min(source.size, array.header_bytes + array.data_bytes)
    layout = arrays.layout_of(source, array, source.path, size)
    if size < source.size:
        layout.notes += ("An NPY file has more bytes after its array. As numpy.load does, dlio leaves them out.",)
    return layout


def _index(paths: Paths, file_bytes: Ints, layouts: Layouts, settings: LoaderSettings) -> Index:
    layouts = with_judged_axis(paths, layouts, settings.dataset, lambda layout: False, arrays.whole)
    scattered = any(layout.scattered for layout in layouts.kinds)
    return (arrays.ScatteredIndex if scattered else Index)(paths, file_bytes, layouts, settings)


def _describe(source: MeteredFile, layout: FileLayout, keys: DatasetKeys) -> Description:
    return Description(arrays.describe_array(layout.detail))


class _Writer(ArrayWriter):
    """Writes one array a file, with the samples on its first axis."""

    def header(self, file: int) -> bytes:
        return arrays.generated_header(self.recipe, file)


FORMAT = Format("NPY", "indexed", (), _scan, _index, _Writer, _describe)
