"""Delimited text: plain, gzip, bz2, zip or xz. A sample is a row's numeric columns as float64, or else its bytes."""

from dlio.formats.csv.reading import make_index
from dlio.formats.csv.scanning import describe, scan
from dlio.formats.csv.writing import CsvWriter
from dlio.formats.format import Format

_COMPRESSIONS = ("gzip", "bz2", "zip", "xz")
FORMAT = Format("CSV", "stream", _COMPRESSIONS, scan, make_index, CsvWriter, describe, keys_share_pieces=True)
