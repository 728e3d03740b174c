"""The engine for a dataset in an object store: one ranged GET where `pread` makes one call."""

import time
from functools import partial

from dlio._native.columns import Bytes, Ints
from dlio._native.paths import Paths
from dlio._native.reads import InlineDecoder
from dlio.storage.engine import Engine
from dlio.storage.metered_file import MeteredFile
from dlio.storage.s3.bucket import Bucket
from dlio.storage.s3.sources import ObjectSource, check_of
from dlio.workload import Workload


class ObjectEngine(Engine):
    """A request's time includes its retries. Its bytes count once."""

    def __init__(self, paths: Paths, workload: Workload, block: int) -> None:
        self._bucket = Bucket(paths[0], workload)
        if not self._bucket.ranges.usable:
            self._bucket.transfers()  # now, while the clock is not running
        self._transfer_size = workload.reader.transfer_size or 2**62
        super().__init__(paths, workload, block)

    def _get(self, file: int, offset: int, out: Bytes) -> None:
        meter = self._meter()
        path = self._paths[file]
        check = check_of(self._paths, file, path)
        for done in range(0, len(out), self._transfer_size):
            part = out[done : done + self._transfer_size]
            began = time.monotonic()
            try:
                self._bucket.read_into(path, offset + done, part, partial(meter.begin, file), check)
                self._slow_down(began, len(part))
            finally:
                meter.end()
            meter.count_read(file, began, offset + done, len(part))

    def read_here(self, requests: Ints, buffer: Bytes, decoder: InlineDecoder | None = None) -> None:
        for file, at, length, offset, *_ in requests.tolist():
            self._get(file, offset, buffer[at : at + length])

    def source(self, file: int, size: int) -> MeteredFile:
        return ObjectSource(partial(self._get, file), self._meter(), file, self._paths[file], size)

    def stop(self) -> None:
        super().stop()
        self._bucket.stop()

    async def close(self) -> None:
        await super().close()
        self.retries = self._bucket.retries
        self._bucket.close()
