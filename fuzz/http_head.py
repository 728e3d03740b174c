"""Fuzzes the parser of the head of an answer to a ranged GET. It is run as parsers.py is."""

import sys

import atheris
from kernel_inputs import exact

from dlio._native.ranged_get import parse_head

STARTS = (b"", b"HTTP/1.1 206 OK\r\n", b"HTTP/1.1 206 OK\r\nContent-Length: 10\r\nContent-Range: bytes 5-14/")


def one_input(data: bytes) -> None:
    for start in STARTS:
        if head := parse_head(exact(start + data), 5, 10):
            assert (start + data)[: head[0]].endswith(b"\n\r\n")


if __name__ == "__main__":
    atheris.Setup(sys.argv, one_input)
    atheris.Fuzz()
