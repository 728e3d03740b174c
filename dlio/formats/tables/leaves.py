"""Flattens the types of a table's columns into leaves, which hold plain values."""

import functools
import math
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np

from dlio.extras import need

# `media` and `media_path` are the members of the struct {bytes, path}, in which Hugging Face keeps images and audio.
Content = Literal["numbers", "binary", "media", "media_path", "other"]


@functools.cache
def arrow() -> Any:
    """Return pyarrow, with `pyarrow.parquet` loaded."""
    package = need("pyarrow", "A Parquet or Arrow file")
    need("pyarrow.parquet", "A Parquet or Arrow file")
    return package


class Leaf(NamedTuple):
    """A column, or a member of a nested column, that holds values and no further members."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...] | None  # of one row's values as they are stored; None if the type lets rows differ in length
    content: Content = "other"
    permutation: tuple[int, ...] = ()  # of a tensor that is stored transposed: the stored axis for each of its own
    # Where the type has no shape: the one that the file's lists turn out to have. Its first axis is -1 if that varies.
    found_shape: tuple[int, ...] | None = None

    @property
    def row_bytes(self) -> int | None:
        return None if self.shape is None else math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_null(self) -> bool:
        """Whether the file has no value here, and so may not know the type."""
        return self.shape == (0,)

    @property
    def column(self) -> str:
        """The name by which a user knows it."""
        return self.name.removesuffix(".bytes") if self.content == "media" else self.name

    @property
    def sample_shape(self) -> tuple[int, ...]:
        if self.shape is None:
            return self.found_shape or (-1,)
        return tuple(self.shape[axis] for axis in self.permutation) or self.shape


def storage_type(kind: Any) -> Any:
    while isinstance(kind, arrow().BaseExtensionType):
        kind = kind.storage_type
    return kind


def is_variable_length(kind: Any) -> bool:
    return kind.num_buffers != 2 or str(kind).endswith("_view")


def _is_binary(kind: Any) -> bool:
    return str(kind) in ("binary", "large_binary", "binary_view")


def _is_media(kind: Any) -> bool:
    members = {member.name: member.type for member in kind}
    if kind.num_fields != 2 or members.keys() != {"bytes", "path"} or members["path"].num_fields:
        return False
    return _is_binary(members["bytes"]) or bool(arrow().types.is_null(members["bytes"]))


def _dtype(kind: Any) -> np.dtype[Any]:
    types = arrow().types
    if types.is_boolean(kind):
        return np.dtype(bool)
    letter = "f" if types.is_floating(kind) else "u" if types.is_unsigned_integer(kind) else "i"
    return np.dtype(f"{letter}{kind.bit_width // 8}")  # dates and times become their integer counts


def _as_tensor(leaf: Leaf, kind: Any, outer: tuple[int, ...]) -> Leaf:
    """Give a leaf the axes of its tensor type. `outer` are those of the lists around the tensor."""
    shape = (*outer, *kind.shape)
    if leaf.shape != (*outer, math.prod(kind.shape)):  # Its elements are not plain numbers.
        return leaf
    axes = (*range(len(outer)), *(len(outer) + axis for axis in kind.permutation or ()))
    return leaf._replace(shape=shape, permutation=() if list(axes) == sorted(axes) else axes)


def leaves_of(name: str, kind: Any, shape: tuple[int, ...] | None = ()) -> Iterator[Leaf]:
    """Yield the leaves of an Arrow type, in the order in which files store them."""
    pa = arrow()
    types = pa.types
    if isinstance(kind, pa.FixedShapeTensorType) and shape is not None:
        yield from (_as_tensor(leaf, kind, shape) for leaf in leaves_of(name, kind.storage_type, shape))
        return
    kind = storage_type(kind)
    if types.is_dictionary(kind):
        yield from leaves_of(name, kind.value_type, shape)
    elif types.is_struct(kind):
        for member in kind:
            for leaf in leaves_of(f"{name}.{member.name}", member.type, shape):
                content: Content = "media" if member.name == "bytes" else "media_path"
                yield leaf._replace(content=content) if _is_media(kind) else leaf
    elif kind.num_fields:
        fixed = shape is not None and types.is_fixed_size_list(kind)
        yield from leaves_of(name, kind.field(0).type, (*(shape or ()), kind.list_size) if fixed else None)
    elif types.is_null(kind):
        yield Leaf(name, np.dtype(np.uint8), (0,))
    elif is_variable_length(kind):
        yield Leaf(name, np.dtype(np.uint8), None, "binary" if _is_binary(kind) else "other")
    elif types.is_fixed_size_binary(kind) or types.is_decimal(kind) or kind.bit_width > 64:
        yield Leaf(name, np.dtype(np.uint8), None if shape is None else (*shape, kind.byte_width))
    else:
        yield Leaf(name, _dtype(kind), shape, "numbers")
