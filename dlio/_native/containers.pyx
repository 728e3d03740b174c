"""Checks the framing of images and of tar and zip members, and makes the scan data of a generated JPEG."""

from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memcmp, memcpy

from dlio._native.checksum cimport ZIP_CRC_AT, extend_crc32, stated_crc
from dlio._native.decoding cimport Decoding, PieceDecoder
from dlio._native.tables cimport AT, FILE, LEAD, LENGTH

cdef enum:
    TAR_BLOCK = 512
    TAR_SUM_AT = 148
    TAR_SUM_END = 156

cdef const char* NO_END = "the image has no end"


cdef inline uint32_t big_endian(const uint8_t* data) noexcept nogil:
    return <uint32_t>data[0] << 24 | data[1] << 16 | data[2] << 8 | data[3]


cdef int64_t jpeg_scan_start(const uint8_t* data, int64_t size) noexcept nogil:
    # Pass over the segments before the first scan, because a thumbnail in one of them has an end marker of its own.
    cdef int64_t at = 2
    cdef uint8_t marker
    while size - at >= 4:
        marker = data[at + 1]
        if data[at] != 0xFF or marker == 0xFF or marker <= 1 or 0xD0 <= marker <= 0xD8:
            at += 1  # Decoders pass over fill bytes and stray bytes, and these markers have no length.
        elif marker == 0xDA:
            return at
        else:
            at += 2 + (data[at + 2] << 8 | data[at + 3])
    return size


cdef bint is_other_image(const uint8_t* data, int64_t size) noexcept nogil:
    # Images from the web are often named .jpg, whatever they are.
    if size < 16:
        return False
    if not memcmp(data, b"RIFF", 4):
        return not memcmp(data + 8, b"WEBP", 4)
    if not memcmp(data, b"BM", 2):
        return not memcmp(data + 6, b"\0\0\0\0", 4)
    return not (memcmp(data, b"GIF8", 4) and memcmp(data, b"II*\0", 4) and memcmp(data, b"MM\0*", 4))


cdef const char* fault_of_image(const uint8_t* data, int64_t size, bint checksums, int64_t* at) noexcept nogil:
    cdef int64_t length, end
    at[0] = 0
    if size >= 3 and not memcmp(data, b"\xff\xd8\xff", 3):
        at[0] = size
        # Search backwards, since cameras append data after the end marker.
        for end in range(size - 1, jpeg_scan_start(data, size), -1):
            if data[end] == 0xD9 and data[end - 1] == 0xFF:
                return NULL
        return NO_END
    if is_other_image(data, size):
        return NULL
    if size < 8 or memcmp(data, b"\x89PNG\r\n\x1a\n", 8):
        return "it begins as neither a JPEG nor a PNG does"
    at[0] = 8
    while size - at[0] >= 12:
        length = big_endian(data + at[0])
        if length > size - at[0] - 12:
            break
        if checksums and extend_crc32(0, data + at[0] + 4, length + 4) != big_endian(data + at[0] + 8 + length):
            return "the PNG chunk there fails its CRC-32 checksum"
        if not memcmp(data + at[0] + 4, b"IEND", 4):
            return NULL
        at[0] += length + 12
    return NO_END


cdef class ImageChecker(PieceDecoder):
    """Checks that each piece is a JPEG or a PNG with a beginning and an end.

    With `any_file`, a piece that begins as neither is sound.
    """

    cdef bint checksums, any_file

    def __init__(self, bint checksums, bint any_file=False):
        self.checksums = checksums
        self.any_file = any_file

    cdef const char* decode_piece(self, Decoding* job, const int64_t* piece, int64_t* sample) noexcept nogil:
        sample[AT] = piece[AT]
        sample[LENGTH] = piece[LENGTH]
        cdef const char* fault = fault_of_image(job.raw + piece[AT], piece[LENGTH], self.checksums, &job.damage_at)
        if self.any_file and not job.damage_at:
            return NULL
        return fault


cdef bint header_is_sound(const uint8_t* header) noexcept nogil:
    cdef uint32_t total = 8 * ord(" ")
    cdef uint32_t high = 0
    cdef uint32_t stated = 0
    cdef int i
    for i in range(TAR_BLOCK):
        total += header[i]
        high += header[i] >> 7
    for i in range(TAR_SUM_AT, TAR_SUM_END):
        total -= header[i]
        if ord("0") <= header[i] <= ord("7"):
            stated = 8 * stated + header[i] - ord("0")
    return stated == total or stated == total - 256 * high  # some old writers add signed bytes


cdef class TarChecker(PieceDecoder):
    """Points each sample, whose LENGTH is set, at the member after its piece's LEAD, and checks that member's header.

    A LEAD of 0 stands for a sample that lacks the member. `absent` says so in words.
    """

    cdef bytes absent
    cdef const char* absent_text
    cdef bint checksums

    def __init__(self, str absent, bint checksums):
        self.absent = absent.encode(errors="backslashreplace")
        self.absent_text = self.absent
        self.checksums = checksums

    cdef const char* decode_piece(self, Decoding* job, const int64_t* piece, int64_t* sample) noexcept nogil:
        if not TAR_BLOCK <= piece[LEAD] <= piece[LENGTH]:
            return self.absent_text
        sample[AT] = piece[AT] + piece[LEAD]
        if self.checksums and not header_is_sound(job.raw + sample[AT] - TAR_BLOCK):
            job.damage_at = piece[LEAD] - TAR_BLOCK
            return "the tar header there fails its checksum"
        return NULL


cdef class ZipChecker(PieceDecoder):
    """Checks the CRC-32 of pieces that are each a whole stored zip member, from its zip header on.

    `stated` has each file's CRC, or a negative number where the header has it.
    """

    cdef const int64_t[:] header_bytes
    cdef const int64_t[:] stated

    def __init__(self, const int64_t[:] header_bytes not None, const int64_t[:] stated not None):
        self.header_bytes = header_bytes
        self.stated = stated

    cdef const char* decode_piece(self, Decoding* job, const int64_t* piece, int64_t* sample) noexcept nogil:
        cdef const uint8_t* member = job.raw + piece[AT]
        cdef int64_t skip = self.header_bytes[piece[FILE]]
        if not ZIP_CRC_AT + 4 <= skip <= piece[LENGTH]:
            return "the zip member there is shorter than its header"
        if extend_crc32(0, member + skip, piece[LENGTH] - skip) != stated_crc(member, self.stated[piece[FILE]]):
            return "the zip member there fails its CRC-32 checksum"
        return PieceDecoder.decode_piece(self, job, piece, sample)


def to_jpeg_scan(uint8_t[::1] data, int components):
    """Turn blocks of 64 random bytes into a baseline scan, for Huffman tables in which a byte is one coefficient.

    Such a byte is k ones, a zero, and a value of 7 - k bits. Stored datasets depend on every constant here.
    """
    cdef int[3] level = [0, 0, 0]
    cdef int bits, mask, value
    cdef int component = 0
    cdef Py_ssize_t i
    cdef uint64_t word
    cdef uint64_t ones = 0x0101010101010101ULL
    if data.shape[0] % 64 or not 1 <= components <= 3:
        raise ValueError("not whole blocks of up to three components")
    with nogil:
        for i in range(0, data.shape[0], 8):
            # 0xFE and 0xFF are not valid coefficients, so clear their top bit. Only in them does adding 2 to the low
            # seven bits carry into a top bit that is set.
            memcpy(&word, &data[i], 8)
            word ^= word & ((word & 0x7F * ones) + 2 * ones) & 0x80 * ones
            memcpy(&data[i], &word, 8)
        for i in range(0, data.shape[0], 64):
            # A block's first coefficient is a difference from the block before. Choose its sign to keep the running sum
            # in range.
            bits = 7
            while data[i] >> bits & 1:
                bits -= 1
            mask = (1 << bits) - 1
            if (data[i] >> (bits - 1) & 1) == (level[component] > 0):
                data[i] ^= mask
            value = data[i] & mask
            level[component] += value if value >> (bits - 1) else value - mask
            component = component + 1 if component + 1 < components else 0
