"""Decompresses one Zstandard frame straight into the caller's buffers, from bytes that the caller reads.

Of the zstandard package's interfaces, only the stream reader writes to a given buffer. The others copy their output
twice, and return all that their input expands to, which is 32 GiB for a MiB of repeated bytes. The reader does not tell
a frame's end from a cut, so the headers of the blocks are followed here.
"""

import zstandard

from dlio._native.columns import Bytes

LARGEST_WINDOW_BYTES = 2**31  # what `zstd --long=31` writes, and the most that the library reads
_SHORTEST_FRAME_BYTES = 8  # a skippable one with no content. That many bytes tell the size of any frame's header.
_HAS_CHECKSUM = 4  # a flag in a frame's fifth byte
_BLOCK_HEADER_BYTES = 3
_CHECKSUM_BYTES = 4
_REPEATED_BYTE = 1  # the type of block that stores one byte, whatever size it states


class _NoInputError(Exception):
    """It passes through the library's reader, which would take an empty read for the end of the file."""


class _FrameInput:
    """The source of the library's reader. It gives the bytes that it was fed, as far as the frame's end."""

    def __init__(self) -> None:
        self.unread = memoryview(b"")
        self._next_header: int | None = None  # its place in `unread`, once the frame's own header has been seen
        self._in_last_block = False  # `_next_header` is then the frame's end
        self._checksum_bytes = 0

    @property
    def has_ended(self) -> bool:
        return self._in_last_block and not self._next_header

    def feed(self, data: bytes | memoryview) -> None:
        self.unread = memoryview(b"".join((self.unread, data)) if self.unread else data)

    def _begin_frame(self, data: memoryview) -> int:
        """Return the place of the first block, or the end of a skippable frame."""
        if len(data) < _SHORTEST_FRAME_BYTES:
            raise _NoInputError
        if data[:4] == zstandard.FRAME_HEADER:
            self._checksum_bytes = _CHECKSUM_BYTES if data[4] & _HAS_CHECKSUM else 0
            return zstandard.frame_header_size(data)
        self._in_last_block = True  # If it is no skippable frame either, the library says so.
        return _SHORTEST_FRAME_BYTES + int.from_bytes(data[4:8], "little")

    def read(self, size: int) -> memoryview:
        data = self.unread
        end = self._begin_frame(data) if self._next_header is None else self._next_header
        while not self._in_last_block and end + _BLOCK_HEADER_BYTES <= len(data):
            header = int.from_bytes(data[end : end + _BLOCK_HEADER_BYTES], "little")
            end += _BLOCK_HEADER_BYTES + (1 if header >> 1 & 3 == _REPEATED_BYTE else header >> 3)
            if header & 1:
                self._in_last_block = True
                end += self._checksum_bytes
        step = data[: min(end, size)]
        self.unread = data[len(step) :]
        self._next_header = end - len(step)
        if not step:
            raise _NoInputError
        return step


class FrameDecompressor:
    """Decompresses one frame, which may be a skippable one. Damage raises OSError, as it does in `bz2`."""

    def __init__(self) -> None:
        context = zstandard.ZstdDecompressor(max_window_size=LARGEST_WINDOW_BYTES)
        self._input = _FrameInput()
        self._reader = context.stream_reader(self._input, read_size=1 << 30, closefd=False)  # type: ignore[arg-type]
        self.needs_input = True
        self.eof = False

    @property
    def unused_data(self) -> memoryview:
        return self._input.unread

    def decompress_into(self, data: bytes | memoryview, out: Bytes) -> int:
        """Take more input, if there is any, and return how many bytes were written to `out`, which is not empty."""
        if data:
            self._input.feed(data)
        try:
            # Unlike `readinto`, this asks for input only while it has written nothing, so the error loses no output.
            written = self._reader.readinto1(out)
        except _NoInputError:
            # The library leaves a frame's last byte unread until it has given all of the frame's output.
            self.eof = self._input.has_ended
            written = 0
        except zstandard.ZstdError as error:
            raise OSError(str(error)) from None
        self.needs_input = not written
        return written
