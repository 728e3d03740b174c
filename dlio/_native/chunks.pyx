"""Decodes HDF5 chunks: undoes their filters, and copies their rows into samples."""

from dlio.errors import CorruptDataError

cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport int64_t, uint8_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy

from dlio._native.inflate cimport inflate_zlib, work_bytes
from dlio._native.tables cimport AT, LENGTH, OFFSET, ROW, SAMPLE, SKIPPED
from dlio._native.utf8 cimport check_places

cdef enum:
    # HDF5's filter numbers.
    DEFLATE = 1
    SHUFFLE = 2
    LZF = 32000

    MOST_AXES = 32
    MOST_FILTERS = 32

    # How the decoding of a piece can end.
    SOUND = 0
    DAMAGED = 1
    NO_MEMORY = 2

FILTERS = (DEFLATE, SHUFFLE, LZF)


cdef struct Layer:
    # The chunks that one sample crosses. They serve the samples from `first` to before `end`.
    PyObject* grid
    int64_t first, end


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
    """How chunks of shape `chunk` tile samples of shape `sample`. The first axis of `chunk` counts samples."""

    cdef int64_t[MOST_AXES] shape, tile, across, sample_stride, tile_stride
    cdef int axes
    cdef int[MOST_FILTERS] filters
    cdef int filter_count
    cdef int64_t item_bytes, depth, tiles, tile_bytes, chunk_bytes
    cdef readonly int64_t sample_bytes
    cdef bint is_one_chunk  # whether a chunk is exactly one sample

    def __init__(self, sample, chunk, int64_t item_bytes, filters):
        tile = tuple(chunk[1:]) or (1,)
        sample = tuple(sample) or (1,)
        if len(sample) != len(tile) or len(sample) > MOST_AXES or min(*chunk, *sample, item_bytes) < 1:
            raise ValueError(f"chunks of {chunk} cannot tile samples of {sample}")
        if len(filters) > MOST_FILTERS or not set(filters) <= set(FILTERS):
            raise ValueError(f"the filters {filters} cannot be undone")
        self.axes = len(sample)
        self.depth = chunk[0]
        self.item_bytes = item_bytes
        self.filter_count = len(filters)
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
        self.is_one_chunk = self.depth == 1 and tile == sample

    cdef const uint8_t* unfiltered(
        self, const uint8_t* data, int64_t size, int64_t skipped, uint8_t* scratch, uint8_t* target
    ) noexcept nogil:
        # Return the values of a chunk, or NULL if it is damaged. The last step writes to `target`, unless that is NULL.
        cdef uint8_t* spare = scratch + work_bytes()
        cdef uint8_t* out
        cdef int step
        for step in range(self.filter_count - 1, -1, -1):
            if skipped >> step & 1 or size <= 0:
                continue
            out = target if target and step == 0 else spare + self.chunk_bytes if data == spare else spare
            if self.filters[step] == DEFLATE:
                size = inflate_zlib(data, size, out, self.chunk_bytes, scratch)
            elif self.filters[step] == LZF:
                size = expand_lzf(data, size, out, self.chunk_bytes)
            elif size == self.chunk_bytes:
                unshuffle(data, size, out, self.item_bytes)
            else:
                continue
            data = out
        return data if size == self.chunk_bytes else NULL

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


cdef class Assembler:
    """Builds `samples` in `out`. Sample i has the grid `grids[grid_numbers[i]]`, and one piece for each of its tiles.

    With filters, a piece is a whole chunk, and also serves the following samples that have no pieces of their own.
    """

    cdef const uint8_t[::1] raw
    cdef const int64_t[:, ::1] pieces
    cdef const int64_t[:, ::1] samples
    cdef uint8_t[::1] out
    cdef list grids  # It keeps alive those that the layers point at.
    cdef Layer* layers
    cdef Py_ssize_t layer, tile, done  # the next piece is this tile of this layer, and has the row `done`
    cdef int64_t largest_chunk_bytes  # of those with filters
    cdef uint8_t* scratch  # room for ISA-L's state and two chunks
    cdef int outcome

    def __init__(self, raw, pieces, samples, out, list grids, const int64_t[:] grid_numbers):
        cdef Py_ssize_t piece = 0
        cdef Layer* layer
        cdef ChunkGrid grid
        self.raw = raw
        self.pieces = pieces
        self.samples = samples
        self.out = out
        self.grids = list(grids)
        check_places(self.pieces, self.raw.shape[0])
        if grid_numbers.shape[0] != self.samples.shape[0]:
            raise ValueError("one grid for each sample")
        self.layers = <Layer*>malloc((self.pieces.shape[0] + 1) * sizeof(Layer))
        if not self.layers:
            raise MemoryError
        layer = self.layers
        while piece < self.pieces.shape[0]:
            layer.first = self.sample_of(piece)
            if not 0 <= layer.first < grid_numbers.shape[0] or not 0 <= grid_numbers[layer.first] < len(grids):
                raise ValueError(f"piece {piece} has no sample or no grid")
            grid = <ChunkGrid?>grids[grid_numbers[layer.first]]
            piece += grid.tiles
            layer.grid = <PyObject*>grid
            layer.end = self.sample_of(piece)
            if piece > self.pieces.shape[0] or not self.have_room(layer.first, layer.end, grid.sample_bytes):
                raise ValueError(f"sample {layer.first} has too few pieces or no room")
            if grid.filter_count:
                self.largest_chunk_bytes = max(self.largest_chunk_bytes, grid.chunk_bytes)
            layer += 1

    def __dealloc__(self):
        free(self.layers)
        free(self.scratch)

    cdef int64_t sample_of(self, Py_ssize_t piece) noexcept:
        if piece >= self.pieces.shape[0]:
            return self.samples.shape[0]
        return self.pieces[piece, SAMPLE] - self.pieces[0, SAMPLE]

    cdef bint have_room(self, int64_t first, int64_t end, int64_t sample_bytes) noexcept:
        cdef int64_t i
        if not first < end <= self.samples.shape[0]:
            return False
        for i in range(first, end):
            if self.samples[i, ROW] < 0 or not 0 <= self.samples[i, AT] <= self.out.shape[0] - sample_bytes:
                return False
        return True

    cdef int decode_piece(self, ChunkGrid grid, const Layer* layer, const int64_t* piece) noexcept nogil:
        cdef const uint8_t* data = &self.raw[piece[AT]]
        cdef uint8_t* sample = &self.out[self.samples[layer.first, AT]]
        cdef int64_t i, within
        if not grid.filter_count:
            if piece[LENGTH] < grid.tile_bytes:
                return DAMAGED
            grid.place(self.tile, data, sample)
            return SOUND
        if not self.scratch:
            self.scratch = <uint8_t*>malloc(work_bytes() + 2 * self.largest_chunk_bytes)
            if not self.scratch:
                return NO_MEMORY
        data = grid.unfiltered(data, piece[LENGTH], piece[SKIPPED], self.scratch, sample if grid.is_one_chunk else NULL)
        if not data:
            return DAMAGED
        for i in range(layer.first + (data == sample), layer.end):
            within = self.samples[i, ROW] % grid.depth * grid.tile_bytes
            grid.place(self.tile, data + within, &self.out[self.samples[i, AT]])
        return SOUND

    cdef void decode_all(self) noexcept nogil:
        cdef const int64_t* piece
        cdef const Layer* layer
        while self.done < self.pieces.shape[0] and self.outcome == SOUND:
            piece = &self.pieces[self.done, 0]
            layer = &self.layers[self.layer]
            self.outcome = self.decode_piece(<ChunkGrid>layer.grid, layer, piece)
            if self.outcome == SOUND:
                self.done += 1
                self.tile = (self.tile + 1) % (<ChunkGrid>layer.grid).tiles
                self.layer += self.tile == 0

    def finish(self):
        with nogil:
            self.decode_all()
        if self.outcome == NO_MEMORY:
            raise MemoryError
        if self.outcome == DAMAGED:
            raise CorruptDataError(self.pieces[self.done, OFFSET], "the chunk there does not decompress", self.done)
