"""The default engine: one call without the GIL for each table of requests."""

import asyncio
from collections.abc import Callable

from dlio._native.columns import Bytes, Ints
from dlio._native.paths import Paths
from dlio.storage.engine import Engine
from dlio.storage.workers import Workers
from dlio.workload import Workload


class PreadEngine(Engine):
    def __init__(self, paths: Paths, workload: Workload) -> None:
        super().__init__(paths, workload)
        self._workers = Workers(workload.reader.read_threads, "dlio-read")

    def read(self, requests: Ints, buffer: Bytes, then: Callable[[], None] | None = None) -> asyncio.Future[None]:
        def work() -> None:
            self._reader.read(requests, buffer, self._meter())
            if then:
                then()

        return self._workers.run(work)

    def run(self, work: Callable[[], object]) -> asyncio.Future[None]:
        return self._workers.run(work)

    async def close(self) -> None:
        self._workers.close()
        await super().close()
