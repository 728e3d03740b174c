"""Decodes HDF5 chunks: undoes their filters, and copies their rows into samples."""

import numpy as np

from dlio.errors import CorruptDataError

from cpython.buffer cimport PyBUF_READ
from cpython.memoryview cimport PyMemoryView_FromMemory
from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memcpy

from dlio._native.tables cimport AT, LENGTH, OFFSET, ROW, SAMPLE, SKIPPED

cdef enum:
    # HDF5's filter numbers.
    DEFLATE = 1
    SHUFFLE = 2
    LZF = 32000

    MOST_AXES = 32

FILTERS = (DEFLATE, SHUFFLE, LZF)


cdef int64_t expand_lzf(const uint8_t* data, int64_t size, uint8_t* out, int64_t room) noexcept nogil:
    # Return the bytes written, or -1 if the data is damaged or needs more than `room`.
    cdef int64_t length, back, i
    cdef int64_t read = 0
    cdef int64_t written = 0
    cdef uint8_t control
    while read < size:
        control = data[read]
        read += 1
        if control < 32:
            length = control + 1
            if read + length > size or written + length > room:
                return -1
            memcpy(out + written, data + read, length)
            read += length
        else:
            length = (control >> 5) + 2
            if read + (length == 9) >= size:
                return -1
            if length == 9:
                length += data[read]
                read += 1
            back = ((control & 31) << 8) + data[read] + 1
            read += 1
            if back > written or written + length > room:
                return -1
            for i in range(written, written + length):
                out[i] = out[i - back]
        written += length
    return written


cdef void unshuffle(const uint8_t* data, int64_t size, uint8_t* out, int64_t item_bytes) noexcept nogil:
    cdef int64_t item, byte
    cdef int64_t items = size // item_bytes
    for byte in range(item_bytes):
        for item in range(items):
            out[item * item_bytes + byte] = data[byte * items + item]
    memcpy(out + items * item_bytes, data + items * item_bytes, size - items * item_bytes)


cdef class ChunkGrid:
    """How chunks of shape `chunk` tile samples of shape `sample`. The first axis of `chunk` counts samples."""

    cdef int64_t[MOST_AXES] shape, tile, across, sample_stride, tile_stride
    cdef int axes
    cdef tuple filters
    cdef int64_t item_bytes
    cdef readonly int64_t depth, tiles, tile_bytes, sample_bytes
    cdef readonly bint filtered

    def __init__(self, sample, chunk, int64_t item_bytes, filters):
        tile = tuple(chunk[1:]) or (1,)
        sample = tuple(sample) or (1,)
        if len(sample) != len(tile) or len(sample) > MOST_AXES or min(*chunk, *sample, item_bytes) < 1:
            raise ValueError(f"chunks of {chunk} cannot tile samples of {sample}")
        self.axes = len(sample)
        self.depth = chunk[0]
        self.item_bytes = item_bytes
        self.filters = tuple(filters)
        self.filtered = bool(filters)
        self.tiles = 1
        self.tile_bytes = item_bytes
        self.sample_bytes = item_bytes
        for axis in reversed(range(self.axes)):
            self.shape[axis] = sample[axis]
            self.tile[axis] = tile[axis]
            self.across[axis] = -(-sample[axis] // tile[axis])
            self.sample_stride[axis] = self.sample_bytes
            self.tile_stride[axis] = self.tile_bytes
            self.tiles *= self.across[axis]
            self.sample_bytes *= self.shape[axis]
            self.tile_bytes *= self.tile[axis]

    cdef void copy(self, int axis, const int64_t* extent, const uint8_t* data, uint8_t* out) noexcept nogil:
        cdef int64_t i
        if axis == self.axes - 1:
            memcpy(out, data, extent[axis] * self.item_bytes)
            return
        for i in range(extent[axis]):
            self.copy(axis + 1, extent, data + i * self.tile_stride[axis], out + i * self.sample_stride[axis])

    cdef void place(self, int64_t number, const uint8_t* data, uint8_t* sample) noexcept nogil:
        # Copy one sample's part of its chunk `number` into the sample. A chunk at an edge overhangs the sample.
        cdef int64_t[MOST_AXES] extent
        cdef int64_t corner
        cdef int axis
        for axis in range(self.axes - 1, -1, -1):
            corner = number % self.across[axis] * self.tile[axis]
            number //= self.across[axis]
            extent[axis] = min(self.tile[axis], self.shape[axis] - corner)
            sample += corner * self.sample_stride[axis]
        self.copy(0, extent, data, sample)


def assemble(
    const uint8_t[::1] raw, const int64_t[:, ::1] pieces, const int64_t[:, ::1] samples, uint8_t[::1] out,
    list grids, const int64_t[:] grid_numbers, inflate,
):
    """Build `samples` in `out`. Sample i has the grid `grids[grid_numbers[i]]`, and one piece for each of its tiles.

    With filters, a piece is a whole chunk, and also serves the following samples that have no pieces of their own.
    `inflate(data, size)` returns b"" on failure.
    """
    cdef Py_ssize_t first, end, i, tile, step
    cdef Py_ssize_t piece = 0
    cdef int64_t size, whole
    cdef int64_t base = pieces[0, SAMPLE] if pieces.shape[0] else 0
    cdef const uint8_t* data
    cdef uint8_t[:, ::1] scratch = np.empty((2, 0), np.uint8)
    cdef uint8_t* spare
    cdef ChunkGrid grid
    cdef bytes inflated
    while piece < pieces.shape[0]:
        first = pieces[piece, SAMPLE] - base
        grid = grids[grid_numbers[first]]
        end = pieces[piece + grid.tiles, SAMPLE] - base if piece + grid.tiles < pieces.shape[0] else samples.shape[0]
        if piece + grid.tiles > pieces.shape[0] or samples[end - 1, AT] + grid.sample_bytes > out.shape[0]:
            raise ValueError(f"sample {first} has too few pieces or no room")
        if not grid.filtered:
            with nogil:
                for tile in range(grid.tiles):
                    grid.place(tile, &raw[pieces[piece + tile, AT]], &out[samples[first, AT]])
            piece += grid.tiles
            continue
        whole = grid.depth * grid.tile_bytes
        if scratch.shape[1] < whole:
            scratch = np.empty((2, whole), np.uint8)
        for tile in range(grid.tiles):
            data = &raw[pieces[piece, AT]]
            size = pieces[piece, LENGTH]
            for step in range(len(grid.filters) - 1, -1, -1):
                if pieces[piece, SKIPPED] >> step & 1 or size <= 0:
                    continue
                spare = &scratch[<int>(data == &scratch[0, 0]), 0]
                if grid.filters[step] == DEFLATE:
                    inflated = inflate(PyMemoryView_FromMemory(<char*>data, size, PyBUF_READ), whole)
                    data = inflated
                    size = len(inflated)
                elif grid.filters[step] == LZF:
                    with nogil:
                        size = expand_lzf(data, size, spare, whole)
                        data = spare
                elif size == whole:
                    with nogil:
                        unshuffle(data, size, spare, grid.item_bytes)
                    data = spare
            if size != whole:
                raise CorruptDataError(pieces[piece, OFFSET], "the chunk there does not decompress", piece)
            for i in range(first, end):
                grid.place(tile, data + samples[i, ROW] % grid.depth * grid.tile_bytes, &out[samples[i, AT]])
            piece += 1
