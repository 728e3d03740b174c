"""Fuzzes the recognition of formats, and the removal of an image's metadata. It is run as parsers.py is."""

import io
import sys

import atheris

with atheris.instrument_imports(include=["dlio.formats"]):
    from dlio.formats.detection import format_by_content
    from dlio.formats.pixels import without_metadata


def one_input(data: bytes) -> None:
    format_by_content(io.BytesIO(data), {})
    assert len(without_metadata(data)) <= len(data)


if __name__ == "__main__":
    atheris.Setup(sys.argv, one_input)
    atheris.Fuzz()
