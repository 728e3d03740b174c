"""TFRecord framing and tf.Example, packed and parsed without TensorFlow.

A record is its length (8 bytes), the length's checksum (4), the payload, and the payload's checksum (4).
"""

import numpy as np

from dlio.errors import CorruptDataError

from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy

from dlio._native.checksum cimport extend_crc32c
from dlio._native.content cimport Content, first_difference
from dlio._native.decoding cimport Decoding, PieceDecoder
from dlio._native.meter cimport Meter
from dlio._native.reads cimport Reader
from dlio._native.tables cimport AT, ID, LENGTH

cdef enum:
    HEAD = 12
    FRAME = 16
    MOST_AROUND = 128  # an upper bound on the framing and protobuf bytes before, or after, a generated image
    CHECKED_AT_ONCE = 16384

    # What a sample is taken from. The values for the lists are their field numbers in tf.train.Feature.
    RECORD = 0
    BYTES_LIST = 1
    FLOAT_LIST = 2
    INT64_LIST = 3

WHOLE_RECORD = RECORD
BYTES = BYTES_LIST
FLOATS = FLOAT_LIST
INTEGERS = INT64_LIST


cdef extern from "tf_example.h" nogil:
    ctypedef struct Span "span":
        const uint8_t* start
        const uint8_t* end
    bint get_varint(Span* rest, uint64_t* value)
    int next_field(Span* message, Span* value)
    int split_entry(Span entry, Span* name, Span* values)
    int find_feature(Span example, Span key, Span* found)


cdef inline uint32_t masked(uint32_t crc) noexcept nogil:
    return ((crc >> 15) | (crc << 17)) + <uint32_t>0xA282EAD8U


cdef inline bint checks(const uint8_t* data, size_t length) noexcept nogil:
    # Whether the four bytes after the data are its checksum.
    cdef uint32_t stated
    memcpy(&stated, data + length, 4)
    return masked(extend_crc32c(0, data, length)) == stated


# Packing. A generated record is Example{features{"image": bytes_list[sample], "size": int64_list[its length]}}.

cdef inline uint64_t varint_bytes(uint64_t value) noexcept nogil:
    return 1 if value < 128 else 1 + varint_bytes(value >> 7)


cdef inline uint64_t wrapped(uint64_t length) noexcept nogil:
    return 1 + varint_bytes(length) + length


cdef inline uint8_t* put_varint(uint8_t* out, uint64_t value) noexcept nogil:
    while value >= 128:
        out[0] = <uint8_t>(value | 128)
        out += 1
        value >>= 7
    out[0] = <uint8_t>value
    return out + 1


cdef inline uint8_t* put_field(uint8_t* out, int number, uint64_t length) noexcept nogil:
    out[0] = number << 3 | 2
    return put_varint(out + 1, length)


cdef inline uint64_t entry_bytes(uint64_t name, uint64_t value) noexcept nogil:
    return wrapped(name) + wrapped(wrapped(wrapped(value)))


cdef inline uint64_t features_bytes(uint64_t size) noexcept nogil:
    return wrapped(entry_bytes(5, size)) + wrapped(entry_bytes(4, varint_bytes(size)))


cdef uint8_t* put_entry(uint8_t* out, const char* name, int name_bytes, int kind, uint64_t value) noexcept nogil:
    # Write one feature up to its value, whose `value` bytes the caller appends.
    out = put_field(put_field(out, 1, entry_bytes(name_bytes, value)), 1, name_bytes)
    memcpy(out, name, name_bytes)
    out = put_field(out + name_bytes, 2, wrapped(wrapped(value)))
    return put_field(put_field(out, kind, wrapped(value)), 1, value)


def record_bytes(const int64_t[:] sizes):
    """Return the bytes on disk of generated records whose samples have `sizes`."""
    result = np.empty(sizes.shape[0], np.int64)
    cdef int64_t[::1] out = result
    cdef Py_ssize_t i
    with nogil:
        for i in range(sizes.shape[0]):
            out[i] = FRAME + wrapped(features_bytes(sizes[i]))
    return result


cdef struct Packing:
    int64_t sample, size
    # The sample's bytes written so far. It is -1 before the record's head, and `size` + 1 after its tail.
    int64_t filled
    uint32_t crc


cdef uint8_t* pack_part(Content content, Packing* record, uint8_t* out, uint8_t* limit) noexcept nogil:
    # Write a record's next bytes at `out`, which is before `limit`, and return their end. The end may lie up to 2 *
    # MOST_AROUND past `limit`.
    cdef uint8_t* unchecked = out
    cdef int64_t take
    cdef int64_t size = record.size
    cdef uint64_t payload
    cdef uint32_t check
    if record.filled < 0:
        payload = wrapped(features_bytes(size))
        memcpy(out, &payload, 8)
        check = masked(extend_crc32c(0, out, 8))
        memcpy(out + 8, &check, 4)
        unchecked = out + HEAD
        out = put_entry(put_field(unchecked, 1, features_bytes(size)), "image", 5, BYTES_LIST, size)
        record.filled = 0
        record.crc = 0
    take = min(size - record.filled, limit + MOST_AROUND - out)
    content.put(out, take, record.sample, record.filled, size)
    out += take
    record.filled += take
    if record.filled == size:
        out = put_varint(put_entry(out, "size", 4, INT64_LIST, varint_bytes(size)), size)
    record.crc = extend_crc32c(record.crc, unchecked, out - unchecked)
    if record.filled < size:
        return out
    check = masked(record.crc)
    record.filled = size + 1
    memcpy(out, &check, 4)
    return out + 4


cdef class RecordEncoder:
    """Streams generated records through a buffer of any size. Samples `first`, `first + 1`, ... have `sizes`."""

    cdef Content content
    cdef const int64_t[:] sizes
    cdef int64_t first
    cdef Py_ssize_t started
    cdef Packing record

    def __init__(self, Content content not None, int64_t first, const int64_t[:] sizes):
        self.content = content
        self.first = first
        self.sizes = sizes
        self.record = Packing(0, 0, 1, 0)

    def pack(self, uint8_t[::1] buffer):
        """Write the next bytes to `buffer`, and return their count. It is 0 when all records are written."""
        if buffer.shape[0] < 4 * MOST_AROUND:
            raise ValueError("the buffer is too small")
        cdef uint8_t* out = &buffer[0]
        cdef uint8_t* limit = out + buffer.shape[0] - 2 * MOST_AROUND
        with nogil:
            while out < limit:
                if self.record.filled > self.record.size:
                    if self.started == self.sizes.shape[0]:
                        break
                    self.record = Packing(self.first + self.started, self.sizes[self.started], -1, 0)
                    self.started += 1
                out = pack_part(self.content, &self.record, out, limit)
        return out - &buffer[0]


def compare(
    Content content not None, const uint8_t[::1] raw, const int64_t[:, ::1] pieces, const int64_t[:, ::1] samples,
    const int64_t[:] sizes,
):
    """Return the first wrong byte of generated records as (piece, offset in it, found, wanted), or None.

    A record of the wrong length is caught too, because its first bytes state the length.
    """
    cdef uint8_t[CHECKED_AT_ONCE + 2 * MOST_AROUND] wanted
    cdef const uint8_t* found = NULL
    cdef Packing record
    cdef Py_ssize_t i
    cdef int64_t take
    cdef int64_t done = 0
    cdef int64_t wrong = -1
    if not pieces.shape[0] == samples.shape[0] == sizes.shape[0]:
        raise ValueError("one piece and one size for each sample")
    with nogil:
        for i in range(pieces.shape[0]):
            record = Packing(samples[i, ID], sizes[i], -1, 0)
            done = 0
            while record.filled <= record.size and done < pieces[i, LENGTH]:
                found = &raw[pieces[i, AT] + done]
                take = pack_part(content, &record, wanted, &wanted[CHECKED_AT_ONCE]) - &wanted[0]
                wrong = first_difference(found, wanted, min(take, pieces[i, LENGTH] - done))
                if wrong >= 0:
                    break
                done += take
            if wrong >= 0:
                break
    return None if wrong < 0 else (i, done + wrong, found[wrong], wanted[wrong])


# Scanning and parsing.

cdef inline int64_t stated_bytes(const uint8_t* head) noexcept nogil:
    # Return the size of the record that begins with `head`, or 0 if the head is damaged.
    cdef uint64_t length
    memcpy(&length, head, 8)
    return FRAME + length if checks(head, 8) and length < <uint64_t>1 << 56 else 0


def hop(Reader reader not None, Meter meter not None, int64_t file, int64_t offset, int64_t size, int64_t least):
    """Follow records from `offset` by reading only their heads, and return the offset at which each ends.

    It stops at any error, and once the records average less than `least` bytes. The caller then goes on with `scan`.
    """
    result = np.empty(4096, np.int64)
    cdef int64_t[::1] ends = result
    cdef uint8_t[HEAD] head
    cdef Py_ssize_t found = 0
    cdef int64_t start = offset
    with nogil:
        while found < ends.shape[0] and offset + HEAD <= size and offset - start >= (found - 8) * least:
            if not reader.read_one(file, head, offset, HEAD, meter) or not stated_bytes(head):
                break
            offset += stated_bytes(head)
            ends[found] = offset
            found += 1
    return result[:found].copy()


def scan(const uint8_t[::1] data, int64_t offset):
    """Follow the records whose heads lie in `data`, which starts with one, at `offset` in its file.

    Return the offset at which each ends; the last may end beyond `data`.
    """
    result = np.empty(data.shape[0] // FRAME + 1, np.int64)
    cdef int64_t[::1] ends = result
    cdef int64_t at = 0
    cdef int64_t length = 1
    cdef Py_ssize_t found = 0
    with nogil:
        while at + HEAD <= data.shape[0]:
            length = stated_bytes(&data[at])
            if not length:
                break
            at += length
            ends[found] = offset + at
            found += 1
    if not length:
        raise CorruptDataError(offset + at, "a record's length fails its checksum")
    return result[:found].copy()


def features(const uint8_t[::1] payload):
    """Return the kind of each feature of a tf.Example, by name. Any other payload gives an empty dict."""
    cdef Span example = Span(&payload[0], &payload[0] + payload.shape[0])
    cdef Span inside, entry, name, values
    cdef int kind, number
    kinds = {}
    while example.start < example.end:
        number = next_field(&example, &inside)
        if number < 1:
            return {}
        while number == 1 and inside.start < inside.end:  # A tf.SequenceExample has its lists in field 2.
            kind = split_entry(entry, &name, &values) if next_field(&inside, &entry) == 1 else -1
            if not 0 <= kind <= INT64_LIST:
                return {}
            if kind and name.start:
                kinds.setdefault(name.start[:name.end - name.start].decode(errors="replace"), kind)
    return kinds


cdef inline const char* take_values(Span values, int kind, uint8_t* out, Span* sample) noexcept nogil:
    # Point `sample` at a list's values, or decode them to `out` where they are integers. Return what is wrong, if any.
    cdef Span field
    cdef uint64_t integer
    cdef int number
    cdef int fields = 0
    sample[0] = Span(out, out) if kind == INT64_LIST else Span(values.end, values.end)
    while True:
        number = next_field(&values, &field)
        if number == 0:
            return NULL
        if number != 1:
            return "a record starts there, and its feature is malformed"
        fields += 1
        if kind != INT64_LIST:
            if fields > 1:
                return (
                    "a record starts there, and its feature holds several values, where a sample must be one "
                    "(dataset.key names another)"
                )
            if kind == FLOAT_LIST and (field.end - field.start) % 4:
                return "a record starts there, and its feature is malformed"
            sample[0] = field
        while kind == INT64_LIST and field.start < field.end:
            if not get_varint(&field, &integer):
                return "a record starts there, and its feature is malformed"
            memcpy(<uint8_t*>sample.end, &integer, 8)
            sample.end += 8


cdef class Parser(PieceDecoder):
    """Checks each piece as one record, and points its sample at the feature `key` or, for WHOLE_RECORD, the payload.

    Samples stay in `raw`, except that INTEGERS are decoded into `out`, where each needs eight times its record's size.
    """

    cdef bytes key
    cdef Span wanted
    cdef int kind
    cdef bint verify

    def __init__(self, bytes key, int kind, bint verify):
        cdef const uint8_t* name = key
        self.key = key
        self.wanted = Span(name, name + len(key))
        self.kind = kind
        self.verify = verify

    cdef const char* decode_piece(self, Decoding* job, const int64_t* piece, int64_t* row) noexcept nogil:
        cdef const uint8_t* record = job.raw + piece[AT]
        cdef int64_t size = piece[LENGTH]
        cdef uint64_t length = 0
        cdef const char* damage = NULL
        cdef Span values = Span(NULL, NULL)
        if size >= FRAME:
            memcpy(&length, record, 8)
        if size < FRAME or length != <uint64_t>size - FRAME:
            return "a record starts there, and its length is not the one that was indexed"
        if self.verify and not checks(record, 8):
            return "a record starts there, and its length fails its checksum"
        if self.verify and not checks(record + HEAD, length):
            return "a record starts there, and it fails its CRC-32C checksum"
        cdef Span sample = Span(record + HEAD, record + HEAD + length)
        cdef int found = RECORD if self.kind == RECORD else find_feature(sample, self.wanted, &values)
        if found < 0:
            return "a record starts there, and it is not a tf.Example"
        if found != self.kind:
            return (
                "a record starts there, and it lacks the feature of the first record, or its type "
                "(dataset.key names another)"
            )
        if found != RECORD:
            damage = take_values(values, found, job.out + row[AT], &sample)
        row[AT] = sample.start - job.out
        row[LENGTH] = sample.end - sample.start
        return damage
