"""Fuzzes the parsers of Megatron, MDS and Zarr. It is run as parsers.py is."""

import json
import sys
from contextlib import suppress

import atheris
import numpy as np

with atheris.instrument_imports(include=["dlio.formats"]):
    from dlio._native.columns import Bytes
    from dlio._native.meter import Meter
    from dlio.errors import CorruptDataError, DlioError
    from dlio.formats import mds, megatron
    from dlio.formats.zarr import decoding, metadata, scanning
    from dlio.storage.metered_file import MeteredFile
    from dlio.storage.objects.files import ObjectFile

COLUMNS = {"column_names": ["a", "b"], "column_encodings": ["ndarray", "uint8"], "column_sizes": [None, 1]}
CODECS = (*decoding.COMPRESSORS, "crc32c", "fletcher32", "packbits")


def file_of(data: bytes) -> MeteredFile:
    def fetch(offset: int, out: Bytes) -> None:
        out[:] = np.frombuffer(data, np.uint8, len(out), offset)

    return ObjectFile(fetch, Meter(), 0, "fuzzed", len(data))


def megatron_index(data: bytes, option: int) -> None:
    index = file_of(megatron.MAGIC + (1).to_bytes(8, "little") + data)
    layout = megatron.layout_of(file_of(bytes(option)), index)
    assert not layout.count or 0 <= layout.lengths().min() <= layout.lengths().max() <= option


def mds_shard(data: bytes, option: int) -> None:
    layout = mds.layout_of(file_of(data), "fuzzed", "a" if option % 2 else None)
    assert layout.start + layout.stored_bytes == len(data)


def mds_record(data: bytes, option: int) -> None:
    text = json.dumps(COLUMNS).encode()
    record = len(data).to_bytes(4, "little") + data + bytes(1)
    start = 12 + len(text)
    mds_shard(np.array([1, start, start + len(record)], "<u4").tobytes() + text + record, option)


def zarr_metadata(data: bytes, option: int) -> None:
    with metadata.parsing("fuzzed"):
        array = metadata.array_of(metadata.load(data))
        decoding.ChunkDecoder(array.encoding, verify=True)
    assert len(array.fill) == array.dtype.itemsize


def zarr_shard(data: bytes, option: int) -> None:
    sharding = metadata.Sharding((1,), bool(option & 1), "<i8", bool(option & 2))
    entries = scanning.read_shard_index(file_of(data), sharding, option // 4 + 1).entries
    assert entries.sum(axis=1).max() <= len(data)


def zarr_chunk(data: bytes, option: int) -> None:
    codec = json.dumps({"id": CODECS[option % len(CODECS)]})
    decoder = decoding.decoder_for(metadata.Encoding((4, 4), np.dtype("<i2"), (1, 0), (codec,)), verify=True)
    assert decoder.values(np.frombuffer(data, np.uint8).copy(), 0).shape == (4, 4)


PARSERS = (megatron_index, mds_shard, mds_record, zarr_metadata, zarr_shard, zarr_chunk)


def one_input(data: bytes) -> None:
    if len(data) > 2:
        with suppress(CorruptDataError, DlioError):
            PARSERS[data[0] % len(PARSERS)](data[2:], data[1])


if __name__ == "__main__":
    atheris.Setup(sys.argv, one_input)
    atheris.Fuzz()
