"""A rank's timeline in Chrome's trace format, which Perfetto opens."""

import os
import time
from pathlib import Path

from dlio.errors import failed


class Trace:
    """Streams spans to a new file. Times are given by `time.perf_counter`, and written by the host's wall clock."""

    def __init__(self, path: Path, rank: int) -> None:
        self._path, self._rank = path, rank
        self._to_wall = time.time() - time.perf_counter()
        try:
            os.makedirs(path.parent, exist_ok=True)
            self._out = path.open("x", buffering=1 << 20)
        except OSError as error:
            raise failed("create", path, error) from None
        self._write(f'[{{"name":"process_name","ph":"M","pid":{rank},"args":{{"name":"rank {rank}"}}}}')

    def _write(self, text: str) -> None:
        try:
            self._out.write(text)
        except OSError as error:
            raise failed("write", self._path, error) from None

    def span(self, name: str, start: float, end: float) -> None:
        at, length = (start + self._to_wall) * 1e6, (end - start) * 1e6
        self._write(f',\n{{"name":"{name}","ph":"X","pid":{self._rank},"tid":0,"ts":{at:.1f},"dur":{length:.1f}}}')

    def step(self, began: float, arrived: float, met: float, stepped: float, ended: float) -> None:
        """Ranks synchronise after a step, or else before it, until `met`."""
        self.span("wait", began, arrived)
        self.span("step", met, stepped)
        self.span("sync", *((arrived, met) if met > arrived else (stepped, ended)))

    def close(self) -> None:
        self._write("]\n")
        try:
            self._out.close()
        except OSError as error:
            raise failed("write", self._path, error) from None
