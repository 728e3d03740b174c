"""Decoders that need no GIL, for formats in which a sample is one piece."""

from dlio.errors import CorruptDataError

from libc.stdint cimport INT64_MAX, int64_t, uint8_t

from dlio._native.tables cimport AT, LEAD, LENGTH, OFFSET, WIDTH

cdef extern from *:
    void __builtin_prefetch(const void* address, ...) noexcept nogil

cdef enum:
    ROWS_AHEAD = 12
    PIECES_AHEAD = 3


cdef inline void prefetch_later_piece(const Decoding* job) noexcept nogil:
    # Another core has written the tables, and a small piece would spend most of its time waiting for its rows and head.
    if job.done + ROWS_AHEAD < job.count:
        __builtin_prefetch(job.pieces + (job.done + ROWS_AHEAD) * WIDTH)
        __builtin_prefetch(job.samples + (job.done + ROWS_AHEAD) * WIDTH, 1)
        __builtin_prefetch(job.raw + job.pieces[(job.done + PIECES_AHEAD) * WIDTH + AT])


cdef class PieceDecoder:
    """Checks pieces and points their samples at their data. This base class only passes over a piece's header.

    A reader calls it between its requests, while the new bytes are still in the core's cache. One decoder serves all
    threads at once. A job in which it finds damage is decoded again from its start, to name the damage or to skip it.
    """

    cdef const char* decode_piece(self, Decoding* job, const int64_t* piece, int64_t* sample) noexcept nogil:
        # Set the sample's AT and LENGTH, and return what is wrong, if anything. The piece lies within `job.raw`.
        sample[AT] = piece[AT] + piece[LEAD]
        sample[LENGTH] = piece[LENGTH] - piece[LEAD]
        return NULL

    cdef void follow(self, Decoding* job, int64_t arrived) noexcept nogil:
        # Decode the pieces that lie within the first `arrived` bytes of the buffer.
        cdef const int64_t* piece
        while job.done < job.count and not job.damage:
            piece = job.pieces + job.done * WIDTH
            if not (piece[AT] >= 0 and 0 <= piece[LENGTH] <= job.raw_bytes - piece[AT]):
                job.damage = "its piece is not in the buffer"
            elif piece[AT] + piece[LENGTH] > arrived:
                break
            else:
                prefetch_later_piece(job)
                job.damage = self.decode_piece(job, piece, job.samples + job.done * WIDTH)
                job.done += not job.damage

    def decode(self, int64_t[:, ::1] samples, const int64_t[:, ::1] pieces, const uint8_t[::1] raw, uint8_t[::1] out):
        """Decode a whole job, or raise CorruptDataError."""
        if samples.shape[0] != pieces.shape[0] or not samples.shape[1] == pieces.shape[1] == WIDTH:
            raise ValueError("one piece for each sample")
        cdef Decoding job = Decoding(
            &samples[0, 0], &pieces[0, 0], pieces.shape[0], 0, &raw[0], raw.shape[0], &out[0], out.shape[0], NULL, 0, 0
        )
        with nogil:
            self.follow(&job, INT64_MAX)
        if job.damage:
            raise CorruptDataError(pieces[job.done, OFFSET] + job.damage_at, job.damage.decode(), job.done)
