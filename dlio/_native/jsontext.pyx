"""Checks lines of JSON in UTF-8, and takes one field out of each.

The grammar is that of Python's json module: RFC 8259, with NaN and the infinities. A line is first walked whole, which
checks it and finds the field. The functions that then read the field's value rely on that check. A string is the
exception: it is written out during the walk, since finding its escapes again would cost as much as the check.
"""

import numpy as np

from dlio.errors import CorruptDataError

from libc.math cimport NAN
from libc.stdint cimport INT64_MAX, int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memchr, memcmp, memcpy, memset

from dlio._native.decoding cimport Decoding, PieceDecoder
from dlio._native.lines cimport UTF_8, line_end
from dlio._native.tables cimport AT, LENGTH, OFFSET
from dlio._native.utf8 cimport REPLACEMENT, character_bytes, check_places, joined_surrogates, put_character

cdef extern from "numbers.h" nogil:
    bint number_prepare()
    const uint8_t* number_digits(const uint8_t* start, const uint8_t* end, uint64_t* value)
    const uint8_t* number_quickly(const uint8_t* start, const uint8_t* end, double* out)
    bint number_slowly(const uint8_t* start, const uint8_t* end, double* out)

cdef extern from "plain_text.h" nogil:
    const uint8_t* plain_end(const uint8_t* start, const uint8_t* end, uint8_t* copy)

cdef extern from "long_text.h" nogil:
    const uint8_t* copy_long_text(const uint8_t* start, const uint8_t* end, uint8_t** copy, const uint8_t* escaped)

cdef enum:
    DEEPEST = 512
    AXES = 8
    LONGEST_NUMBER = 511  # that number_slowly reads

    # What can be wrong with a line.
    SOUND = 0
    UNFINISHED = 1
    UNEXPECTED = 2
    NOT_UTF_8 = 3
    TOO_DEEP = 4
    SEVERAL_VALUES = 5
    NO_FIELD = 6
    CHANGED = 7
    NO_ROOM = 8

cpdef enum Holds:
    # What `survey` finds in a field.
    NOTHING = 1  # The line is sound, and lacks the field.
    STRING = 2
    NULL_VALUE = 4
    EMPTY_LIST = 8
    FRACTION = 16  # a number that is not written as an integer, or a null within a list
    WIDE_INTEGER = 32  # one that float64 may round
    OTHER = 64  # what is neither a string nor an array of int64 or float64
    NUMBERS = 128  # a single number. An array of n axes has the flag NUMBERS << n.

cpdef enum Delivery:
    BYTES = 0
    INTEGERS = 1
    FLOATS = 2

MOST_AXES = AXES

_PROBLEMS = {
    UNFINISHED: "is not whole JSON: it ends after {at} bytes, inside a value",
    UNEXPECTED: "is not JSON: {rest!r} is unexpected after {at} bytes",
    NOT_UTF_8: "is not UTF-8 after {at} bytes, though the rest of the file is",
    TOO_DEEP: f"nests JSON beyond the limit of {DEEPEST} levels",
    SEVERAL_VALUES: "is not one JSON value: {rest!r} follows the first, after {at} bytes",
    NO_FIELD: "has no field {key} (dataset.key names another)",
    CHANGED: "has another value in the field {key} than when it was indexed",
    NO_ROOM: "has no room in the buffer for its field {key}",
}

if not number_prepare():
    raise MemoryError

cdef uint8_t[256] ESCAPED  # the character that a backslash and this letter stand for, or 0
for _letter, _character in zip(b'"\\/bfnrt', b'"\\/\b\f\n\r\t'):
    ESCAPED[_letter] = _character


class BadLineError(CorruptDataError):
    """Its reason lacks a subject, which is the line."""


cdef struct Span:
    const uint8_t* start
    const uint8_t* end


cdef struct Walk:
    const uint8_t* end  # of the line
    const uint8_t* key_end
    Span field  # its start is NULL until it is found
    int field_depth
    int problem
    const uint8_t* problem_at
    uint8_t* copy  # NULL, or room as long as the line for the field's characters, if it is a string
    int64_t copied_bytes


# Checking. Each function takes the start of a thing, and returns its end, or NULL after it has noted a problem.

cdef const uint8_t* fail(Walk* walk, const uint8_t* at, int problem) noexcept nogil:
    walk.problem = UNFINISHED if at == walk.end else problem
    walk.problem_at = at
    return NULL


cdef inline const uint8_t* past_space(const uint8_t* at, const uint8_t* end) noexcept nogil:
    while at < end and (at[0] == b" " or at[0] == b"\t"):
        at += 1
    return at


cdef inline bint is_digit(uint8_t byte) noexcept nogil:
    return <uint8_t>(byte - 48) < 10


cdef inline int hex_value(uint8_t byte) noexcept nogil:
    if is_digit(byte):
        return byte - 48
    return (byte | 32) - 87 if <uint8_t>((byte | 32) - 97) < 6 else -1


cdef inline const uint8_t* walk_escape(Walk* walk, const uint8_t* at) noexcept nogil:
    cdef int _
    at += 1
    if at < walk.end and at[0] == b"u":
        for _ in range(4):
            at += 1
            if at == walk.end or hex_value(at[0]) < 0:
                return fail(walk, at, UNEXPECTED)
    elif at == walk.end or not ESCAPED[at[0]]:
        return fail(walk, at, UNEXPECTED)
    return at + 1


cdef inline const uint8_t* walk_beyond_ascii(Walk* walk, const uint8_t* at) noexcept nogil:
    cdef const uint8_t* end = walk.end
    cdef int length
    while at < end and at[0] >= 128:
        length = character_bytes(at, end)
        if not length:
            # A line that was cut may end inside a character.
            return fail(walk, at if memchr(at, 34, end - at) else end, NOT_UTF_8)
        at += length
    return at


cdef const uint8_t* walk_string(Walk* walk, const uint8_t* at) noexcept nogil:
    at += 1
    while at:
        at = plain_end(at, walk.end, NULL)
        if at == walk.end or at[0] < 32:
            return fail(walk, at, UNEXPECTED)
        if at[0] == b'"':
            return at + 1
        at = walk_escape(walk, at) if at[0] == b"\\" else walk_beyond_ascii(walk, at)
    return NULL


cdef const uint8_t* copy_string(Walk* walk, const uint8_t* at) noexcept nogil:
    # Walk a string, and write its characters to `walk.copy`. They never take more bytes there than in the line.
    cdef const uint8_t* end = walk.end
    cdef uint8_t* out = walk.copy
    cdef const uint8_t* stop
    cdef Span escape
    at += 1
    while True:
        if at < end and at[0] != b"\\":  # Text in most scripts may be nothing but escapes.
            at = copy_long_text(at, end, &out, ESCAPED)
        if at < end and at[0] < 128 and at[0] != b"\\":
            stop = plain_end(at, end, out)
            out += stop - at
            at = stop
        if at == end or at[0] < 32:
            return fail(walk, at, UNEXPECTED)
        if at[0] == b'"':
            walk.copied_bytes = out - walk.copy
            return at + 1
        stop = walk_escape(walk, at) if at[0] == b"\\" else walk_beyond_ascii(walk, at)
        if not stop:
            return NULL
        if at[0] == b"\\":
            escape = Span(at, end)
            out = put_character(out, take_escape(&escape))
            stop = escape.start
        else:
            memcpy(out, at, stop - at)
            out += stop - at
        at = stop


cdef const uint8_t* walk_word(Walk* walk, const uint8_t* at, const char* word) noexcept nogil:
    while word[0]:
        if at == walk.end or at[0] != word[0]:
            return fail(walk, at, UNEXPECTED)
        at += 1
        word += 1
    return at


cdef inline const uint8_t* walk_digits(Walk* walk, const uint8_t* at) noexcept nogil:
    cdef uint64_t ignored = 0
    cdef const uint8_t* stop = number_digits(at, walk.end, &ignored)
    return stop if stop > at else fail(walk, at, UNEXPECTED)


cdef inline const uint8_t* walk_number(Walk* walk, const uint8_t* at) noexcept nogil:
    cdef const uint8_t* end = walk.end
    at += at[0] == b"-"
    if at < end and at[0] == b"I":
        return walk_word(walk, at, "Infinity")
    at = at + 1 if at < end and at[0] == b"0" else walk_digits(walk, at)
    if at and at < end and at[0] == b".":
        at = walk_digits(walk, at + 1)
    if at and at < end and at[0] | 32 == b"e":
        at += 1
        at = walk_digits(walk, at + (at < end and at[0] in b"+-"))
    return at


cdef const uint8_t* walk_list(Walk* walk, const uint8_t* at, int depth) noexcept nogil:
    cdef const uint8_t* end = walk.end
    at = past_space(at + 1, end)
    if at < end and at[0] == b"]":
        return at + 1
    while True:
        at = walk_number(walk, at) if at < end and is_digit(at[0]) else walk_value(walk, at, NULL, depth)
        if not at:
            return NULL
        at = past_space(at, end)
        if at == end or at[0] != b",":
            return walk_word(walk, at, "]")
        at = past_space(at + 1, end)


cdef const uint8_t* past_name(Span name, const uint8_t* key, const uint8_t* key_end) noexcept nogil:
    # If `key` begins with the checked string `name`, return the place in it after that. Otherwise return NULL.
    cdef uint8_t[4] character
    cdef Py_ssize_t length
    while name.start < name.end:
        if name.start[0] == b"\\":
            length = put_character(character, take_escape(&name)) - &character[0]
            if key_end - key < length or memcmp(key, character, length):
                return NULL
            key += length
        elif key < key_end and key[0] == name.start[0]:
            name.start += 1
            key += 1
        else:
            return NULL
    return key


cdef const uint8_t* walk_object(Walk* walk, const uint8_t* at, const uint8_t* key, int depth) noexcept nogil:
    # `key` is what is left of the dotted path to the field, or NULL if the field cannot be in this object. Of two
    # fields of one name the last counts, as in Python. A name with dots of its own is preferred to a path.
    cdef const uint8_t* end = walk.end
    cdef const uint8_t* start
    cdef const uint8_t* rest
    cdef bint leads_on, is_field
    at = past_space(at + 1, end)
    if at < end and at[0] == b"}":
        return at + 1
    while True:
        if at == end or at[0] != b'"':
            return fail(walk, at, UNEXPECTED)
        start = at
        at = walk_string(walk, at)
        if not at:
            return NULL
        rest = past_name(Span(start + 1, at - 1), key, walk.key_end) if key else NULL
        at = walk_word(walk, past_space(at, end), ":")
        if not at:
            return NULL
        leads_on = rest and rest < walk.key_end and rest[0] == b"."
        if leads_on and walk.field_depth > depth:
            walk.field.start = NULL
        start = past_space(at, end)
        is_field = rest and rest == walk.key_end and (not walk.field.start or depth <= walk.field_depth)
        if is_field and walk.copy and start < end and start[0] == b'"':
            at = copy_string(walk, start)
        else:
            at = walk_value(walk, start, rest + 1 if leads_on else NULL, depth)
        if not at:
            return NULL
        if is_field:
            walk.field = Span(start, at)
            walk.field_depth = depth
        at = past_space(at, end)
        if at == end or at[0] != b",":
            return walk_word(walk, at, "}")
        at = past_space(at + 1, end)


cdef const uint8_t* walk_value(Walk* walk, const uint8_t* at, const uint8_t* key, int depth) noexcept nogil:
    if at == walk.end:
        return fail(walk, at, UNEXPECTED)
    if at[0] == b'"':
        return walk_string(walk, at)
    if at[0] in b"[{":
        if depth == DEEPEST:
            return fail(walk, at, TOO_DEEP)
        return walk_list(walk, at, depth + 1) if at[0] == b"[" else walk_object(walk, at, key, depth + 1)
    if at[0] == b"t":
        return walk_word(walk, at, "true")
    if at[0] == b"f":
        return walk_word(walk, at, "false")
    if at[0] == b"n":
        return walk_word(walk, at, "null")
    if at[0] == b"N":
        return walk_word(walk, at, "NaN")
    return walk_number(walk, at)


cdef void walk_line(Walk* walk, const uint8_t* start, int64_t length, Span key, uint8_t* copy) noexcept nogil:
    # Check a line, and find its field unless `key` starts at NULL.
    walk.end = start + length
    walk.key_end = key.end
    walk.field.start = NULL
    walk.field_depth = 0
    walk.problem = SOUND
    walk.problem_at = start
    walk.copy = copy
    cdef const uint8_t* at = walk_value(walk, past_space(start, walk.end), key.start, 0)
    if at and past_space(at, walk.end) < walk.end:
        fail(walk, at, SEVERAL_VALUES)
    elif at and key.start and not walk.field.start:
        walk.problem = NO_FIELD


def is_unfinished(bytes line):
    """Whether a line begins as a JSON value does, and ends before that value."""
    cdef Walk walk
    walk_line(&walk, line, len(line), Span(NULL, NULL), NULL)
    return walk.problem == UNFINISHED


# Reading a value that has been checked.

cdef inline int four_hex_digits(const uint8_t* at) noexcept nogil:
    # The result is negative if one of them is no digit.
    return hex_value(at[0]) * 4096 | hex_value(at[1]) * 256 | hex_value(at[2]) * 16 | hex_value(at[3])


cdef inline uint32_t take_escape(Span* text) noexcept nogil:
    # Remove the escape with which `text` starts, and return its character. What follows it need not have been checked.
    cdef uint32_t character = text.start[1]
    text.start += 2
    if character != b"u":
        return ESCAPED[character]
    character = four_hex_digits(text.start)
    text.start += 4
    if not 0xD800 <= character < 0xE000:
        return character
    if text.end - text.start < 6 or text.start[0] != b"\\" or text.start[1] != b"u":
        return REPLACEMENT
    character = joined_surrogates(character, four_hex_digits(text.start + 2))
    text.start += 6 * (character != REPLACEMENT)
    return character


cdef inline bint separates(uint8_t byte) noexcept nogil:
    return byte in b", []\t"


cdef inline const uint8_t* token_end(const uint8_t* at, const uint8_t* end) noexcept nogil:
    while at < end and not separates(at[0]):
        at += 1
    return at


cdef inline const uint8_t* take_integer(const uint8_t* at, const uint8_t* end, int64_t* out) noexcept nogil:
    # Return the end of the token at `at`, or NULL if it is not an integer that fits.
    cdef bint negative = at[0] == b"-"
    cdef uint64_t size = 0
    cdef const uint8_t* first = at + negative
    at = number_digits(first, end, &size)
    if not 0 < at - first < 20 or size > <uint64_t>INT64_MAX + negative or (at < end and not separates(at[0])):
        return NULL
    out[0] = <int64_t>(0 - size if negative else size)
    return at


cdef inline const uint8_t* take_float(const uint8_t* at, const uint8_t* end, double* out) noexcept nogil:
    # Return the end of the token at `at`, or NULL if it is neither a number nor a null.
    cdef const uint8_t* stop = number_quickly(at, end, out)
    if stop:
        return stop
    stop = token_end(at, end)
    out[0] = NAN
    return stop if at[0] == b"n" or number_slowly(at, stop, out) else NULL


cdef int64_t put_numbers(Span value, uint8_t* out, int64_t room, bint floats) noexcept nogil:
    # Write the numbers of a value, whatever their nesting. Return their bytes, or -1 for lack of room or another token.
    cdef const uint8_t* at = value.start
    cdef int64_t done = 0
    while at < value.end:
        if separates(at[0]):
            at += 1
            continue
        if room - done < 8:
            return -1
        if floats:
            at = take_float(at, value.end, <double*>(out + done))
        else:
            at = take_integer(at, value.end, <int64_t*>(out + done))
        if not at:
            return -1
        done += 8
    return done


cdef int survey_numbers(Span value, int64_t* shape) noexcept nogil:
    # Return the flags of a number or a list, and leave the length of each of its axes in `shape`, which has zeros.
    cdef int64_t[AXES + 1] counts  # of the items so far, in the open list of each depth
    cdef const uint8_t* at = value.start
    cdef const uint8_t* stop
    cdef int64_t integer
    cdef int depth = 0
    cdef int axes = -1
    cdef int flags = 0
    counts[0] = 0
    while at < value.end:
        stop = at + 1
        if at[0] == b"[":
            if depth == AXES:
                return OTHER
            counts[depth] += 1
            depth += 1
            counts[depth] = 0
        elif at[0] == b"]":
            if not counts[depth]:
                return EMPTY_LIST if depth == 1 else OTHER
            if shape[depth - 1] and shape[depth - 1] != counts[depth]:
                return OTHER
            shape[depth - 1] = counts[depth]
            depth -= 1
        elif not separates(at[0]):
            if at[0] in b'"{tf' or (axes >= 0 and axes != depth):
                return OTHER
            axes = depth
            counts[depth] += 1
            stop = take_integer(at, value.end, &integer)
            if not stop:
                stop = token_end(at, value.end)
                if stop - at > LONGEST_NUMBER or is_integer(at, stop):
                    return OTHER
                flags |= FRACTION
            elif not -(<int64_t>1 << 53) <= integer <= <int64_t>1 << 53:
                flags |= WIDE_INTEGER
        at = stop
    return flags | NUMBERS << axes


cdef inline bint is_integer(const uint8_t* at, const uint8_t* end) noexcept nogil:
    cdef uint64_t ignored = 0
    return number_digits(at + (at[0] == b"-"), end, &ignored) == end


def survey(const uint8_t[::1] text, const int64_t[:, ::1] lines, bytes key):
    """Return what the field `key` of each line holds, as a sum of `Holds` or 0 for damage, and the shape of each.

    A shape has MOST_AXES lengths, of which those of axes that the value lacks are 0.
    """
    all_flags = np.zeros(lines.shape[0], np.int64)
    all_shapes = np.zeros((lines.shape[0], AXES), np.int64)
    cdef int64_t[::1] flags = all_flags
    cdef int64_t[:, ::1] shapes = all_shapes
    cdef const uint8_t* name = key
    cdef Span wanted = Span(name, name + len(key))
    cdef Walk walk
    cdef Py_ssize_t i
    check_places(lines, text.shape[0])
    with nogil:
        for i in range(lines.shape[0]):
            walk_line(&walk, &text[lines[i, AT]], lines[i, LENGTH], wanted, NULL)
            if walk.problem:
                flags[i] = NOTHING if walk.problem == NO_FIELD else 0
            elif walk.field.start[0] == b'"':
                flags[i] = STRING
            elif walk.field.start[0] == b"n":
                flags[i] = NULL_VALUE
            else:
                flags[i] = survey_numbers(walk.field, &shapes[i, 0])
                if flags[i] < NUMBERS:
                    memset(&shapes[i, 0], 0, AXES * sizeof(int64_t))
    return all_flags, all_shapes


cdef class LineChecker(PieceDecoder):
    """Checks that each piece is one JSON value, and points its sample at that line. Blank lines may follow it."""

    cdef bytes key

    def __init__(self):
        self.key = b""

    cdef void take(
        self, Walk* walk, Decoding* job, const uint8_t* line, int64_t length, int64_t* sample
    ) noexcept nogil:
        sample[AT] = line - job.raw
        sample[LENGTH] = length
        walk_line(walk, line, length, Span(NULL, NULL), NULL)

    cdef inline void take_piece(self, Walk* walk, Decoding* job, const int64_t* piece, int64_t* sample) noexcept nogil:
        cdef const uint8_t* line = job.raw + piece[AT]
        self.take(walk, job, line, line_end(line, line + piece[LENGTH], UTF_8) - line, sample)

    cdef const char* decode_piece(self, Decoding* job, const int64_t* piece, int64_t* sample) noexcept nogil:
        cdef Walk walk
        self.take_piece(&walk, job, piece, sample)
        if walk.problem:
            return "its line is damaged"
        return NULL

    def decode(self, int64_t[:, ::1] samples, const int64_t[:, ::1] pieces, const uint8_t[::1] raw, uint8_t[::1] out):
        """Decode a whole job, or raise BadLineError."""
        check_places(pieces, raw.shape[0])
        try:
            return PieceDecoder.decode(self, samples, pieces, raw, out)
        except CorruptDataError as error:
            piece = error.piece
        cdef Py_ssize_t i = piece
        cdef Decoding job = Decoding(NULL, NULL, 0, 0, &raw[0], raw.shape[0], &out[0], out.shape[0], NULL, 0, 0)
        cdef Walk walk
        self.take_piece(&walk, &job, &pieces[i, 0], &samples[i, 0])
        rest = walk.problem_at[:min(walk.end - walk.problem_at, 20)].decode(errors="replace")
        at = walk.problem_at - &raw[pieces[i, AT]]
        reason = _PROBLEMS[walk.problem].format(at=at, rest=rest, key=self.key.decode(errors="replace"))
        raise BadLineError(pieces[i, OFFSET], reason, i)


cdef class FieldReader(LineChecker):
    """Writes the field `key` of each line to its sample's place. A sample must come to a multiple of `unit_bytes`.

    As BYTES, a string is its characters and any other value its JSON text, and the place must be as long as the line.
    For numbers, the sample's LENGTH gives the room. A null is NaN where the samples are single floats, as `scalars`
    says, and is otherwise empty.
    """

    cdef Span wanted
    cdef Delivery delivery
    cdef int64_t unit_bytes
    cdef bint scalars

    def __init__(self, bytes key, Delivery delivery, int64_t unit_bytes, bint scalars):
        cdef const uint8_t* name = key
        if unit_bytes < 1:
            raise ValueError("a unit has at least one byte")
        self.key = key
        self.wanted = Span(name, name + len(key))
        self.delivery = delivery
        self.unit_bytes = unit_bytes
        self.scalars = scalars

    cdef void take(
        self, Walk* walk, Decoding* job, const uint8_t* line, int64_t length, int64_t* sample
    ) noexcept nogil:
        cdef int64_t room = length if self.delivery == BYTES else sample[LENGTH]
        if not (sample[AT] >= 0 and 0 <= room <= job.out_bytes - sample[AT]):
            walk[0] = Walk(line + length, NULL, Span(NULL, NULL), 0, NO_ROOM, line, NULL, 0)
            return
        cdef uint8_t* out = job.out + sample[AT]
        walk_line(walk, line, length, self.wanted, out if self.delivery == BYTES else NULL)
        if walk.problem:
            return
        if walk.field.start[0] == b"n" and (self.delivery == BYTES or not self.scalars):
            length = 0
        elif self.delivery != BYTES:
            length = put_numbers(walk.field, out, room, self.delivery == FLOATS)
        elif walk.field.start[0] == b'"':
            length = walk.copied_bytes
        else:
            length = walk.field.end - walk.field.start
            memcpy(out, walk.field.start, length)
        if length < 0 or (self.unit_bytes > 1 and length % self.unit_bytes):
            walk.problem = CHANGED
        else:
            sample[LENGTH] = length
