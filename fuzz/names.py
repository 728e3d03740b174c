"""Fuzzes the kernels that pack, group and sort the paths of a listing. It is run as parsers.py is."""

import os
import sys

import atheris

from dlio._native.names import dealt_names, grouped, shard_numbers
from dlio._native.paths import PathPacker
from dlio._native.sorting import sorted_order
from dlio.units import natural

LONGEST_PATH_BYTES = 4095


def one_input(data: bytes) -> None:
    names = [name[:LONGEST_PATH_BYTES] for name in data.split(b"\0")]
    packer = PathPacker()
    packer.add_names("", b"".join(name + b"\0" for name in names))
    paths = packer.finish()
    texts = list(map(os.fsdecode, names))
    assert list(paths.chosen(sorted_order(paths, naturally=False))) == sorted(texts)
    assert list(paths.chosen(sorted_order(paths, naturally=True))) == sorted(texts, key=natural)
    grouped(paths, by_name=True)
    shard_numbers(paths)
    dealt_names(paths)


if __name__ == "__main__":
    atheris.Setup(sys.argv, one_input)
    atheris.Fuzz()
