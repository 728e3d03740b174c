"""Decompresses one Zstandard frame in bounded steps, with the interface of `bz2.BZ2Decompressor`.

The zstandard package returns all that its input expands to, which is 32 GiB for a MiB of repeated bytes. A block gives
128 KiB at most, so this follows the headers of the blocks and passes on only a few at a time.
"""

import sys

import zstandard

LARGEST_WINDOW_BYTES = 2**31  # what `zstd --long=31` writes, and the most that the library reads
_FRAME_PREFIX_BYTES = 5  # enough to tell the size of a frame's header
_BLOCK_HEADER_BYTES = 3
_CHECKSUM_BYTES = 4
_REPEATED_BYTE = 1  # the type of block that stores one byte, whatever size it states
_BLOCKS_AT_ONCE = 8


class FrameDecompressor:
    """Decompresses one frame, which may be a skippable one. Damage raises OSError, as it does in `bz2`."""

    def __init__(self) -> None:
        context = zstandard.ZstdDecompressor(max_window_size=LARGEST_WINDOW_BYTES)
        self._frame = context.decompressobj(write_size=_BLOCKS_AT_ONCE * zstandard.BLOCKSIZE_MAX)
        self._input = memoryview(b"")
        self._output = b""
        self._taken = 0  # of `_output`
        self._next_header: int | None = None  # its place in `_input`, once the frame's own header has been seen
        self._in_last_block = False
        self.needs_input = True

    @property
    def eof(self) -> bool:
        return self._frame.eof and self._taken == len(self._output)

    @property
    def unused_data(self) -> bytes:
        return self._frame.unused_data + self._input

    def decompress(self, data: bytes, max_bytes: int) -> bytes:
        if data:
            self._input = memoryview(b"".join((self._input, data)) if self._input else data)
        try:
            while self._taken == len(self._output) and not self._frame.eof and (step := self._next_step()):
                self._output = self._frame.decompress(step)
                self._taken = 0
        except zstandard.ZstdError as error:
            raise OSError(str(error)) from None
        result = self._output[self._taken : self._taken + max_bytes]
        self._taken += len(result)
        self.needs_input = not result
        return result

    def _next_step(self) -> memoryview:
        """Remove and return the input up to the end of the next few blocks."""
        data = self._input
        if self._next_header is None:
            if len(data) < _FRAME_PREFIX_BYTES:
                return data[:0]
            # Anything else is a skippable frame, which gives nothing, or damage, which the library reports.
            has_blocks = data[:4] == zstandard.FRAME_HEADER
            self._next_header = zstandard.frame_header_size(data) if has_blocks else sys.maxsize
        end = self._next_header
        for _ in range(_BLOCKS_AT_ONCE):
            if self._in_last_block or end + _BLOCK_HEADER_BYTES > len(data):
                break
            header = int.from_bytes(data[end : end + _BLOCK_HEADER_BYTES], "little")
            end += _BLOCK_HEADER_BYTES + (1 if header >> 1 & 3 == _REPEATED_BYTE else header >> 3)
            if header & 1:
                self._in_last_block = True
                end += _CHECKSUM_BYTES  # If the frame has none, these bytes come back as unused.
        step = data[:end]
        self._input = data[end:]
        self._next_header = end - len(step)
        return step
