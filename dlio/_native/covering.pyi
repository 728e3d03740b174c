from typing import Any, TypeAlias

from numpy.typing import NDArray

from dlio._native.columns import Ints

_Table: TypeAlias = NDArray[Any]

def covering(file: int, first_group: int, offset_table: _Table, size_table: _Table, widest_gap: int = 0) -> Ints: ...
def places_of(requests: Ints, offset_table: _Table, size_table: _Table) -> Ints: ...
def chunk_table(
    requests: Ints,
    first: int,
    end: int,
    offset_table: _Table,
    size_table: _Table,
    codec_table: _Table,
    value_table: _Table,
) -> bytes: ...
