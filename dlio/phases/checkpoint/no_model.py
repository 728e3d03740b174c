"""The checkpoint of DLIO's 2020 release, for a workload with no model: four small files a rank."""

import re

FILE_BYTES = {"model": 4 << 20, "file1": 64 << 10, "file2": 4 << 10, "meta": 1 << 10}
RANK_BYTES = sum(FILE_BYTES.values())
FILE_NAME = re.compile(rf"({'|'.join(FILE_BYTES)})_(\d{{1,9}})\.bin")

# Each file begins with this, which is how a later run knows that it may replace it.
SIGNATURE = b"dlio checkpoint 1\n"
