"""Plain text: a sample is a line that is not blank."""

from functools import partial

from dlio.formats.base import FileLayout
from dlio.formats.format import Description, Format
from dlio.formats.lines.reading import LineIndex
from dlio.formats.lines.scanning import describe_lines, scan_lines
from dlio.formats.lines.writing import COMPRESSIONS, LineStyle, LineWriter
from dlio.formats.recipe import Recipe
from dlio.storage.metered_file import MeteredFile
from dlio.workload.keys.dataset import DatasetKeys

_STYLE = LineStyle(".txt")


def _scan(source: MeteredFile, keys: DatasetKeys, recipe: Recipe | None) -> FileLayout:
    return _STYLE.layout(source, recipe) if recipe else scan_lines(source)


def _describe(source: MeteredFile, layout: FileLayout, keys: DatasetKeys) -> Description:
    return describe_lines(layout, "lines of text")


FORMAT = Format(
    "Text", "stream", COMPRESSIONS, _scan, partial(LineIndex, _STYLE), partial(LineWriter, _STYLE), _describe
)
