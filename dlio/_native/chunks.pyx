"""Decodes HDF5 chunks: undoes their filters, and copies their rows into samples."""

import numpy as np

from dlio.errors import CorruptDataError

cimport cython
from cpython.buffer cimport PyBUF_READ, PyBUF_WRITE
from cpython.memoryview cimport PyMemoryView_FromMemory
from libc.stdint cimport int64_t, uint8_t, uint16_t, uint32_t, uint64_t, uintptr_t
from libc.string cimport memcpy

from dlio._native.inflate cimport inflate_zlib, work_bytes
from dlio._native.tables cimport AT, LENGTH, OFFSET, ROW, SAMPLE, SKIPPED, WIDTH
from dlio._native.utf8 cimport check_places

cdef enum:
    # HDF5's filter numbers.
    DEFLATE = 1
    SHUFFLE = 2
    FLETCHER32 = 3
    LZF = 32000

    MOST_AXES = 32
    MOST_FILTERS = 32
    CHECKSUM_BYTES = 4
    LANES = 16  # words that Fletcher's checksum sums side by side, which the compiler makes vector instructions
    MOST_ROUNDS = 256  # before a lane's sum of sums could exceed 32 bits

FILTERS = (DEFLATE, SHUFFLE, FLETCHER32, LZF)


cdef inline uint32_t swapped(uint32_t word) noexcept nogil:
    return (word >> 8 | word << 8) & 0xFFFF


cdef uint32_t fletcher32(const uint8_t* data, int64_t size) noexcept nogil:
    # Return Fletcher's checksum of big-endian words, with both of its sums below 65535.
    cdef uint32_t[LANES] sums, sums_of_sums
    cdef uint16_t[LANES] words
    cdef uint64_t low = 0
    cdef uint64_t high = 0
    cdef int64_t rounds, lane, at
    # The words are summed as little-endian. Modulo 65535, swapping the bytes of a sum swaps those of its terms.
    while size >= 2 * LANES:
        rounds = min(size // (2 * LANES), MOST_ROUNDS)
        for lane in range(LANES):
            sums[lane] = 0
            sums_of_sums[lane] = 0
        for at in range(rounds):
            memcpy(words, data + at * 2 * LANES, 2 * LANES)
            for lane in range(LANES):
                sums[lane] += words[lane]
                sums_of_sums[lane] += sums[lane]
        high += low * rounds * LANES
        for lane in range(LANES):
            low += sums[lane]
            high += <uint64_t>sums_of_sums[lane] * LANES - <uint64_t>sums[lane] * lane
        low %= 65535
        high %= 65535
        data += rounds * 2 * LANES
        size -= rounds * 2 * LANES
    for at in range(0, size, 2):
        low += data[at] | (data[at + 1] << 8 if at + 1 < size else 0)
        high += low
    return swapped(high % 65535) << 16 | swapped(low % 65535)


cdef bint has_its_checksum(const uint8_t* data, int64_t size) noexcept nogil:
    # Return whether the data ends with the checksum of what comes before. HDF5 may store a sum of 0 as 65535.
    if size <= CHECKSUM_BYTES:
        return False
    cdef const uint8_t* end = data + size - CHECKSUM_BYTES
    cdef uint32_t low = (end[0] | end[1] << 8) % 65535
    cdef uint32_t high = (end[2] | end[3] << 8) % 65535
    cdef uint32_t found = fletcher32(data, size - CHECKSUM_BYTES)
    # HDF5 still accepts the swapped bytes that its versions before 1.6.3 wrote.
    return found == high << 16 | low or found == swapped(high) << 16 | swapped(low)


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


@cython.final
cdef class ChunkGrid:
    """How chunks of shape `chunk` tile samples of shape `sample`. The first axis of `chunk` counts samples.

    `filters` are HDF5's numbers. In their place, `undo(stored, skipped, out)` may fill `out` with a chunk's values,
    and return whether it could. If `fill` has the bytes of a value, an empty piece is a chunk of such values.
    """

    cdef int64_t[MOST_AXES] shape, tile, across, sample_stride, tile_stride
    cdef int axes
    cdef int[MOST_FILTERS] filters
    cdef int filter_count
    cdef object undo
    cdef bint is_filtered
    cdef const uint8_t[::1] unwritten  # one sample's part of a chunk that was never written
    cdef bint has_fill
    cdef int64_t step_bytes  # the most that undoing one filter may give
    cdef int64_t item_bytes, depth, tiles, tile_bytes, chunk_bytes
    cdef readonly int64_t sample_bytes
    cdef bint is_one_chunk  # whether a chunk is exactly one sample

    def __init__(self, sample, chunk, int64_t item_bytes, filters, undo=None, bytes fill=b""):
        tile = tuple(chunk[1:]) or (1,)
        sample = tuple(sample) or (1,)
        if len(sample) != len(tile) or len(sample) > MOST_AXES or min(*chunk, *sample, item_bytes) < 1:
            raise ValueError(f"chunks of {chunk} cannot tile samples of {sample}")
        if len(filters) > MOST_FILTERS or not set(filters) <= set(FILTERS):
            raise ValueError(f"the filters {filters} cannot be undone")
        if len(fill) not in (0, item_bytes):
            raise ValueError(f"a fill value has {item_bytes} bytes")
        self.axes = len(sample)
        self.depth = chunk[0]
        self.item_bytes = item_bytes
        self.filter_count = len(filters)
        self.undo = undo
        self.is_filtered = bool(filters) or undo is not None
        for step, number in enumerate(filters):
            self.filters[step] = number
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
        self.chunk_bytes = self.depth * self.tile_bytes
        self.step_bytes = self.chunk_bytes + CHECKSUM_BYTES * list(filters).count(FLETCHER32)
        self.is_one_chunk = self.depth == 1 and tile == sample
        self.has_fill = bool(fill)
        self.unwritten = fill * (self.tile_bytes // item_bytes)

    cdef const uint8_t* unfiltered(
        self, const uint8_t* data, int64_t size, int64_t skipped, uint8_t* scratch, uint8_t* target
    ) noexcept nogil:
        # Return the values of a chunk, or NULL if it is damaged. The last step writes to `target`, unless that is NULL.
        # `scratch` has room for the inflater's work, and then for two chunks.
        cdef uint8_t* spare = scratch + work_bytes()
        cdef uint8_t* out
        cdef int64_t room
        cdef int step
        for step in range(self.filter_count - 1, -1, -1):
            if skipped >> step & 1 or size <= 0:
                continue
            if self.filters[step] == FLETCHER32:
                if not has_its_checksum(data, size):
                    return NULL
                size -= CHECKSUM_BYTES
                continue
            out = target if target and step == 0 else spare + self.step_bytes if data == spare else spare
            room = self.step_bytes if step else self.chunk_bytes
            if self.filters[step] == DEFLATE:
                size = inflate_zlib(data, size, out, room, scratch)
            elif self.filters[step] == LZF:
                size = expand_lzf(data, size, out, room)
            elif size <= room:
                unshuffle(data, size, out, self.item_bytes)
            else:
                return NULL
            data = out
        return data if size == self.chunk_bytes else NULL

    cdef int call_undo(self, const uint8_t* data, int64_t size, int64_t skipped, uint8_t* out) except -1 with gil:
        stored = PyMemoryView_FromMemory(<char*>data, size, PyBUF_READ)
        return bool(self.undo(stored, skipped, PyMemoryView_FromMemory(<char*>out, self.chunk_bytes, PyBUF_WRITE)))

    cdef void copy(self, int axis, const int64_t* extent, const uint8_t* data, uint8_t* out) noexcept nogil:
        cdef int64_t i
        cdef int64_t stride = self.sample_stride[axis]
        if axis == self.axes - 2 and self.tile_stride[axis] == 1:  # h5py's automatic chunks of RGB hold one channel.
            for i in range(extent[axis]):
                out[i * stride] = data[i]
            return
        if axis == self.axes - 1:
            memcpy(out, data, extent[axis] * self.item_bytes)
            return
        for i in range(extent[axis]):
            self.copy(axis + 1, extent, data + i * self.tile_stride[axis], out + i * stride)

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

    cdef int decode(
        self, int64_t number, const uint8_t* raw, const int64_t* piece, const int64_t* samples, int64_t count,
        uint8_t* out, uint8_t* scratch,
    ) except -1 nogil:
        # Put the chunk `number` into `count` samples, and return whether it is sound.
        cdef const uint8_t* data = raw + piece[AT]
        cdef uint8_t* first = out + samples[AT]
        cdef const int64_t* sample
        cdef int64_t i
        if self.has_fill and not piece[LENGTH]:
            for i in range(count):
                self.place(number, &self.unwritten[0], out + samples[i * WIDTH + AT])
            return True
        if not self.is_filtered and piece[LENGTH] != self.chunk_bytes:
            if piece[LENGTH] < self.tile_bytes:
                return False
            self.place(number, data, first)
            return True
        if self.filter_count:
            data = self.unfiltered(data, piece[LENGTH], piece[SKIPPED], scratch, first if self.is_one_chunk else NULL)
        elif self.is_filtered:
            data = scratch if self.call_undo(data, piece[LENGTH], piece[SKIPPED], scratch) else NULL
        if not data:
            return False
        for i in range(data == first, count):
            sample = samples + i * WIDTH
            self.place(number, data + sample[ROW] % self.depth * self.tile_bytes, out + sample[AT])
        return True


cdef int64_t sample_of(const int64_t[:, ::1] pieces, Py_ssize_t piece, int64_t count) noexcept nogil:
    # Return the row of the first sample that needs a piece, or `count` past the last piece.
    return pieces[piece, SAMPLE] - pieces[0, SAMPLE] if piece < pieces.shape[0] else count


cdef bint have_room(const int64_t* samples, int64_t count, int64_t sample_bytes, int64_t out_bytes) noexcept nogil:
    cdef int64_t i
    for i in range(count):
        if samples[i * WIDTH + ROW] < 0 or not 0 <= samples[i * WIDTH + AT] <= out_bytes - sample_bytes:
            return False
    return True


def assemble(
    const uint8_t[::1] raw, const int64_t[:, ::1] pieces, const int64_t[:, ::1] samples, uint8_t[::1] out,
    list grids, const int64_t[:] grid_numbers,
):
    """Build `samples` in `out`. Sample i has the grid `grids[grid_numbers[i]]`, and one piece for each of its tiles.

    A piece that is a whole chunk, as it must be with filters, also serves the following samples that have no pieces.
    """
    cdef ChunkGrid grid
    cdef Py_ssize_t piece = 0
    cdef int64_t first, end, tile
    cdef int64_t count = samples.shape[0]
    cdef int64_t chunk_bytes = 0
    cdef bint sound = True
    check_places(pieces, raw.shape[0])
    if grid_numbers.shape[0] != count or samples.shape[1] != WIDTH:
        raise ValueError("one grid for each sample")
    cdef uintptr_t[::1] sample_grids = np.empty(count, np.uintp)  # A list cannot be read without the GIL.
    for first in range(count):
        if not 0 <= grid_numbers[first] < len(grids) or grids[grid_numbers[first]] is None:
            raise ValueError(f"sample {first} has no grid")
        grid = grids[grid_numbers[first]]
        sample_grids[first] = <uintptr_t><void*>grid
        chunk_bytes = max(chunk_bytes, grid.step_bytes if grid.is_filtered else 0)
    cdef uint8_t[::1] scratch = np.empty(work_bytes() + 2 * chunk_bytes, np.uint8)
    cdef void* own
    first = 0
    with nogil:
        while sound and first < count:
            own = <void*>sample_grids[first]
            end = sample_of(pieces, piece + (<ChunkGrid>own).tiles, count)
            if piece + (<ChunkGrid>own).tiles > pieces.shape[0] or not first < end <= count:
                raise ValueError(f"sample {first} has too few pieces")
            if not have_room(&samples[first, 0], end - first, (<ChunkGrid>own).sample_bytes, out.shape[0]):
                raise ValueError(f"sample {first} has no room")
            for tile in range((<ChunkGrid>own).tiles):
                sound = (<ChunkGrid>own).decode(
                    tile, &raw[0], &pieces[piece, 0], &samples[first, 0], end - first, &out[0], &scratch[0]
                )
                if not sound:
                    break
                piece += 1
            first = end
    if not sound:
        reason = "the chunk there does not decompress or fails its checksum"
        raise CorruptDataError(pieces[piece, OFFSET], reason, piece)
