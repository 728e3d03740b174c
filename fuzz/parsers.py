"""Feeds the native parsers what a coverage-guided fuzzer makes up. docs/development.md says how to run it."""

import sys
from contextlib import suppress

import atheris
import numpy as np
from kernel_inputs import exact, whole

from dlio._native import checksum, chunks, containers, csv_content, csvtext, inflate, parquet_footer, tfrecord
from dlio._native.columns import AT, LEAD, LENGTH, ROW, SKIPPED, table
from dlio._native.content import Content
from dlio.errors import CorruptDataError


def records(data: bytes, option: int) -> None:
    raw = exact(len(data).to_bytes(8, "little") + bytes(4) + data + bytes(4))
    tfrecord.features(exact(data))
    out = np.empty(8 * len(raw), np.uint8) if option % 4 == tfrecord.INTEGERS else raw
    tfrecord.compare(Content(1), raw, whole(len(raw)), table(1), np.array([option]))
    tfrecord.Parser(b"image", option % 4, False).decode(table(1), whole(len(raw)), raw, out)


def frames(data: bytes, option: int) -> None:
    raw = exact(data)
    for level in range(checksum.BEST_LEVEL + 1):
        assert checksum.crc32c(raw, option, level) == checksum.crc32c(raw, option, 0)
        assert checksum.crc32(raw, option, level) == checksum.crc32(raw, option, 0)
    crc = checksum.crc32c(raw[:8])
    masked = ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32
    raw = exact(data[:8] + masked.to_bytes(4, "little") + data[8:])
    tfrecord.scan(raw, 0)
    tfrecord.Parser(b"", tfrecord.WHOLE_RECORD, True).decode(table(1), whole(len(raw)), raw, raw)


def rows(data: bytes, option: int) -> None:
    finder = csvtext.RowFinder()
    columns = option % 4 + 1
    cut = option // 4
    text, _ = csvtext.normalise(exact(data), whole(len(data)), bytes(range(256)), 1 + (option > 240), 0)
    starts = [finder.find(text[:cut].copy(), 0), finder.find(text[cut:].copy(), len(text[:cut]))]
    bounds = np.concatenate([*starts, [len(text)]])
    words, numbers = np.zeros((2, columns), np.int64)
    csvtext.count_kinds(text, bounds, words, numbers)
    pieces = table(len(bounds) - 1)
    samples = table(len(bounds) - 1)
    pieces[:, AT] = bounds[:-1]
    pieces[:, LENGTH] = np.diff(bounds)
    assert (csvtext.row_lengths(text, pieces) <= pieces[:, LENGTH]).all()
    assert (csvtext.field_places(text, pieces, option % 4).sum(axis=1) <= pieces[:, LENGTH]).all()
    csvtext.unquote(exact(text.tobytes()), pieces.copy())
    csv_content.compare(1, text, pieces, samples, np.full(len(pieces), 4 + option))
    size = 8 * int((words == 0).sum()) if option & 4 else 8 * columns
    samples[:, LENGTH] = size
    is_text = (words > 0).tobytes() if option & 4 else b""
    csvtext.Parser(is_text).decode(samples, pieces, text, np.empty(size, np.uint8))


def numbers(data: bytes, option: int) -> None:
    """Every level of vector instructions gives one row the same values, or the same error."""
    assert csvtext.has_only_numbers(exact(data)) == (not data.translate(None, b"0123456789.,+-eE\r\n"))
    size = 8 * (data.count(b",") + 1 + (option > 240))
    outcomes = set()
    for level in range(csvtext.BEST_LEVEL + 1):
        out = np.empty(size, np.uint8)
        try:
            csvtext.Parser(b"", level).decode(whole(size), whole(len(data)), exact(data), out)
            outcomes.add(out.tobytes())
        except CorruptDataError as error:
            outcomes.add(error.args)
    assert len(outcomes) == 1


def chunk(data: bytes, option: int) -> None:
    filters = [(32000,), (2, 32000), (32000, 2), (32000, 32000), (1, 32000), (3,), (3, 2, 32000), ()][option % 8]
    grid = chunks.ChunkGrid((3, 5), (2, 4, 6), 1 + option // 64, filters, fill=bytes(1 + option // 64))
    pieces = whole(len(data))
    samples = table(1)
    pieces[0, SKIPPED] = option >> 3 & 3
    samples[0, ROW] = option & 1
    out = np.empty(grid.sample_bytes, np.uint8)
    chunks.assemble(exact(data), pieces, samples, out, [grid], np.zeros(1, np.int64))


def zlib_stream(data: bytes, option: int) -> None:
    assert inflate.decompress(exact(b"\x78\x9c" + data), np.empty(8 * option, np.uint8)) <= 8 * option


def image(data: bytes, option: int) -> None:
    raw = exact((b"", b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n")[option % 3] + data)
    containers.to_jpeg_scan(exact(data[: len(data) // 64 * 64]), 1 + option % 3)
    containers.ImageChecker(option > 127).decode(table(1), whole(len(raw)), raw, raw)


def tar_header(data: bytes, option: int) -> None:
    pieces = whole(len(data))
    pieces[0, LEAD] = 4 * option
    raw = exact(data)
    containers.TarChecker("absent", True).decode(table(1), pieces, raw, raw)


def zip_member(data: bytes, option: int) -> None:
    raw = exact(data)
    checker = containers.ZipChecker(np.array([option >> 1]), np.array([-(option & 1)]))
    checker.decode(table(1), whole(len(raw)), raw, raw)


def footer(data: bytes, option: int) -> None:
    with suppress(CorruptDataError):
        parquet_footer.row_groups(exact(data), bytes(option >> leaf & 1 for leaf in range(option >> 6)))
    parquet_footer.schema_elements(exact(parquet_footer.without_row_groups(exact(data))))


PARSERS = (records, frames, rows, numbers, chunk, zlib_stream, image, tar_header, zip_member, footer)


def one_input(data: bytes) -> None:
    if len(data) > 2:
        with suppress(CorruptDataError):
            PARSERS[data[0] % len(PARSERS)](data[2:], data[1])


if __name__ == "__main__":
    atheris.Setup(sys.argv, one_input)
    atheris.Fuzz()
