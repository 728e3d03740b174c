"""Feeds the parser of safetensors' header what a coverage-guided fuzzer makes up. Run it as parsers.py is run."""

import sys
from contextlib import suppress

import atheris

from dlio.errors import CorruptDataError

with atheris.instrument_imports(include=["dlio.formats.safetensors"]):
    from dlio.formats.safetensors import parse_header


def one_input(data: bytes) -> None:
    text = data[1:]
    file_bytes = 8 + len(text) + sum(data[:1])
    with suppress(CorruptDataError):
        for tensor in parse_header(text, file_bytes).values():
            assert 8 + len(text) <= tensor.start <= tensor.end <= file_bytes


if __name__ == "__main__":
    atheris.Setup(sys.argv, one_input)
    atheris.Fuzz()
