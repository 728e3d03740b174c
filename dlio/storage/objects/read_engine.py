"""The engine that reads an object store: one ranged GET where `pread` makes one call."""

import time
from functools import partial

from dlio._native.columns import Bytes, Ints
from dlio._native.meter import Meter
from dlio._native.paths import Paths
from dlio.storage.engines.pread import Engine, PoolReader
from dlio.storage.metered_file import MeteredFile
from dlio.storage.objects.client import ObjectClient
from dlio.storage.objects.files import ObjectFile, check_of
from dlio.storage.options import ReadOptions


class ObjectEngine(Engine):
    """A request's time includes its retries. Its bytes count once."""

    hidden_calls = "an object store's requests"

    def __init__(self, client: ObjectClient, paths: Paths, options: ReadOptions) -> None:
        client.connect()
        super().__init__(paths, options, 0)
        self._client = client
        self._transfer_size = options.transfer_size or 2**62

    def _arriving(self, meter: Meter, file: int) -> None:
        meter.begin(file)
        self.on_progress()

    def _get(self, file: int, offset: int, out: Bytes) -> None:
        meter = self._meter()
        path = self._paths[file]
        check = check_of(self._paths, file, path)
        for done in range(0, len(out), self._transfer_size):
            part = out[done : done + self._transfer_size]
            began = time.monotonic()
            try:
                self._client.read_into(path, offset + done, part, partial(self._arriving, meter, file), check)
                self._slow_down(began, len(part))
            finally:
                meter.end()
            meter.count_read(file, began, offset + done, len(part))

    def read_here(self, requests: Ints, buffer: Bytes) -> None:
        for file, at, length, offset, *_ in requests.tolist():
            self._get(file, offset, buffer[at : at + length])

    def pool_reader(self) -> PoolReader:
        return self.read_here

    def source(self, file: int, size: int) -> MeteredFile:
        return ObjectFile(partial(self._get, file), self._meter(), file, self._paths[file], size)

    def stop(self) -> None:
        super().stop()
        self._client.close()
        self.retries = self._client.retries

    def shut_down(self) -> None:
        super().shut_down()
        self.retries = self._client.retries
        self._client.close()
