"""HDF5 and NetCDF-4. h5py holds one lock for the whole process, so it only locates the bytes and the engine reads them.

`scanning` makes a file's layout, from what `contents` finds and `choice` chooses. `indexing` picks the index.
"""

from dlio.formats.format import Format
from dlio.formats.hdf5.describing import describe
from dlio.formats.hdf5.indexing import make_index
from dlio.formats.hdf5.scanning import scan
from dlio.formats.hdf5.writing import make_writer

FORMAT = Format("HDF5", "indexed", ("gzip", "lzf"), scan, make_index, make_writer, describe, links_files=True)
