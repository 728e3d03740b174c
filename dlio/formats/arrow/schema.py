"""Says which of a batch's arrays, called nodes, make up each leaf of a schema."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from dlio.formats.arrow.flatbuffer import Table
from dlio.formats.tables.leaves import Leaf, arrow, is_variable_length, leaves_of, storage_type

Kind = Literal["null", "bool", "fixed", "binary", "view", "dictionary", "struct", "list", "fixed_list", "unread"]


class Node(NamedTuple):
    """The physical layout of an array."""

    number: int  # its place among the nodes of a record batch
    kind: Kind
    size: int = 0  # the bytes of a value, an offset or an index, or the length of a list of fixed size
    buffers: int = 2  # An array of views has its data buffers besides.
    dictionary: int = 0  # the id
    values: "Node | None" = None  # of a dictionary


NodePath = tuple[Node, ...]  # from a column down to a leaf


def _flat_node(number: int, kind: Any) -> Node:
    types = arrow().types
    if types.is_null(kind):
        return Node(number, "null", buffers=0)
    if types.is_boolean(kind):
        return Node(number, "bool")
    if str(kind).endswith("_view"):
        return Node(number, "view")
    if is_variable_length(kind):
        return Node(number, "binary", 8 if str(kind).startswith("large_") else 4, 3)
    return Node(number, "fixed", kind.bit_width // 8)


def _node(number: int, kind: Any, field: Table) -> Node:
    types = arrow().types
    if types.is_dictionary(kind):
        values = storage_type(kind.value_type)
        encoding = field.table(4)
        if values.num_fields or types.is_struct(values) or not encoding:
            return Node(number, "unread")
        size = kind.index_type.bit_width // 8
        return Node(number, "dictionary", size, dictionary=encoding.integer(0, "<q"), values=_flat_node(0, values))
    if types.is_struct(kind):
        return Node(number, "struct", buffers=1)
    if types.is_fixed_size_list(kind):
        return Node(number, "fixed_list", kind.list_size, 1)
    if types.is_list(kind) or types.is_large_list(kind) or types.is_map(kind):
        return Node(number, "list", 8 if types.is_large_list(kind) else 4)
    if types.is_union(kind):
        return Node(number, "unread", buffers=1 if kind.mode == "sparse" else 2)
    if types.is_run_end_encoded(kind):
        return Node(number, "unread", buffers=0)
    return Node(number, "unread", buffers=3) if kind.num_fields else _flat_node(number, kind)


class Schema:
    """The nodes of a record batch, the leaves, and the path to each leaf."""

    def __init__(self, schema: Any, table: Table) -> None:
        """`schema` is pyarrow's reading of `table`, which lacks the ids of the dictionaries."""
        self.nodes: list[Node] = []
        self.leaves: list[Leaf] = []
        self.paths: list[NodePath] = []
        for column, field in zip(schema, table.tables(1), strict=True):
            self.leaves += leaves_of(column.name, column.type)
            self.paths += self._walk(column.type, field)

    def _walk(self, kind: Any, field: Table) -> Iterator[NodePath]:
        kind = storage_type(kind)
        node = _node(len(self.nodes), kind, field)
        self.nodes.append(node)
        children = [kind.field(number).type for number in range(kind.num_fields)]
        tables = field.tables(5) if children else []
        below = [path for child, table in zip(children, tables, strict=True) for path in self._walk(child, table)]
        if node.kind == "unread":
            yield from ((node,) for _ in leaves_of("", kind))
        elif children or node.kind == "struct":
            yield from ((node, *path) for path in below)
        else:
            yield (node,)
