"""Gives the files of a dataset one type of sample, where their schemas differ only by chance.

A writer infers each shard's schema from that shard. So columns come in another order, a column without a value has the
type null, and lists are regular in one shard and not in the next.
"""

from dataclasses import dataclass, replace

import numpy as np

from dlio._native.columns import Bytes, Ints
from dlio._native.paths import Paths
from dlio.formats.base import FileLayout, Layouts, packed
from dlio.formats.limits import check_expansion
from dlio.formats.tables.groups import Groups
from dlio.formats.tables.layouts import set_sample_type
from dlio.formats.tables.leaves import Leaf
from dlio.formats.tables.selection import selected
from dlio.formats.tables.values import Values, nulls

_Schema = tuple[Leaf, ...]


@dataclass(frozen=True)
class _Rearranged(Groups):
    """The groups of a file, with the leaves of the dataset."""

    stored: Groups
    sources: tuple[int | None, ...]  # for each leaf, its number among the stored ones, or None if it is all null

    def requests(self, file: int, groups: range) -> Ints:
        return self.stored.requests(file, groups)

    def values(self, path: str, group: int, requests: Ints, raw: Bytes, *, verify: bool) -> list[Values]:
        found = self.stored.values(path, group, requests, raw, verify=verify)
        rows = self.rows_in(group)
        return [
            Values(nulls(rows * (leaf.row_bytes or 0), leaf.dtype), leaf.row_bytes or 0)
            if source is None
            else found[source]
            for leaf, source in zip(self.leaves, self.sources, strict=True)
        ]


def _typed(schema: _Schema, known: dict[str, Leaf]) -> list[Leaf]:
    """Replace each null leaf by those that other files have in its place."""
    leaves: list[Leaf] = []
    for leaf in schema:
        others = [other for name, other in known.items() if selected(name, [leaf.name])] if leaf.is_null else []
        # A null row is empty where the type has no shape, so its lists cannot be all of one length.
        leaves += [other._replace(found_shape=_any_length(other.found_shape)) for other in others] or [leaf]
    return leaves


def _any_length(shape: tuple[int, ...] | None) -> tuple[int, ...] | None:
    return shape and (-1, *shape[1:])


def _common_schemas(schemas: list[_Schema]) -> dict[_Schema, _Schema]:
    """Return the leaves that the files of each schema deliver."""
    known: dict[str, Leaf] = {}
    for leaf in (leaf for schema in schemas for leaf in schema if not leaf.is_null):
        known.setdefault(leaf.name, leaf)
    typed = {schema: _typed(schema, known) for schema in schemas}
    shapes: dict[str, set[tuple[int, ...] | None]] = {}  # by name, in the order in which the names first appear
    for leaf in (leaf for leaves in typed.values() for leaf in leaves):
        shapes.setdefault(leaf.name, set()).add(leaf.found_shape)
    places = {name: place for place, name in enumerate(shapes)}

    def common(leaves: list[Leaf]) -> _Schema:
        # A plain array may have another shape in each file. A record must have one type in all.
        alone = len(leaves) == 1 and None not in shapes[leaves[0].name]
        kept = [leaf if alone or len(shapes[leaf.name]) == 1 else leaf._replace(found_shape=None) for leaf in leaves]
        return tuple(sorted(kept, key=lambda leaf: places[leaf.name]))

    return {schema: common(leaves) for schema, leaves in typed.items()}


def _with_leaves(layout: FileLayout, leaves: _Schema) -> FileLayout:
    stored: Groups = layout.detail
    if leaves == stored.leaves:
        return layout
    layout = replace(layout, detail=replace(stored, leaves=leaves))
    set_sample_type(layout, leaves)
    if [(leaf.name, leaf.shape) for leaf in leaves] == [(leaf.name, leaf.shape) for leaf in stored.leaves]:
        return layout
    numbers = {leaf.name: number for number, leaf in enumerate(stored.leaves) if not leaf.is_null}
    sources = tuple(numbers.get(leaf.name) for leaf in leaves)
    totals = stored.read_bytes, stored.request_count, stored.passed_over_bytes
    layout.detail = _Rearranged(leaves, stored.first_rows, *totals, stored.codec, stored.damage, stored, sources)
    added_bytes = sum(leaf.row_bytes or 0 for leaf in leaves if leaf.name not in numbers)
    layout.record_bytes += added_bytes
    if layout.bounds is None:
        layout.stride += added_bytes
    else:
        layout.bounds = layout.bounds + added_bytes * np.arange(layout.count + 1)
    return layout


def unified(paths: Paths, file_bytes: Ints, layouts: Layouts) -> Layouts:
    """Return the layouts with their leaves in the order of the first file, and with types for the null ones."""
    schemas = list(dict.fromkeys(layout.detail.leaves for layout in layouts if layout.count))
    common = _common_schemas(schemas)
    if all(schema == leaves for schema, leaves in common.items()):
        return layouts
    changed = packed(_with_leaves(one, common[one.detail.leaves]) if one.count else one for one in layouts)
    all_bytes = int(file_bytes.sum())
    for file, layout in enumerate(changed):
        check_expansion(paths[file], layout.stored_bytes, all_bytes)
    return changed
