"""Fuzzes the reader of Mooncake traces, and the KV cache's kernels with what it reads. Run it as parsers.py is run."""

import sys
import tempfile
from contextlib import suppress

import atheris
from kernel_inputs import exact

from dlio._native.blocks import fill_block, wrong_offset
from dlio._native.lru import LruIndex
from dlio.errors import UsageError

with atheris.instrument_imports(include=["dlio.phases.kv_cache.trace"]):
    from dlio.phases.kv_cache.trace import read_trace


def one_input(data: bytes) -> None:
    with tempfile.NamedTemporaryFile() as file, suppress(UsageError):
        file.write(data)
        file.flush()
        trace = read_trace(file.name)
        assert len(trace.routed(3)) == len(trace)
    index = LruIndex(1 + len(data))
    for start in range(0, len(data), 4):
        index.insert(list(data[start : start + 3]), 1 + data[start] % len(data))
        assert index.held_bytes <= index.capacity_bytes
    block = exact(data)
    wrong_offset(block, 0)
    fill_block(block, 1, sum(data))
    fill_block(block, 1, 0)
    assert wrong_offset(block, 1) == -1


if __name__ == "__main__":
    atheris.Setup(sys.argv, one_input)
    atheris.Fuzz()
