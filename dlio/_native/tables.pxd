# The columns of the int64 tables that kernels pass to each other. dlio._native.columns gives them to Python.

cdef enum:
    # Samples and pieces and requests all begin with these three.
    FILE = 0  # the file's number
    AT = 1  # where the bytes lie in a buffer
    LENGTH = 2

    # A sample.
    ID = 3
    ROW = 4  # its number within its file
    IMAGE_WIDTH = 4  # in place of ROW, once the pipeline has decoded an image: its pixels in a row, or 0 for no image
    BUFFER = 5  # the serial number of the buffer that holds it

    # A piece is a byte range that a format needs. A request is a range that an engine reads, of one or more pieces.
    OFFSET = 3  # in the file
    SAMPLE = 4  # piece: the row of the first sample that needs it
    LEAD = 5  # piece: bytes of header before the sample's data
    SKIPPED = 5  # piece of a chunked file, in place of LEAD: bit k is set if filter k was not applied
    PIECE = 4  # request: the row of its first piece
    FLAGS = 5  # request: a sum of the flags below

    WIDTH = 6

    ONCE = 1  # open the file for this request alone
    PADDED = 2  # for O_DIRECT: the buffer has aligned room for all the blocks that the request touches
