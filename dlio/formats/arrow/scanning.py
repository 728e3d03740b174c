"""Scans an Arrow file by the metadata of its batches. Rows of varying size are located, or else decoded."""

from array import array
from functools import partial
from itertools import compress

import numpy as np

from dlio._native.columns import LENGTH
from dlio.errors import UsageError
from dlio.formats.arrow.batches import SelectedBatches, grouped
from dlio.formats.arrow.groups import BatchGroups, ranges_of, requests_for
from dlio.formats.arrow.locating import by_locating
from dlio.formats.arrow.messages import CODECS, IpcFile
from dlio.formats.arrow.schema import NodePath, Schema
from dlio.formats.base import FileLayout
from dlio.formats.format import Description
from dlio.formats.recipe import Recipe
from dlio.formats.tables.groups import narrowed
from dlio.formats.tables.layouts import description_of, layout_of
from dlio.formats.tables.leaves import Leaf
from dlio.formats.tables.measuring import Measured, by_decoding
from dlio.storage.metered_file import MeteredFile
from dlio.workload.keys.dataset import DatasetKeys


def _schema(file: IpcFile) -> Schema:
    with file.parsing(0):
        return Schema(file.schema, file.schema_table)


def _groups(file: IpcFile, schema: Schema, leaves: tuple[Leaf, ...], paths: tuple[NodePath, ...]) -> BatchGroups:
    batches = SelectedBatches(file, schema.nodes, paths)
    words = array("Q")
    first_words = [0]
    first_rows = [0]
    read_bytes = request_count = batch_count = codec = 0
    for group in grouped(batches):
        requests = requests_for(ranges_of(group))
        read_bytes += int(requests[:, LENGTH].sum())
        request_count += len(requests)
        rows = [batch.rows for batch in group if batch.dictionary is None]
        batch_count += len(rows)
        first_rows.append(first_rows[-1] + sum(rows))
        for batch in group:
            codec = max(codec, batch.codec)
            words.extend(batch.words())
        first_words.append(len(words))
    return BatchGroups(
        leaves=leaves,
        first_rows=np.array(first_rows, np.int64),
        read_bytes=read_bytes,
        request_count=request_count,
        passed_over_bytes=batches.passed_over_bytes,
        codec=CODECS[codec],
        damage=(),
        file_bytes=file.source.size,
        batch_count=batch_count,
        paths=paths,
        words=narrowed(np.frombuffer(words, np.uint64)),
        first_words=narrowed(np.array(first_words)),
    )


def _measure(file: IpcFile, schema: Schema, stated: list[Leaf], wanted: list[bool]) -> Measured | None:
    leaves = tuple(compress(stated, wanted))
    paths = tuple(compress(schema.paths, wanted))
    for leaf, path in zip(leaves, paths, strict=True):
        if path[-1].kind == "unread":
            raise UsageError(
                f"the column {leaf.name} of {file.source.path} has unions, list views, run-end encoding or a "
                "dictionary of nested values, which dlio does not read. Set dataset.key to another column."
            )
    groups = _groups(file, schema, leaves, paths)
    if not groups.batch_count:
        return None
    return by_locating(file, groups) or by_decoding(file.source, groups)


def scan(source: MeteredFile, keys: DatasetKeys, recipe: Recipe | None) -> FileLayout:
    file = IpcFile(source)
    schema = _schema(file)
    layout = layout_of(source, keys, recipe, schema.leaves, partial(_measure, file, schema))
    if not file.is_closed:
        layout.notes += ("An Arrow stream lacks its end marker. If its writer was interrupted, rows are missing.",)
    return layout


def describe(source: MeteredFile, layout: FileLayout, keys: DatasetKeys) -> Description:
    file = IpcFile(source)
    groups: BatchGroups = layout.detail
    words = f"the {file.form} form, with record batches of {layout.count / groups.batch_count:,.0f} rows on average"
    return description_of(layout, keys, words, _schema(file).leaves)
