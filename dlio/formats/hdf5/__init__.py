"""HDF5, with samples on the first axis of one dataset."""

from dlio.formats.format import Format
from dlio.formats.hdf5.reading import describe, make_index, scan
from dlio.formats.hdf5.writing import make_writer

FORMAT = Format("HDF5", "indexed", ("gzip", "lzf"), scan, make_index, make_writer, describe)
