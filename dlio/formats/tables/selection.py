"""Chooses the leaves that a sample consists of."""

from collections.abc import Collection, Sequence
from itertools import accumulate

from dlio.errors import AmbiguousArrayError
from dlio.formats.tables.leaves import Leaf
from dlio.workload.keys.dataset import DatasetKeys
from dlio.workload.keys.parquet import expand_columns

_MOST_LISTED = 20


def wanted_names(keys: DatasetKeys) -> Collection[str] | None:
    """Return the columns that a workload reads, or None for all."""
    if keys.first_key:
        return [keys.first_key]
    return dict.fromkeys(column.name for column in expand_columns(keys.parquet.columns) if column.read) or None


def selected(leaf: str, wanted: Collection[str] | None) -> bool:
    """Return whether a leaf is wanted. The name of a nested column selects all of its members."""
    return wanted is None or any(name in wanted for name in accumulate(leaf.split("."), "{}.{}".format))


def _is_wanted(leaf: Leaf, wanted: Collection[str] | None) -> bool:
    if leaf.content == "media_path":
        return leaf.name in (wanted or ())
    # A column of nulls may stand for a struct that other files have.
    return selected(leaf.name, wanted) or (leaf.is_null and any(selected(name, [leaf.name]) for name in wanted or ()))


def _ask(problem: str, leaves: Sequence[Leaf]) -> AmbiguousArrayError:
    names = tuple(leaf.column for leaf in leaves)
    more = ", ..." if len(names) > _MOST_LISTED else ""
    return AmbiguousArrayError(f"{problem}: {', '.join(names[:_MOST_LISTED])}{more}.", names)


def _image_leaf(path: str, leaves: list[Leaf]) -> Leaf:
    images = [leaf for leaf in leaves if leaf.content in ("binary", "media")]
    if len(images) != 1:
        count = "several binary columns" if images else "no binary column"
        raise _ask(f"{path} has {count} for dataset.decode_images. Set dataset.key to one of", images or leaves)
    return images[0]


def select(path: str, leaves: list[Leaf], keys: DatasetKeys) -> list[bool]:
    """Return whether each leaf of a file is read."""
    wanted = wanted_names(keys)
    for name in wanted or ():
        if not any(_is_wanted(leaf, [name]) for leaf in leaves):
            key = "dataset.key" if keys.first_key else "dataset.parquet.columns"
            raise _ask(f"{path} has no column {name}. Give {key} names from", leaves)
    flags = [_is_wanted(leaf, wanted) for leaf in leaves]
    if keys.decode_images and (not keys.first_key or sum(flags) > 1):
        image = _image_leaf(path, [leaf for leaf, flag in zip(leaves, flags, strict=True) if flag])
        return [leaf is image for leaf in leaves]
    return flags
