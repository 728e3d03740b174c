"""Walks the messages of Arrow IPC, in its stream form or its file form. Field numbers are those of Message.fbs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from dlio.errors import UsageError, damaged
from dlio.formats.arrow.flatbuffer import Table
from dlio.formats.tables.leaves import arrow
from dlio.storage.metered_file import MeteredFile

MAGIC = b"ARROW1"
CODECS = ("none", "lz4", "zstd")
_CONTINUATION = b"\xff" * 4
_TAIL_BYTES = 4 + len(MAGIC)
_LARGEST_METADATA_BYTES = 256 << 20
_READ_AHEAD_BYTES = 16 << 10  # Small batches share a read.
_SCHEMA = 1
_DICTIONARY_BATCH = 2
_RECORD_BATCH = 3


class Batch(NamedTuple):
    """A record batch, or the values of a dictionary."""

    offset: int  # of its message
    dictionary: int | None  # the id
    is_delta: bool  # whether it adds to the dictionary, or replaces it
    codec: int  # in CODECS
    rows: int
    nodes: list[tuple[int, int]]  # the length and the count of nulls of each array, depth first
    buffers: list[tuple[int, int]]  # the offset in the file and the length of each
    variadic_counts: list[int]  # the data buffers of each array of views


class _Message(NamedTuple):
    offset: int
    metadata: bytes
    kind: int
    header: Table | None  # None at the end of a stream
    body: int
    end: int


class IpcFile:
    """The schema and the batches of a file."""

    def __init__(self, source: MeteredFile) -> None:
        self.source = source
        self._block = b""
        self._block_offset = 0
        self._footer: Table | None = None
        self.is_closed = True  # Once the batches are walked: whether the file has the end that a writer gives it.
        start = self.read(0, min(source.size, len(MAGIC)))
        if start.startswith(b"FEA1"):
            raise UsageError(f"{source.path} is Feather version 1, which is not Arrow IPC. Write it with version=2.")
        self.form = "file" if start == MAGIC else "stream"
        self.schema, self.schema_table = self._read_footer() if start == MAGIC else self._schema(self._message(0))
        with self.parsing(0):
            if self.schema_table.integer(0, "<h"):
                raise UsageError(f"{source.path} is big-endian, which dlio does not read. Write it again with pyarrow.")

    def read(self, offset: int, length: int) -> bytes:
        if not 0 <= offset <= offset + length <= self.source.size:
            raise damaged(self.source.path, self.source.size, f"it has no {length} bytes from offset {offset} on")
        if not length:
            return b""
        start = offset - self._block_offset
        if not 0 <= start <= len(self._block) - length:
            self._block = self.source.read_at(offset, max(length, _READ_AHEAD_BYTES)).tobytes()
            self._block_offset = offset
            start = 0
        return self._block[start : start + length]

    @contextmanager
    def parsing(self, offset: int) -> Iterator[None]:
        """Report a failure as damage in the message at `offset`."""
        try:
            yield
        except (arrow().ArrowException, OSError, ValueError) as error:
            reason = str(error).strip().partition("\n")[0].rstrip(".")
            raise damaged(self.source.path, offset, f"its Arrow message there is unsound ({reason})") from None

    def _read_metadata(self, offset: int, length: int) -> bytes:
        if not 0 < length <= _LARGEST_METADATA_BYTES:
            raise ValueError(f"its metadata claims {length} bytes")
        return self.read(offset, length)

    def _read_footer(self) -> tuple[Any, Table]:
        end = max(0, self.source.size - _TAIL_BYTES)
        tail = self.read(end, self.source.size - end)
        length = int.from_bytes(tail[:4], "little")
        if tail[4:] != MAGIC or length > end:
            raise damaged(self.source.path, end, "it does not end as an Arrow file does")
        with self.parsing(end - length):
            footer = self._read_metadata(end - length, length)
            self._footer = Table(footer)
            if not (table := self._footer.table(1)):
                raise ValueError("the footer has no schema")
            return arrow().ipc.open_file(arrow().py_buffer(MAGIC + bytes(2) + footer + tail)).schema, table

    def _schema(self, message: _Message) -> tuple[Any, Table]:
        with self.parsing(message.offset):
            if message.kind != _SCHEMA or not message.header:
                raise ValueError("a stream must begin with a schema")
            framed = _CONTINUATION + len(message.metadata).to_bytes(4, "little") + message.metadata
            return arrow().ipc.read_schema(arrow().py_buffer(framed)), message.header

    def _message(self, offset: int) -> _Message:
        start = offset + (8 if self.read(offset, 4) == _CONTINUATION else 4)  # Before Arrow 0.15 there was no marker.
        length = int.from_bytes(self.read(start - 4, 4), "little")
        if not length and (start == offset + 8 or start == self.source.size):
            return _Message(offset, b"", 0, None, start, start)
        with self.parsing(offset):
            metadata = self._read_metadata(start, length)
            table = Table(metadata)
            body = start + length
            end = body + table.integer(3, "<q")
            if not body <= end <= self.source.size:
                raise ValueError("its body does not lie within the file")
            if not (header := table.table(2)):
                raise ValueError("it has no header")
            return _Message(offset, metadata, table.integer(1, "<B"), header, body, end)

    def _batch(self, message: _Message) -> Batch:
        with self.parsing(message.offset):
            header = message.header
            dictionary = None
            is_delta = False
            if header and message.kind == _DICTIONARY_BATCH:
                dictionary = header.integer(0, "<q")
                is_delta = bool(header.integer(2, "<B"))
                header = header.table(1)
            if not header or message.kind not in (_DICTIONARY_BATCH, _RECORD_BATCH):
                raise ValueError("it is no batch")
            compression = header.table(3)
            codec = 1 + compression.integer(0, "<B") if compression else 0
            rows = header.integer(0, "<q")
            nodes = header.structs(1, "<qq")
            buffers = [(message.body + offset, length) for offset, length in header.structs(2, "<qq")]
            counts = [count for (count,) in header.structs(4, "<Q")]
            if codec >= len(CODECS):
                raise ValueError("it has an unknown compression")
            if rows < 0 or not all(0 <= nulls <= length for length, nulls in nodes):
                raise ValueError("a count of values is out of range")
            if not all(message.body <= offset <= offset + length <= message.end for offset, length in buffers):
                raise ValueError("a buffer lies outside its body")
            return Batch(message.offset, dictionary, is_delta, codec, rows, nodes, buffers, counts)

    def _listed_batches(self, footer: Table) -> Iterator[Batch]:
        with self.parsing(self.source.size - _TAIL_BYTES):
            blocks = footer.structs(2, "<q16x") + footer.structs(3, "<q16x")
        left = self.source.size
        for (offset,) in blocks:
            message = self._message(offset)
            left -= message.end - offset
            if left < 0:
                raise damaged(self.source.path, offset, "its footer lists batches that overlap")
            yield self._batch(message)

    def _streamed_batches(self) -> Iterator[Batch]:
        """Streams of one schema may follow each other."""
        offset = self._message(0).end
        self.is_closed = False
        while offset < self.source.size:
            message = self._message(offset)
            self.is_closed = message.header is None
            if message.kind == _SCHEMA:
                if not self._schema(message)[0].equals(self.schema):
                    raise damaged(self.source.path, offset, "a stream with another schema follows there")
            elif message.header:
                yield self._batch(message)
            offset = message.end

    def batches(self) -> Iterator[Batch]:
        """Yield the batches in order. A dictionary comes before the record batches that use it."""
        return self._listed_batches(self._footer) if self._footer else self._streamed_batches()
