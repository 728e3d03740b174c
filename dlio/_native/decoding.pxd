from libc.stdint cimport int64_t, uint8_t


cdef struct Decoding:
    # A job's samples, each of which has one piece, and how far their decoding has come.
    int64_t* samples
    const int64_t* pieces
    int64_t count, done
    const uint8_t* raw
    int64_t raw_bytes
    uint8_t* out
    int64_t out_bytes
    const char* damage  # what is wrong with the piece at `done`, or NULL
    int64_t damage_at  # where that is, from the start of the piece
    int64_t busy_ns


cdef class PieceDecoder:
    cdef const char* decode_piece(self, Decoding* job, const int64_t* piece, int64_t* sample) noexcept nogil
    cdef void follow(self, Decoding* job, int64_t arrived) noexcept nogil
